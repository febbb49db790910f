//! Single copy: a writer *lends* a long piece of its stream, and the reader copies that straight out of
//! the writer's memory with a system call. The ring would take two copies, one on each core, which is
//! as fast only while those cores have nothing else to copy.
//!
//! A loan follows all that is in the ring, and nothing is written there until it is over. Its state is one
//! shared word: how many bytes the reader has taken, and whether either end has ended it. The reader
//! counts a copy only if it can then advance that word. So once the writer has ended a loan it may free the
//! memory, and both ends know where the ring goes on. That is also the way back where the call is forbidden.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::progress::activity;
use crate::sys;
use crate::types::Member;

/// The shortest piece that is worth the system call.
const SHORTEST: usize = 24 << 10;
/// One copy must take well under the patience below, even into pages that are not yet mapped.
const LONGEST_COPY: usize = 256 << 10;
/// A reader that has taken nothing for so long is busy, and gets the rest through the ring.
const PATIENCE: Duration = Duration::from_micros(400);
/// It gets so many further bytes that way too, so that few writes wait for it. So does one that declines.
pub(super) const PAUSE: usize = 4 << 20;

// The state has the bytes taken in its low half, then three flags, and then the number of the loan.
const IS_OPEN: u64 = 1 << 32;
const IS_REFUSED: u64 = 1 << 33;
const IS_DECLINED: u64 = 1 << 34;
const NUMBER: u64 = 1 << 35;

/// The shared words of one direction. The others are written while no loan is open.
pub(super) struct Terms<'a> {
    pub state: &'a AtomicU64,
    pub address: &'a AtomicU64,
    pub len: &'a AtomicU64,
    /// Where the writer keeps the complement of its id, which unlike the id no other rank stores. A pid
    /// alone may name another process, in another container.
    pub id_address: &'a AtomicU64,
}

pub(super) struct Lender {
    id: Box<u64>,
    is_refused: bool,
    open: Option<Loan>,
    /// Bytes that the reader has taken, and that no write has counted yet.
    uncounted: usize,
    /// Bytes that must go through the ring before the next loan.
    pub owed: usize,
}

struct Loan {
    len: usize,
    taken: usize,
    since: Instant,
}

impl Lender {
    pub(super) fn new(me: &Member) -> Self {
        // A loan waits for its reader, so it is slow where that reader must first get a core.
        Self {
            id: Box::new(!me.id.0),
            is_refused: me.is_oversubscribed,
            open: None,
            uncounted: 0,
            owed: 0,
        }
    }

    /// Whether the next bytes of the stream are, or were, in a loan.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.open.is_some() || self.uncounted > 0
    }

    pub(super) fn would_lend(&self, len: usize) -> bool {
        (SHORTEST..u32::MAX as usize).contains(&len) && !self.is_refused && self.owed == 0
    }

    pub(super) fn lend(&mut self, terms: &Terms<'_>, bytes: &[u8]) {
        terms.address.store(bytes.as_ptr().expose_provenance() as u64, Ordering::Relaxed);
        terms.len.store(bytes.len() as u64, Ordering::Relaxed);
        terms.id_address.store((&raw const *self.id).expose_provenance() as u64, Ordering::Relaxed);
        let number = (terms.state.load(Ordering::Relaxed) & !(NUMBER - 1)).wrapping_add(NUMBER);
        terms.state.store(number | IS_OPEN, Ordering::Release);
        let loan = self.open.insert(Loan { len: bytes.len(), taken: 0, since: Instant::now() });
        activity::wake_by(loan.since + PATIENCE);
    }

    /// How many more bytes the reader has taken, up to `most`.
    pub(super) fn count(&mut self, terms: &Terms<'_>, most: usize) -> usize {
        self.update(terms.state.load(Ordering::Acquire));
        match self.open.as_ref().map(|loan| loan.since + PATIENCE) {
            Some(end) if Instant::now() >= end => {
                self.recall(terms);
                self.owed += PAUSE;
            }
            Some(end) => activity::wake_by(end),
            None => {}
        }
        let counted = self.uncounted.min(most);
        self.uncounted -= counted;
        counted
    }

    /// Ends the loan, if one is open.
    pub(super) fn recall(&mut self, terms: &Terms<'_>) {
        if self.open.is_some() {
            self.update(terms.state.fetch_and(!IS_OPEN, Ordering::AcqRel) & !IS_OPEN);
        }
    }

    fn update(&mut self, state: u64) {
        let Some(loan) = &mut self.open else { return };
        let taken = (state as u32 as usize).clamp(loan.taken, loan.len);
        if taken > loan.taken {
            self.uncounted += taken - loan.taken;
            (loan.taken, loan.since) = (taken, Instant::now());
        }
        if state & IS_OPEN == 0 {
            self.is_refused |= state & IS_REFUSED != 0;
            let pause = if state & IS_DECLINED != 0 { PAUSE } else { 0 };
            (self.owed, self.open) = (loan.len - taken + pause, None);
        }
    }
}

