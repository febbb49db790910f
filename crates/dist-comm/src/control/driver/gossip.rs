//! What the control thread does about the facts and the surveys that reach it.

use std::io;

use mio::Token;

use super::Driver;
use crate::control::overlay::ControlMessage;
use crate::control::status_query::Asker;
use crate::control::{CommStatus, Event, PaxosMessage, job_status};
use crate::types::{Cause, ContextId, ErrorKind, ExitReason, ProcessId};
use crate::util::lock;

impl Driver {
    pub(super) fn hear(&mut self, signal: ControlMessage, from: Token) {
        match signal {
            ControlMessage::Beat => {}
            ControlMessage::Event(fact) => self.learn(fact, Some(from)),
            ControlMessage::Question { survey } => self.on_question(survey, Some(from)),
            ControlMessage::Answer { survey, from, positions } => {
                self.pass_answer(survey, from, positions)
            }
        }
    }

    pub(super) fn review(&mut self, context: ContextId) {
        self.runtime.check_members(context);
        let facts = self.facts.select(|fact| fact.is_about(context));
        facts.into_iter().for_each(|fact| self.act_on(fact));
    }

    pub(super) fn advance_elections(&mut self) {
        while self.linger_until.is_none() {
            let facts = self.elections.advance(&self.control, &self.local.progress);
            if facts.is_empty() {
                return;
            }
            facts.into_iter().for_each(|fact| self.learn(fact, None));
        }
    }

    /// Passes a new fact on before acting on it, so that it travels ahead of its consequences.
    pub(super) fn learn(&mut self, fact: Event, from: Option<Token>) {
        if self.linger_until.is_some() {
            // Only one thing still matters: a neighbour that is leaving too waits for us to hang up.
            if let Event::Exited(process, _) = fact {
                self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
            }
        } else if self.facts.record(&fact) {
            tracing::debug!(rank = self.local.me.world_rank, ?fact);
            self.overlay.flood(&ControlMessage::Event(fact.clone()), from);
            self.act_on(fact);
        }
    }

    pub(super) fn act_on(&mut self, fact: Event) {
        let mismatch = self.runtime.on_event(&fact);
        match fact {
            Event::Exited(process, _) if process == self.local.me.id => self.fence(),
            Event::Exited(process, how) => self.on_departure(process, &how),
            Event::Failed(..) => {}
            Event::Waiting(context, report) => {
                let closed = lock(&self.control.closed).get(&context).copied();
                let left_early = closed.filter(|(_, made)| *made < report.seq);
                let left_early = left_early.map(|(rank, _)| Cause::Exited(rank, ExitReason::Left));
                if let Some(cause) = mismatch.or(left_early) {
                    self.learn(Event::Failed(context, cause), None);
                }
            }
            Event::Paxos(instance, note) => {
                let decision =
                    Event::Paxos(instance, PaxosMessage::Decide { left_out: Vec::new() });
                let answer = self.elections.hear(&self.control, instance, note);
                if let Some(answer) = answer.filter(|_| !self.facts.knows(&decision)) {
                    self.learn(answer, None);
                }
            }
            Event::Aborted(.., worlds) if !worlds.contains(&self.local.me.world) => {}
            Event::Aborted(process, code, _) => {
                // All ranks exit alike, so only this tells a supervisor which one was the cause.
                if let Some(culprit) = self.connections.members.get(&process) {
                    self.runtime.blame(culprit);
                }
                self.exit_code = Some(code);
                self.overlay.flood(
                    &ControlMessage::Event(Event::Exited(self.local.me.id, ExitReason::Left)),
                    None,
                );
                self.linger();
            }
        }
    }

    pub(super) fn on_departure(&mut self, process: ProcessId, how: &ExitReason) {
        let Some(member) = self.connections.members.get(&process) else { return };
        // One that may come back keeps its connection, on which it will read that it is out.
        if !how.is_unconfirmed() {
            self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
        }
        if !how.is_fatal() && self.connections.awaits_verdict(process) {
            return self.overtaking.push((process, how.clone()));
        }
        let _ = member.exit_reason.set(how.clone());
        self.tend_links();
        self.local.progress.wake_all();
    }

    pub(super) fn fence(&mut self) {
        self.runtime.fail_all(ErrorKind::Fenced);
        self.stop_at_once();
    }

    /// This process cannot do its part, so none of its communicators can go on.
    pub(super) fn break_down(&mut self, action: &'static str, error: io::Error) {
        self.runtime.break_down(ErrorKind::system(action, error));
    }

    pub(super) fn begin_survey(&mut self, asker: Asker) {
        let survey = self.surveys.begin(asker, self.now());
        self.on_question(survey, None);
    }

    fn on_question(&mut self, survey: u64, from: Option<Token>) {
        if self.surveys.on_question(survey, from) {
            self.overlay.flood(&ControlMessage::Question { survey }, from);
            let positions = self.runtime.statuses();
            self.pass_answer(survey, self.local.me.id, positions);
        }
    }

    fn pass_answer(&mut self, survey: u64, from: ProcessId, positions: Vec<CommStatus>) {
        match self.surveys.route(survey) {
            Some(towards) => {
                self.overlay.send(towards, &ControlMessage::Answer { survey, from, positions })
            }
            None if self.connections.members.contains_key(&from) => {
                self.surveys.on_answer(survey, from, positions)
            }
            None => {}
        }
    }

    /// Gives the results that callers wait for.
    pub(super) fn report(&mut self) {
        if !self.when_watched.is_empty() && self.overlay.is_complete() {
            self.when_watched.clear();
            self.local.progress.wake_all();
        }
        let members = &self.connections.members;
        let live = || members.values().filter(|member| !member.has_exited()).count();
        for survey in self.surveys.take_finished(self.local.progress.clock.now(), live) {
            match survey.asker {
                Asker::Call(result) => drop(result.send(survey.answers)),
                Asker::Tool(mut connection) => {
                    let mut members: Vec<_> = members.values().map(|member| &**member).collect();
                    members.retain(|member| member.world == self.local.me.world);
                    members.sort_unstable_by_key(|member| member.world_rank);
                    let recent = self.runtime.recent_calls();
                    connection.queue(&job_status::describe(&members, &survey.answers, &recent));
                    let _ = connection.flush();
                }
            }
            self.local.progress.wake_all();
        }
    }
}
