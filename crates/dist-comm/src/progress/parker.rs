//! Puts waiting threads to sleep without missing what they wait for.
//!
//! A thread first declares that it is about to sleep, then looks once more, then sleeps. One
//! sleeper watches the sockets; the others follow it on a condition variable.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::{Doorbell, activity};
use crate::util::lock;

/// Sleepers look around this often, which is how they notice deadlines.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// A descriptor, and the events on it that should end a sleep.
pub(crate) type Interest = (Arc<dyn AsFd + Send + Sync>, PollFlags);

pub(crate) struct Parker {
    /// A world of one has none, and no peer to ring it.
    doorbell: Option<Arc<Doorbell>>,
    sleepers: AtomicUsize,
    /// Grows whenever sleepers should look again.
    epoch: AtomicU64,
    has_watcher: Mutex<bool>,
    followers: Condvar,
}

/// A declared intent to sleep.
pub(super) struct Nap<'a> {
    sleep: &'a Parker,
    epoch: u64,
}

impl Parker {
    pub(crate) fn new(doorbell: Option<Arc<Doorbell>>) -> Self {
        Self {
            doorbell,
            sleepers: 0.into(),
            epoch: 0.into(),
            has_watcher: false.into(),
            followers: Condvar::new(),
        }
    }

    #[cold]
    pub(super) fn prepare(&self) -> Nap<'_> {
        let epoch = self.epoch.load(Ordering::SeqCst);
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        // Pairs with the fence in `wake_all`: it sees this sleeper, or the last look sees its news.
        fence(Ordering::SeqCst);
        activity::set_drowsy(true);
        Nap { sleep: self, epoch }
    }

    /// Makes every thread that sleeps, or is about to, look again.
    pub(crate) fn wake_all(&self) {
        fence(Ordering::SeqCst);
        if self.sleepers.load(Ordering::Relaxed) == 0 {
            return;
        }
        let has_watcher = lock(&self.has_watcher);
        self.epoch.fetch_add(1, Ordering::SeqCst);
        match &self.doorbell {
            Some(doorbell) if *has_watcher => doorbell.ring_own(),
            _ => self.followers.notify_all(),
        }
    }
}

impl Nap<'_> {
    #[cold]
    pub(super) fn sleep(self, interests: &[Interest]) {
        let sleep = self.sleep;
        let mut has_watcher = lock(&sleep.has_watcher);
        if sleep.epoch.load(Ordering::SeqCst) != self.epoch {
            return;
        }
        let Some(doorbell) = sleep.doorbell.as_ref().filter(|_| !*has_watcher) else {
            drop(sleep.followers.wait_timeout(has_watcher, LONGEST_SLEEP));
            return;
        };
        *has_watcher = true;
        drop(has_watcher);

        let mut watched: Vec<_> =
            interests.iter().map(|(socket, events)| PollFd::new(socket, *events)).collect();
        watched.push(PollFd::new(doorbell, PollFlags::IN));
        // An interruption only ends the sleep early.
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(LONGEST_SLEEP).ok().as_ref());
        doorbell.silence();

        // The ring may have been meant for any thread, even one that has yet to lie down.
        let mut has_watcher = lock(&sleep.has_watcher);
        *has_watcher = false;
        sleep.epoch.fetch_add(1, Ordering::SeqCst);
        sleep.followers.notify_all();
    }
}

impl Drop for Nap<'_> {
    fn drop(&mut self) {
        activity::set_drowsy(false);
        self.sleep.sleepers.fetch_sub(1, Ordering::SeqCst);
    }
}
