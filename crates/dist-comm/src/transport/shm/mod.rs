//! The shared-memory transport: a ring buffer each way, in memory that two processes of a host map.
//!
//! `rings` has the protocol, over any memory, so that `model` can check it under loom.

mod copy_costs;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod loans;
#[cfg(test)]
mod model;
mod rings;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Instant;
use std::{io, slice};

use copy_costs::CopyCosts;
use loans::{Lender, Terms};
use rings::{DATA, LOAN, MAX_RECORD, Rings, Shared};
use socket2::SockAddr;

use super::{Connected, Connector, LinkError, LocalEnd, Transport};
use crate::progress::{Doorbell, Interest};
use crate::sys::{self, Mapping, copy_shared};
use crate::types::{LocalSocket, Member};

pub(super) struct ShmConnector;

impl Connector for ShmConnector {
    fn reaches(&self, local: &LocalEnd, peer: &Member) -> bool {
        local.me.shares_memory_with(peer)
    }

    /// Every pair of a host's processes may open a link, so the rings are smaller when they are many.
    fn allocate(&self, on_host: usize) -> io::Result<Option<OwnedFd>> {
        let capacity = ((4 << 20) / on_host.next_power_of_two()).clamp(MAX_RECORD, 256 << 10);
        Ok(Some(Mapping::create(2 * (DATA + capacity))?.1))
    }

    fn open(&self, local: &Arc<LocalEnd>, connected: Connected) -> io::Result<()> {
        let Connected { peer, memory, .. } = connected;
        let theirs = sys::local_address(&peer.socket_name(LocalSocket::Doorbell))?;
        let shm = Shm::open(&*memory?, &local.me, peer.clone(), local.doorbell.clone(), theirs)?;
        local.owner.add_transport(peer, Box::new(shm));
        Ok(())
    }
}

struct Shm {
    rings: Rings<Mapped>,
    lender: Lender,
    costs: CopyCosts,
    peer: Arc<Member>,
    /// Memory does not show that its other user has gone, so the control plane says so.
    has_peer_exited: bool,
}

struct Mapped {
    memory: Mapping,
    doorbell: Arc<Doorbell>,
    peer_doorbell: SockAddr,
}

impl Shm {
    fn open(
        fd: &OwnedFd,
        me: &Member,
        peer: Arc<Member>,
        doorbell: Arc<Doorbell>,
        peer_doorbell: SockAddr,
    ) -> io::Result<Self> {
        // Some systems round the size up to whole pages.
        let room = (rustix::fs::fstat(fd)?.st_size as usize / 2).saturating_sub(DATA);
        if !(MAX_RECORD..=1 << 30).contains(&room) {
            return Err(io::Error::other("the shared region has an impossible size"));
        }
        let capacity = 1 << room.ilog2();
        let memory = Mapping::attach(fd, 2 * (DATA + capacity))?.withhold_from_forks();
        let rings =
            Rings::new(Mapped { memory, doorbell, peer_doorbell }, capacity, me.id < peer.id);
        Ok(Self {
            rings,
            lender: Lender::new(me),
            costs: CopyCosts::default(),
            peer,
            has_peer_exited: false,
        })
    }

    /// The ring is empty, so a loan may be next.
    fn read_loan(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let Some(state) = loans::open_loan(&self.rings.memory.terms(self.rings.incoming)) else {
            return Ok(0);
        };
        // What precedes the loan may have come since.
        if !self.rings.peek()?.is_empty() {
            return self.rings.read(into);
        }
        let (terms, mut taken) = (self.rings.memory.terms(self.rings.incoming), 0);
        if self.costs.declines() {
            loans::decline(&terms, state);
        } else {
            let start = Instant::now();
            taken = loans::take(&terms, state, &self.peer, into);
            self.costs.on_loan_copy(taken, start.elapsed());
        }
        self.rings.wake_writer();
        Ok(taken)
    }
}

