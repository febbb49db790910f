//! Puts waiting threads to sleep without missing what they wait for.
//!
//! A thread first declares that it is about to park, then polls once more, and only then sleeps. One
//! parked thread, the *leader*, sleeps in `poll(2)` on the sockets and the doorbell. The others, the
//! *followers*, sleep on a condition variable that the leader signals when it wakes.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::{Doorbell, activity};
use crate::util::lock;

/// Parked threads poll again at least this often, which is how they notice the job's timeouts.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// A descriptor, and the events on it that should end a sleep.
pub(crate) type Interest = (Arc<dyn AsFd + Send + Sync>, PollFlags);

#[derive(Default)]
pub(super) struct Parker {
    /// With none, there is no socket to watch either, and every parked thread is a follower.
    doorbell: Option<Arc<Doorbell>>,
    parked: AtomicUsize,
    /// Grows at each wake-up, so that a thread which is about to park can tell that it missed one.
    epoch: AtomicU64,
    has_leader: Mutex<bool>,
    followers: Condvar,
}

/// A thread's declared intent to park.
pub(super) struct ParkGuard<'a> {
    parker: &'a Parker,
    epoch: u64,
}

impl Parker {
    pub(super) fn new(doorbell: Option<Arc<Doorbell>>) -> Self {
        Self { doorbell, ..Self::default() }
    }

    #[cold]
    pub(super) fn prepare(&self) -> ParkGuard<'_> {
        let epoch = self.epoch.load(Ordering::SeqCst);
        self.parked.fetch_add(1, Ordering::SeqCst);
        // Pairs with the fence in `wake_all`: either that call sees this thread counted, or this
        // thread's last poll sees the change that the call announces.
        fence(Ordering::SeqCst);
        activity::set_about_to_park(true);
        ParkGuard { parker: self, epoch }
    }

    #[inline]
    pub(super) fn has_parked(&self) -> bool {
        self.parked.load(Ordering::Relaxed) > 0
    }

    pub(super) fn wake_all(&self) {
        fence(Ordering::SeqCst);
        if !self.has_parked() {
            return;
        }
        let has_leader = lock(&self.has_leader);
        self.epoch.fetch_add(1, Ordering::SeqCst);
        match &self.doorbell {
            Some(doorbell) if *has_leader => doorbell.ring_own(),
            _ => self.followers.notify_all(),
        }
    }
}

impl ParkGuard<'_> {
    #[cold]
    pub(super) fn park(self, interests: &[Interest]) {
        let parker = self.parker;
        let until_alarm = activity::alarm().map(|it| it.saturating_duration_since(Instant::now()));
        let longest = until_alarm.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP);
        let mut has_leader = lock(&parker.has_leader);
        if parker.epoch.load(Ordering::SeqCst) != self.epoch {
            return;
        }
        let Some(doorbell) = parker.doorbell.as_ref().filter(|_| !*has_leader) else {
            drop(parker.followers.wait_timeout(has_leader, longest));
            return;
        };
        *has_leader = true;
        drop(has_leader);

        let mut watched: Vec<_> =
            interests.iter().map(|(socket, events)| PollFd::new(socket, *events)).collect();
        watched.push(PollFd::new(doorbell, PollFlags::IN));
        // An interruption only ends the sleep early.
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(longest).ok().as_ref());
        doorbell.drain();

        // The doorbell does not say which thread it was rung for. That may even be one that has
        // declared its intent but is not asleep yet, so the epoch grows too.
        let mut has_leader = lock(&parker.has_leader);
        *has_leader = false;
        parker.epoch.fetch_add(1, Ordering::SeqCst);
        parker.followers.notify_all();
    }
}

impl Drop for ParkGuard<'_> {
    fn drop(&mut self) {
        activity::set_about_to_park(false);
        self.parker.parked.fetch_sub(1, Ordering::SeqCst);
    }
}