/// The state of the loan that the peer has open.
#[inline]
pub(super) fn open_loan(terms: &Terms<'_>) -> Option<u64> {
    Some(terms.state.load(Ordering::Acquire)).filter(|state| state & IS_OPEN != 0)
}

/// Asks for the rest of the loan that was in `state` to come through the ring, unless it has ended anyway.
pub(super) fn decline(terms: &Terms<'_>, state: u64) {
    let next = state & !IS_OPEN | IS_DECLINED;
    let _ = terms.state.compare_exchange(state, next, Ordering::AcqRel, Ordering::Relaxed);
}

/// Fills a prefix of `into` from the loan that was in `state`. It may change the rest of `into` too.
pub(super) fn take(terms: &Terms<'_>, state: u64, peer: &Member, into: &mut [u8]) -> usize {
    let [address, len, id_address] = [terms.address, terms.len, terms.id_address]
        .map(|word| word.load(Ordering::Relaxed) as usize);
    let (taken, mut id) = (state as u32 as usize, [0; 8]);
    let left = (len as u32 as usize).saturating_sub(taken);
    let count = left.min(into.len()).min(LONGEST_COPY);
    let pieces = [(address.wrapping_add(taken), &mut into[..count]), (id_address, &mut id[..])];
    let is_copied =
        sys::read_process_memory(peer.pid, pieces) && !u64::from_ne_bytes(id) == peer.id.0;
    let next = match is_copied {
        false => state & !IS_OPEN | IS_REFUSED,
        true if count == left => (state + count as u64) & !IS_OPEN,
        true => state + count as u64,
    };
    let is_counted = terms.state.compare_exchange(state, next, Ordering::AcqRel, Ordering::Relaxed);
    if is_copied && is_counted.is_ok() { count } else { 0 }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::types::ProcessId;

    /// Lends bytes as this process, to a reader that takes the lender for `id`. Returns the lender, how
    /// many bytes it counted, and the reader's buffer.
    fn lend_to_reader_of(id: u64) -> (Lender, usize, Vec<u8>) {
        let member =
            |id| Member { id: ProcessId(id), pid: std::process::id(), ..Member::default() };
        let [state, address, len, id_address] = &[0; 4].map(AtomicU64::new);
        let terms = Terms { state, address, len, id_address };
        let (mut lender, bytes, mut into) =
            (Lender::new(&member(1)), [7; SHORTEST], vec![0; SHORTEST]);
        lender.lend(&terms, &bytes);
        let taken = take(&terms, open_loan(&terms).unwrap(), &member(id), &mut into);
        assert_eq!((lender.count(&terms, SHORTEST), open_loan(&terms)), (taken, None));
        (lender, taken, into)
    }

    #[test]
    fn a_reader_takes_a_loan_only_from_the_process_that_it_expects() {
        let (lender, taken, _) = lend_to_reader_of(2);
        assert_eq!((taken, lender.is_refused, lender.owed), (0, true, SHORTEST));

        let own = [0u8];
        let pieces = [(own.as_ptr().expose_provenance(), &mut [0][..]), (0, &mut [][..])];
        if !sys::read_process_memory(std::process::id(), pieces) {
            return eprintln!("skipped: process_vm_readv is forbidden here");
        }
        let (lender, taken, bytes) = lend_to_reader_of(1);
        assert!(taken == SHORTEST && bytes == [7; SHORTEST] && lender.would_lend(SHORTEST));
    }
}
