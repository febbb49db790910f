//! How the layers below reach a process's communicators: the traits that they define for that.

use std::sync::Arc;
use std::time::Duration;

use super::ProcessState;
use crate::control::{Event, Outcome, PaxosMessage, Runtime};
use crate::link::{Change, Links, Watch};
use crate::progress::activity;
use crate::transport::{Owner, Transport};
use crate::types::{Cause, ContextId, ErrorKind, Member, ProcessId};
use crate::util::SpinLockGuard;

impl Runtime for ProcessState {
    fn on_event(&self, event: &Event) -> Option<Cause> {
        match event {
            Event::Exited(process, reason) if reason.is_fatal() && *process != self.me.id => {
                self.comms().iter().for_each(|comm| comm.on_fatal_exit(*process, reason));
            }
            Event::Failed(context, cause) if !self.has_stopped() => {
                self.comm(*context)?.on_failure(cause);
            }
            Event::Waiting(context, report) => return self.comm(*context)?.find_mismatch(report),
            Event::Paxos(instance, PaxosMessage::Decide(Outcome::Shrink { left_out })) => {
                self.comm(instance.old)?.on_decision(left_out);
            }
            _ => {}
        }
        None
    }

    fn contexts_with(&self, process: ProcessId) -> Vec<ContextId> {
        let comms = self.comms().into_iter().filter(|it| it.group.rank_of(process).is_some());
        comms.map(|comm| comm.group.context).collect()
    }

    fn progress_links(&self) {
        if let Some(links) = self.links.try_lock() {
            self.progress_for_peers(links, |_| ());
        }
    }

    fn watch_links(&self, watch: Watch) -> Vec<(ProcessId, Duration)> {
        self.progress_for_peers(self.links.lock(), |links| links.watch(watch))
    }

    fn change_link(&self, peer: ProcessId, change: Change) {
        let _ = self.link_changes.send((peer, change));
        self.progress.wake_all();
    }

    fn wake(&self) {
        self.progress.wake_all();
    }

    fn blame(&self, culprit: &Member) {
        // The hook takes a rank, which would mean nothing to it in another world.
        if let Some(hook) =
            self.options.on_failure.as_ref().filter(|_| culprit.world == self.me.world)
        {
            hook(culprit.world_rank);
        }
    }

    fn fail_all(&self, cause: ErrorKind) {
        let first = self.fatal_error.get_or_init(|| cause);
        self.listener.get().inspect(|listener| listener.stop());
        self.comms().iter().for_each(|comm| drop(comm.fail_local(first.clone())));
    }
}

impl ProcessState {
    /// Makes progress on the links, for the peers that would otherwise wait for this process's next call:
    /// those that are shutting down gracefully, and those that have sent a `CloseQuery`.
    fn progress_for_peers<T>(
        &self,
        mut links: SpinLockGuard<'_, Links>,
        then: impl FnOnce(&mut Links) -> T,
    ) -> T {
        let has_drained = links.drain_exited();
        links.progress_all(false);
        let result = then(&mut links);
        drop(links);
        if activity::take().needs_wakeup() || has_drained {
            self.progress.wake_all();
        }
        result
    }
}

impl Owner for ProcessState {
    fn add_transport(&self, peer: Arc<Member>, transport: Box<dyn Transport>) {
        self.change_link(peer.id, Change::Open(peer, transport));
    }

    fn break_down(&self, cause: ErrorKind) {
        // All are announced before any fails here, since the program may exit at its first error. The
        // control thread also applies those announcements here, unless the fatal error is set by then.
        self.fatal_error.get_or_init(|| cause.clone());
        for comm in self.comms() {
            comm.announce(&Cause::Failed(comm.group.rank, cause.to_string()));
        }
        self.fail_all(cause);
    }

    fn has_stopped(&self) -> bool {
        self.fatal_error.get().is_some()
    }
}
