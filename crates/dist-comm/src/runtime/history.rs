//! The last calls of a process, for a post-mortem.
//!
//! Each call is kept under the lock that it takes anyway: a collective in its communicator's queue, and a
//! message in the links. A *stamp* from one counter gives their order.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::ProcessState;
use super::comm::{Ledger, describe_message};
use crate::control::Command;
use crate::control::status::{LONGEST_DELAY, PastCall, Requester};
use crate::link::RecentMessage;
use crate::types::{ExitReason, RECENT};
use crate::util::lock;

/// A program that fails closes its communicators before it leaves, so the last few are remembered.
const MOST_CLOSED: usize = 4;
/// Messages may have pushed every collective out of the last calls, yet it is in collectives that ranks can
/// be compared. So this many are added for each of the largest communicators, and of those as many.
const FOR_COMPARISON: usize = 4;

#[derive(Default)]
pub(super) struct History {
    last_stamp: AtomicU64,
    /// One more than the last stamp when a call last failed because of the job.
    failed_before: AtomicU64,
    pub closed: Mutex<VecDeque<Ledger>>,
}

impl History {
    /// It takes no atomic step, which would cost a quarter of a message. Threads that race get the same
    /// stamp, which at worst loses a call from the record or misplaces it.
    #[inline(always)]
    pub(super) fn stamp(&self) -> u64 {
        let stamp = self.last_stamp() + 1;
        self.last_stamp.store(stamp, Ordering::Relaxed);
        stamp
    }

    #[inline(always)]
    pub(super) fn last_stamp(&self) -> u64 {
        self.last_stamp.load(Ordering::Relaxed)
    }

    pub(super) fn on_error(&self) {
        self.failed_before.store(self.last_stamp() + 1, Ordering::Relaxed);
    }

    pub(super) fn on_closed(&self, ledger: Ledger) {
        let mut closed = lock(&self.closed);
        closed.truncate(MOST_CLOSED - 1);
        closed.push_front(ledger);
    }
}

/// The last calls, oldest first. `ledgers` are in order of size, the largest first.
pub(super) fn recent_calls(ledgers: &[Ledger], messages: Vec<RecentMessage>) -> Vec<PastCall> {
    let collectives = ledgers.iter().enumerate().flat_map(|(index, ledger)| {
        ledger.recent.iter().flatten().map(move |(stamp, call)| (index, ledger, *stamp, call))
    });
    let mut stamps = Vec::from_iter(collectives.clone().map(|(.., stamp, _)| stamp));
    stamps.extend(messages.iter().map(|message| message.stamp));
    stamps.sort_unstable();
    let oldest = stamps.get(stamps.len().saturating_sub(RECENT)).copied().unwrap_or(0);

    let mut calls = Vec::new();
    for (index, ledger, stamp, call) in collectives {
        let is_compared =
            index < FOR_COMPARISON && call.seq + FOR_COMPARISON as u64 > ledger.entered;
        if stamp >= oldest || is_compared {
            let (location, collective) = (call.location(), Some((ledger.context, call.seq)));
            calls.push((
                stamp,
                PastCall { call: call.fingerprint.to_string(), location, collective },
            ));
        }
    }
    for RecentMessage { stamp, mode, key, peer, site } in messages {
        if stamp >= oldest {
            let call = describe_message(mode.name(), key.rank().map(|_| peer as usize), key.tag());
            let location = site.to_string();
            calls.push((stamp, PastCall { call, location, collective: None }));
        }
    }
    calls.sort_by_key(|(stamp, _)| *stamp);
    calls.into_iter().map(|(_, call)| call).collect()
}

impl ProcessState {
    /// Leaves this process's last calls with its neighbours. If it has failed, or another has, it also stays
    /// for the post-mortem. A program that has made calls since its last error has recovered from it.
    pub(super) fn bid_farewell(&self, reason: &ExitReason) {
        if self.options.on_post_mortem.is_none() || *reason == ExitReason::Died {
            return;
        }
        let has_failed = *reason == ExitReason::Panicked
            || self.history.failed_before.load(Ordering::Relaxed) > self.history.last_stamp();
        let (may_leave, released) = crossbeam_channel::bounded(0);
        self.control.send(Command::Status(Requester::Leaving { has_failed, may_leave }));
        _ = released.recv_timeout(LONGEST_DELAY);
    }
}
