//! Does what the links leave undone for their requests: it runs the user's wakers and destructors, turns
//! interruptions into errors, and sweeps for requests that nothing else would ever end.
//!
//! Any thread may do it, in the midst of any wait, so it never unwinds.

use std::sync::Weak;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::ProcessState;
use crate::link::{Closing, Links, Notice};
use crate::progress::{Interest, Reactor, TICK, contain};
use crate::util::notify;

impl ProcessState {
    /// Works on the links, and then does what that has made necessary.
    #[inline(always)]
    pub(crate) fn with_links<T>(&self, work: impl FnOnce(&mut Links) -> T) -> T {
        let (result, needs_upkeep) = self.progress.under_lock(|| {
            let mut links = self.links.lock();
            (work(&mut links), links.needs_upkeep())
        });
        if needs_upkeep || self.is_sweep_due.load(Ordering::Relaxed) {
            self.upkeep();
        }
        result
    }

    /// Drops the buffers of detached requests that have ended. Only a wait does this, since a caller that
    /// merely posts may hold a lock that their destructors take.
    pub(crate) fn drop_released(&self, released: Vec<(Box<dyn Send>, u32)>) {
        for (owner, scope) in released {
            contain(|| drop(owner));
            self.with_links(|links| links.leave_scope(scope));
        }
    }

    #[cold]
    fn upkeep(&self) {
        let now = Instant::now();
        self.sweep(now);
        // Acting on a notice may leave another, such as the waker of the request that it has failed.
        let mut postponed = Vec::new();
        loop {
            let notices = self.progress.under_lock(|| self.links.lock().take_notices(now));
            if notices.is_empty() {
                break;
            }
            postponed.extend(notices.into_iter().filter_map(|notice| self.on_notice(notice)));
        }
        postponed.into_iter().for_each(|notice| self.links.lock().postpone(notice));
        self.progress.wake_if_needed();
    }

    /// Gives the notice back if it must wait.
    fn on_notice(&self, mut notice: Notice) -> Option<Notice> {
        match notice {
            Notice::Wake(waker) => _ = contain(|| waker.wake()),
            Notice::Interrupted { ref request, ref why, ref mut since } => {
                let since = *since.get_or_insert(self.progress.clock.now());
                let kind = match self.comm(request.context).map(|it| it.judge(request, why, since))
                {
                    Some(None) => return Some(notice),
                    kind => kind.flatten(),
                };
                self.links.lock().fail(request.id, kind);
            }
            Notice::TimedOut(request, timeout) => {
                self.comm(request.context)?.time_out(&request, timeout);
                self.links.lock().close(request.context, Closing::AfterFailure);
            }
            Notice::Unclaimed { failure, is_scoped } => {
                if let Some(comm) = self.comm(failure.request.context) {
                    // A scope returns the error itself.
                    let call = (!is_scoped).then(|| comm.describe_request(&failure.request));
                    contain(|| comm.on_unclaimed(&comm.request_error(failure), call));
                }
                self.links.lock().on_reported();
            }
            Notice::Unreceived { sender, envelope, location } => notify(format_args!(
                "rank {} closed a communicator and never received the message with tag {} that rank {} sent{}",
                self.me.world_rank,
                envelope.status().tag,
                sender.world_rank,
                location.map_or(String::new(), |location| format!(" at {location}")),
            )),
        }
        None
    }

    /// The process's clock as sweeps count it, from 1.
    pub(super) fn tick(&self) -> u32 {
        (self.progress.clock.now().as_millis() / TICK.as_millis()) as u32 + 1
    }

    fn sweep(&self, now: Instant) {
        let is_forced = self.is_sweep_due.swap(false, Ordering::Acquire);
        let mut links = self.links.lock();
        let all = links.sweep(now, self.tick(), is_forced);
        let all = Vec::from_iter(all.iter().map(|it| (it, self.comm(it.oldest.0.context))));
        let mut late = Vec::new();
        for (waiting, comm) in &all {
            match comm.as_ref().filter(|comm| comm.failure().is_none()) {
                Some(comm) => {
                    let limit = comm.check_waiting(&mut links, waiting);
                    late.extend(limit.map(|limit| Notice::TimedOut(waiting.oldest.0, limit)));
                }
                None => links.close(waiting.oldest.0.context, Closing::AfterFailure),
            }
        }
        late.into_iter().for_each(|notice| links.postpone(notice));
        drop(links);
    }
}

/// The process outlives all its requests, so once it is gone there is nothing to do.
impl Reactor for Weak<ProcessState> {
    fn progress_all(&self, will_park: bool) -> Vec<Interest> {
        let Some(process) = self.upgrade() else { return Vec::new() };
        let mut links = process.links.lock();
        let (mut interests, released) = (links.progress_all(will_park), links.take_released());
        drop(links);
        process.drop_released(released);
        interests.extend(process.protocol.interests());
        process.upkeep();
        interests
    }

    fn has_work(&self) -> bool {
        self.upgrade().is_some_and(|process| process.links.lock().has_work())
    }
}
