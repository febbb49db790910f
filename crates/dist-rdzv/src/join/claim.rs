//! Finds out that two live processes were given the same rank, and tells all ranks that are joining.
//!
//! Each process overwrites its rank's *claim* with its own nonce. An earlier claim proves nothing,
//! since its writer may have died and been restarted. But a process that finds its own claim
//! overwritten while it still waits is alive, and has a twin. It publishes a *notice*, and every rank
//! that sees the notice change fails. A notice that was there when a rank came is an earlier run's.

use std::time::{Duration, Instant};

use crate::deadline::time_left;
use crate::error::{Error, Result};
use crate::random::random_bytes;
use crate::reserved;
use crate::stores::Store;
use crate::stores::tcp::dial::DialTarget;

/// How often a rank looks for a twin, where no server tells it to.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long the notice is repeated, for the ranks that were started together but come a little later.
const REPEAT_FOR: Duration = Duration::from_secs(1);
const REPEAT_INTERVAL: Duration = Duration::from_millis(100);

/// When a waiting rank looks at its claim and at the notice. It always does at its deadline.
pub(super) enum Watch<'a> {
    /// When the store interrupts its wait, as our TCP server does.
    Interrupts,
    /// At intervals.
    Polling,
    /// For rank 0, which serves a store that the others dial at this address. A twin on another host
    /// serves a store of its own, so this also looks there, until it finds its own claim.
    Serving(&'a DialTarget<'a>),
}

/// One process's claim on its rank.
#[derive(Debug)]
pub(super) struct Claim {
    root: String,
    rank: usize,
    nonce: [u8; 8],
    old_notice: Option<Vec<u8>>,
}

impl Claim {
    /// `root` is the prefix of the job's keys.
    pub fn new(root: &str, rank: usize) -> Result<Self> {
        Ok(Self { root: root.into(), rank, nonce: random_bytes()?, old_notice: None })
    }

    pub fn publish(&mut self, store: &mut impl Store, deadline: Instant) -> Result<()> {
        self.old_notice = store.get(&self.notice_key(), deadline)?;
        store.set(&self.key(), &self.nonce, deadline)?;
        tracing::debug!(rank = self.rank, "claimed the rank");
        Ok(())
    }

    /// [`Store::wait`], but fails with [`Error::Duplicate`] when some rank turns out to have a twin.
    pub fn wait(
        &self,
        store: &mut impl Store,
        keys: &[String],
        watch: &mut Watch<'_>,
        deadline: Instant,
    ) -> Result<()> {
        loop {
            let until = match watch {
                Watch::Interrupts => deadline,
                Watch::Polling | Watch::Serving(_) => deadline.min(Instant::now() + POLL_INTERVAL),
            };
            let timeout = match store.wait(keys, until) {
                Err(timeout @ Error::Timeout(_)) => timeout,
                other => return other,
            };
            if let Some(rank) = self.find_duplicate(store, watch, deadline)? {
                // Not every rank repeats it, since each notice wakes all the others. Rank 0 does
                // because it may be serving the store, which must stay up for as long.
                if self.rank == rank || self.rank == 0 {
                    self.repeat_notice(store, rank, deadline);
                }
                return Err(Error::Duplicate { rank });
            }
            if time_left(deadline).is_zero() {
                return Err(timeout);
            }
        }
    }

    /// For a rank 0 that should be the one to serve at `dial`: whether its twin does, which is then
    /// told. `None` if no rank 0 of this job answers there.
    pub fn is_served_by_twin(&self, dial: &DialTarget<'_>) -> Option<bool> {
        let mut store = dial.connect(Instant::now()).ok()?;
        // A rank starts its server before it claims.
        let deadline = Instant::now() + POLL_INTERVAL;
        store.wait(&[self.key()], deadline).ok()?;
        let is_twin = store.get(&self.key(), deadline).ok()?? != self.nonce;
        if is_twin {
            let _ = self.publish_notice(&mut store, self.rank, deadline);
        }
        Some(is_twin)
    }

    fn find_duplicate(
        &self,
        store: &mut impl Store,
        watch: &mut Watch<'_>,
        deadline: Instant,
    ) -> Result<Option<usize>> {
        let notice = store.get(&self.notice_key(), deadline)?;
        if let Some(rank) = notice.filter(|new| Some(new) != self.old_notice.as_ref()) {
            return Ok(rank.first_chunk().map(|&rank| u32::from_le_bytes(rank) as usize));
        }
        let mut has_twin = store.get(&self.key(), deadline)?.is_some_and(|it| it != self.nonce);
        if let Watch::Serving(dial) = watch
            && let Some(is_twin) = self.is_served_by_twin(dial)
        {
            has_twin |= is_twin;
            *watch = Watch::Interrupts;
        }
        Ok(has_twin.then_some(self.rank))
    }

    fn repeat_notice(&self, store: &mut impl Store, rank: usize, deadline: Instant) {
        let end = deadline.min(Instant::now() + REPEAT_FOR);
        while self.publish_notice(store, rank, deadline).is_ok() && Instant::now() < end {
            std::thread::sleep(REPEAT_INTERVAL);
        }
    }

    /// The random bytes make each notice differ from the one before.
    fn publish_notice(&self, store: &mut impl Store, rank: usize, deadline: Instant) -> Result<()> {
        let notice = [&(rank as u32).to_le_bytes()[..], &random_bytes::<8>()?].concat();
        store.set(&self.notice_key(), &notice, deadline)
    }

    fn key(&self) -> String {
        format!("{}/{}/{}", self.root, reserved::CLAIM, self.rank)
    }

    fn notice_key(&self) -> String {
        format!("{}/{}", self.root, reserved::DUPLICATE)
    }
}
