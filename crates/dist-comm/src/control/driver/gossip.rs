//! The driver's handling of what crosses the overlay: it forwards and applies events, and answers
//! status queries.

use std::io;

use mio::Token;

use super::Driver;
use crate::control::overlay::ControlMessage;
use crate::control::status::{Context, Output, StatusService};
use crate::control::{Event, PaxosMessage};
use crate::types::{Cause, ContextId, ErrorKind, ExitReason, ProcessId};
use crate::util::lock;

impl Driver {
    pub(super) fn on_message(&mut self, message: ControlMessage, from: Token) {
        match message {
            ControlMessage::Heartbeat => {}
            ControlMessage::Event(event) => self.gossip(event, Some(from)),
            ControlMessage::Status(message) => {
                self.with_status(|status, context| status.on_message(message, from, context))
            }
        }
    }

    /// Carries out [`Command::Replay`](crate::control::Command::Replay).
    pub(super) fn replay(&mut self, context: ContextId) {
        let events = self.log.select(|event| event.subject() == Some(context));
        events.into_iter().for_each(|event| self.apply(event));
    }

    pub(super) fn advance_consensus(&mut self) {
        while self.linger_until.is_none() {
            let events = self.consensus.advance(&self.control, &self.local.progress);
            if events.is_empty() {
                return;
            }
            events.into_iter().for_each(|event| self.gossip(event, None));
        }
    }

    /// Unless `event` is a duplicate, forwards it to every neighbour but the one that it came
    /// `from`, and applies it. It is forwarded first, so that it travels ahead of any event that it
    /// causes.
    pub(super) fn gossip(&mut self, event: Event, from: Option<Token>) {
        if self.linger_until.is_some() {
            // This process is leaving, and waits only for its neighbours to close their
            // connections. A neighbour that is leaving too waits for the same, so this end closes.
            if let Event::Exited(process, _) = event {
                self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
            }
        } else if self.log.record(&event) {
            tracing::debug!(rank = self.local.me.world_rank, ?event);
            self.overlay.broadcast(&ControlMessage::Event(event.clone()), from);
            self.apply(event);
        }
    }

    pub(super) fn apply(&mut self, event: Event) {
        let mismatch = self.runtime.on_event(&event);
        match event {
            Event::Exited(process, _) if process == self.local.me.id => self.fence(),
            Event::Exited(process, reason) => self.on_exit(process, &reason),
            Event::Failed(context, Cause::Withdrew(process, _)) => {
                self.consensus.on_withdrawal(context, process)
            }
            Event::Failed(..) => {}
            Event::Waiting(context, report) => {
                // If this process closed the communicator before that call, the rank waits in vain.
                let closed = lock(&self.control.closed).get(&context).copied();
                let left_early = closed.filter(|(_, made)| *made < report.seq);
                let left_early = left_early.map(|(rank, _)| Cause::Exited(rank, ExitReason::Left));
                if let Some(cause) = mismatch.or(left_early) {
                    self.gossip(Event::Failed(context, cause), None);
                }
            }
            Event::Paxos(instance, message) => {
                let decision =
                    Event::Paxos(instance, PaxosMessage::Decide { left_out: Vec::new() });
                let reply = self.consensus.on_message(&self.control, instance, message);
                if let Some(reply) = reply.filter(|_| !self.log.contains(&decision)) {
                    self.gossip(reply, None);
                }
            }
            Event::Aborted(.., worlds) if !worlds.contains(&self.local.me.world) => {}
            Event::Aborted(process, code, _) => {
                // Every rank exits with the same status, so a supervisor must be told which one
                // aborted.
                if let Some(culprit) = self.connections.members.get(&process) {
                    self.runtime.blame(culprit);
                }
                self.exit_code = Some(code);
                self.leave(ExitReason::Left);
            }
        }
    }

    pub(super) fn on_exit(&mut self, process: ProcessId, reason: &ExitReason) {
        let Some(member) = self.connections.members.get(&process) else { return };
        // A peer whose exit is unconfirmed may still be running. Its connection stays open, so that
        // it can read the event about itself and find that it is fenced.
        if !reason.is_unconfirmed() {
            self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
        }
        // A peer may accept a link, write on it and leave gracefully, all before its admission is
        // read here. Marking it as exited now would cancel the dial, and lose what it wrote.
        if !reason.is_fatal() && self.connections.awaits_admission(process) {
            return self.deferred_exits.push((process, reason.clone()));
        }
        let _ = member.exit_reason.set(reason.clone());
        // A new communicator registers itself, and then reads its members' exit reasons. One that did
        // both since this event was applied has seen neither the event nor the reason.
        self.runtime.on_event(&Event::Exited(process, reason.clone()));
        self.progress_links();
        self.local.progress.wake_all();
    }

    /// The other processes have declared this one lost, so it must take no further part in the job.
    pub(super) fn fence(&mut self) {
        self.runtime.fail_all(ErrorKind::Fenced);
        self.stop_now();
    }

    /// This process cannot do its part, so none of its communicators can go on.
    pub(super) fn break_down(&mut self, action: &'static str, error: io::Error) {
        self.runtime.break_down(ErrorKind::system(action, error));
    }

    /// Gives the status service a turn, and carries out what it asks for.
    pub(super) fn with_status(&mut self, work: impl FnOnce(&mut StatusService, &mut Context<'_>)) {
        let (now, me, members) = (self.now(), &*self.local.me, &self.connections.members);
        let mut context =
            Context { now, me, members, process: &*self.inspect, outputs: Vec::new() };
        work(&mut self.status, &mut context);
        for output in context.outputs {
            match output {
                Output::Broadcast(message, except) => {
                    self.overlay.broadcast(&ControlMessage::Status(message), except)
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
                Output::Wake => self.local.progress.wake_all(),
            }
        }
    }

    /// Answers those who wait for the overlay to be connected, or for a status query that has
    /// finished.
    pub(super) fn answer_waiters(&mut self) {
        if !self.when_connected.is_empty() && self.overlay.is_complete() {
            self.when_connected.clear();
            self.local.progress.wake_all();
        }
        self.with_status(StatusService::poll);
    }
}
