//! How the layers below reach a process's communicators: the traits that they define for that.

use std::sync::Arc;

use super::ProcessState;
use crate::control::{Event, PaxosMessage, Runtime};
use crate::transport::{Owner, Transport};
use crate::types::{Cause, ErrorKind, Member, ProcessId};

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
            Event::Paxos(instance, PaxosMessage::Decide { left_out }) => {
                self.comm(instance.old)?.on_decision(left_out);
            }
            _ => {}
        }
        None
    }

    fn has_member(&self, process: ProcessId) -> bool {
        self.comms().iter().any(|comm| comm.group.rank_of(process).is_some())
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
        self.comms().iter().for_each(|comm| drop(comm.fail_local(first.clone())));
    }
}

impl Owner for ProcessState {
    fn add_transport(&self, peer: Arc<Member>, transport: Box<dyn Transport>) {
        let _ = self.opened.send((peer, transport));
        self.progress.wake_all();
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
