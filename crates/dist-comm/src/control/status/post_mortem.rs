//! Sees to it that a failing world gets one post-mortem, while its ranks can still be asked.
//!
//! A process that leaves after an error tells its world that a post-mortem is *wanted*. The lowest live rank
//! then asks all the others, and says when it is *done*. Until then no process that knows of it leaves. One
//! that left earlier has given its last status to its neighbours, as a *farewell*, and they reply for it.

use std::collections::VecDeque;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::record::Status;
use crate::types::ProcessId;

/// The longest that a process puts off leaving.
pub(crate) const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// The ranks that leave within this time of a post-mortem do so for the same failure.
const SAME_FAILURE: Duration = Duration::from_secs(10);
/// More than a process has neighbours.
const MOST_FAREWELLS: usize = 32;

#[derive(Default)]
pub(super) struct PostMortem {
    wanted_since: Option<Duration>,
    done_at: Option<Duration>,
    is_gathering: bool,
    /// Dropping these lets this process leave.
    leaving: Vec<Sender<()>>,
    pub farewells: VecDeque<(ProcessId, Status)>,
}

impl PostMortem {
    /// Returns whether that is news, which must be passed on.
    pub(super) fn on_wanted(&mut self, now: Duration) -> bool {
        let is_news =
            self.wanted_since.is_none() && self.done_at.is_none_or(|it| now >= it + SAME_FAILURE);
        if is_news {
            self.wanted_since = Some(now);
        }
        is_news
    }

    pub(super) fn on_done(&mut self, now: Duration) {
        (self.wanted_since, self.done_at, self.is_gathering) = (None, Some(now), false);
        self.leaving.clear();
    }

    pub(super) fn on_leaving(&mut self, may_leave: Sender<()>) {
        self.leaving.extend(self.wanted_since.map(|_| may_leave));
    }

    pub(super) fn on_farewell(&mut self, from: ProcessId, status: Status) {
        self.farewells.truncate(MOST_FAREWELLS - 1);
        self.farewells.push_front((from, Status { has_left: true, ..status }));
    }

    /// Whether this process is to begin asking now.
    pub(super) fn is_due(&mut self, now: Duration, is_lowest: impl FnOnce() -> bool) -> bool {
        match self.wanted_since.filter(|_| !self.is_gathering) {
            Some(since) if now >= since + LONGEST_DELAY => self.on_done(now),
            Some(_) if is_lowest() => {
                self.is_gathering = true;
                return true;
            }
            _ => {}
        }
        false
    }
}