impl Transport for Shm {
    fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let mut taken = 0;
        if self.lender.is_busy() {
            let terms = self.rings.memory.terms(self.rings.outgoing);
            taken = self.lender.count(&terms, head.len() + body.len());
            if self.lender.is_busy() {
                return taken;
            }
        }
        let (head, body) =
            (&head[taken.min(head.len())..], &body[taken.saturating_sub(head.len())..]);
        let written = self.rings.write(head, body);
        self.lender.owed = self.lender.owed.saturating_sub(written);
        taken + written
    }

    fn write_or_lend(&mut self, head: &[u8], body: &[u8]) -> usize {
        if self.lender.is_busy() || !self.lender.would_lend(body.len()) {
            return self.write(head, body);
        }
        let written = self.rings.write(head, &[]);
        if written == head.len() {
            self.lender.lend(&self.rings.memory.terms(self.rings.outgoing), body);
            self.rings.wake_reader();
        }
        written
    }

    fn recall(&mut self) {
        self.lender.recall(&self.rings.memory.terms(self.rings.outgoing));
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let start = self.costs.is_sampling().then(Instant::now);
        match self.rings.read(into)? {
            0 if self.has_peer_exited => Err(LinkError::Closed),
            0 => self.read_loan(into),
            len => {
                start.inspect(|start| self.costs.on_ring_read(len, start.elapsed()));
                Ok(len)
            }
        }
    }

    fn can_stall(&self) -> bool {
        false
    }

    fn has_buffered(&self) -> bool {
        self.rings.has_buffered()
    }

    fn arm_wakeup(&mut self, wants_write: bool, _: &mut Vec<Interest>) {
        self.rings.arm_wakeup(wants_write);
    }

    fn on_peer_exit(&mut self) {
        self.has_peer_exited = true;
    }

    // Written bytes are in the peer's mapping already, which outlives this end.
    fn shutdown_write(&mut self) {}

    fn has_unacked(&self) -> bool {
        false
    }

    fn close(&mut self) {
        self.recall();
    }

    fn write_whole(&mut self, head: &[u64], body: &[u8]) -> bool {
        self.rings.write_whole(head, body)
    }

    fn peek(&mut self) -> Result<Option<&[u8]>, LinkError> {
        match self.rings.peek()? {
            [] if self.has_peer_exited => Err(LinkError::Closed),
            bytes => Ok(Some(bytes)),
        }
    }

    fn consume(&mut self, len: usize) {
        self.rings.consume(len);
    }
}

impl Mapped {
    fn terms(&self, ring: usize) -> Terms<'_> {
        let [state, address, len, id_address] =
            [0, 8, 16, 24].map(|it| self.word(ring + LOAN + it));
        Terms { state, address, len, id_address }
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offsets are those of `rings`, and nothing uses a word's bytes in another way.
        unsafe { self.memory.word(offset) }
    }
}

impl Shared for Mapped {
    #[inline]
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn take(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).swap(0, order)
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        fence(order);
    }

    fn wake_peer(&self) {
        self.doorbell.ring(&self.peer_doorbell);
    }

    #[inline(always)]
    unsafe fn put(&self, offset: usize, head: &[u8], body: &[u8]) {
        let len = head.len() + body.len();
        // SAFETY: `at` checks the range, and the caller promises that the peer does not use it.
        let record = unsafe { slice::from_raw_parts_mut(self.memory.at(offset, len), len) };
        let (for_head, for_body) = record.split_at_mut(head.len());
        match (bytemuck::try_cast_slice::<u8, u64>(head), bytemuck::try_cast_slice_mut(for_head)) {
            // A header has just been stored word by word, and wider loads would stall on those stores.
            (Ok(words), Ok(places)) if words.len() < 8 => {
                for (place, &word) in places.iter_mut().zip(words) {
                    // SAFETY: `place` is a valid reference. The write is volatile only to keep the
                    // compiler from turning the loop back into `memcpy`.
                    unsafe { std::ptr::write_volatile::<u64>(place, word) };
                }
            }
            _ => copy_shared(for_head, head),
        }
        copy_shared(for_body, body);
    }

    #[inline]
    unsafe fn get(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: `at` checks the range, and the caller promises that the peer does not write it.
        unsafe { slice::from_raw_parts(self.memory.at(offset, len), len) }
    }

    #[inline]
    fn prefetch(&self, offset: usize, len: usize) {
        sys::prefetch(self.memory.at(offset, len), len);
    }

    #[inline]
    fn prepare(&self, offset: usize, len: usize) {
        sys::prefetch_for_write(self.memory.at(offset, len), len);
    }
}
