//! The agent's handling of what crosses the overlay: it forwards and applies events, and carries status
//! queries.

use super::Agent;
use crate::control::Event;
use crate::control::detector::Exit;
use crate::control::overlay::ControlMessage;
use crate::control::status::{Context, Output, StatusService};
use crate::types::{Cause, ContextId, ExitReason, ProcessId};
use crate::util::lock;

impl Agent {
    /// Carries out [`Command::Replay`](crate::control::Command::Replay).
    pub(super) fn replay(&mut self, context: ContextId) {
        self.log.about(context).into_iter().for_each(|event| self.apply(event));
    }

    /// Answers the ranks that shrink a communicator which this process has closed, and lets go of their votes.
    pub(super) fn release_closed(&mut self) {
        for context in self.log.pinned_contexts() {
            if !self.runtime.contexts_with(self.me.id).contains(&context) {
                self.replay(context);
                self.log.unpin(context);
            }
        }
    }

    /// Unless `event` is a duplicate, forwards it to every neighbour but the one that it came
    /// `from`, and applies it. It is forwarded first, so that it travels ahead of any event that it
    /// causes.
    pub(super) fn gossip(&mut self, event: Event, from: Option<ProcessId>) {
        if self.log.record(&event) {
            tracing::debug!(rank = self.me.world_rank, ?event);
            self.broadcast(&ControlMessage::Event(event.clone()), from);
            self.apply(event);
        }
    }

    fn broadcast(&mut self, message: &ControlMessage, except: Option<ProcessId>) {
        let detector = &self.detector;
        self.overlay.broadcast(message, |peer| Some(peer) != except && !detector.has_exited(peer));
    }

    pub(super) fn apply(&mut self, event: Event) {
        let (me, now) = (self.me.id, self.time.now);
        match event {
            Event::Exited(process, _) if process == me && self.left_at.is_some() => {}
            Event::Exited(process, reason) => self.on_exit_event(process, &reason, Exit::Confirmed),
            Event::FoundGone(process, reason) => {
                self.on_exit_event(process, &reason, Exit::Unconfirmed)
            }
            Event::Suspect(process, incarnation) if process == me => self.refute(incarnation),
            Event::Suspect(process, incarnation) => {
                self.detector.on_suspect(process, incarnation, now)
            }
            Event::Alive(process, incarnation) => {
                // An absent neighbour has had no pings to answer.
                if self.detector.on_alive(process, incarnation) {
                    self.overlay.neighbours.entry(process).and_modify(|it| it.heard = now);
                }
            }
            Event::LinkClosed(link) => self.on_link_closed(link),
            Event::LinkBroken(link) => self.on_link_broken(link),
            Event::Failed(context, ref cause) => {
                match *cause {
                    Cause::Link([_, lost], ExitReason::Silent(_)) if lost == me => {
                        self.fence_if_resumed()
                    }
                    Cause::Withdrew(process, ..) => self.consensus.on_withdrawal(context, process),
                    _ => {}
                }
                self.runtime.on_event(&event);
            }
            Event::Waiting(context, ref report) => {
                // If this process closed the communicator before that call, the rank waits in vain.
                let mismatch = self.runtime.on_event(&event);
                let closed = lock(&self.control.closed).get(&context).copied();
                let left_early = closed.filter(|(_, made)| *made < report.seq);
                let left_early = left_early.map(|(rank, _)| Cause::Exited(rank, ExitReason::Left));
                if let Some(cause) = mismatch.or(left_early) {
                    self.gossip(Event::Failed(context, cause), None);
                }
            }
            Event::Paxos(instance, ref message) => {
                self.runtime.on_event(&event);
                let reply = self.consensus.on_message(&self.control, instance, message.clone());
                reply.into_iter().for_each(|reply| self.gossip(reply, None));
            }
            Event::Aborted(process, code, worlds) => {
                // A rank that a shrink has just left out must not end the job of those who go on.
                self.advance_consensus();
                let culprit = self.connections.members.get(&process);
                if worlds.contains(&self.me.world)
                    && self.left_at.is_none()
                    && !self.detector.is_left_behind(process)
                {
                    // Every rank exits with the same status, so a supervisor must be told which one
                    // aborted.
                    culprit.inspect(|culprit| self.runtime.blame(culprit));
                    self.exit_code = Some(code);
                    self.leave(ExitReason::Left);
                }
            }
        }
    }

    /// Gives the status service a turn, and carries out what it asks for.
    pub(super) fn with_status(&mut self, work: impl FnOnce(&mut StatusService, &mut Context<'_>)) {
        let (now, me, members) = (self.time.now, &*self.me, &self.connections.members);
        let mut context =
            Context { now, me, members, process: &*self.inspect, outputs: Vec::new() };
        work(&mut self.status, &mut context);
        for output in context.outputs {
            match output {
                Output::Broadcast(message, except) => {
                    let except = except.and_then(|token| self.overlay.find(token));
                    self.broadcast(&ControlMessage::Status(message), except)
                }
                Output::Send(message, to) => {
                    self.overlay.send(to, &ControlMessage::Status(message))
                }
                Output::Answer(report, token) => {
                    for mut tool in self.tools.extract_if(.., |tool| tool.token == token) {
                        tool.queue(&report);
                        let _ = tool.flush();
                    }
                }
                Output::Wake => self.runtime.wake(),
            }
        }
    }

    /// Answers those who wait for the overlay to be connected, or for a status query that has
    /// finished.
    pub(super) fn answer_waiters(&mut self) {
        if !self.when_connected.is_empty() && self.is_connected() {
            self.when_connected.clear();
            self.runtime.wake();
        }
        self.with_status(StatusService::poll);
    }
}
