//! What the control thread does about the facts and the surveys that reach it.

use std::io;

use mio::Token;

use super::Driver;
use crate::control::overlay::Signal;
use crate::control::survey::Asker;
use crate::control::{Fact, Note, Position, inspect};
use crate::error::ErrorKind;
use crate::group::Cause;
use crate::id::{ContextId, ProcessId};
use crate::lock;
use crate::process::Departure;

impl Driver {
    pub(super) fn hear(&mut self, signal: Signal, from: Token) {
        match signal {
            Signal::Beat => {}
            Signal::Fact(fact) => self.learn(fact, Some(from)),
            Signal::Question { survey } => self.on_question(survey, Some(from)),
            Signal::Answer { survey, from, positions } => self.pass_answer(survey, from, positions),
        }
    }

    pub(super) fn review(&mut self, context: ContextId) {
        if let Some(group) = self.node.group(context) {
            group.check_members();
        }
        let facts = self.facts.select(|fact| fact.is_about(context));
        facts.into_iter().for_each(|fact| self.act_on(fact));
    }

    pub(super) fn advance_elections(&mut self) {
        while self.linger_until.is_none() {
            let facts = self.elections.advance(&self.node);
            if facts.is_empty() {
                return;
            }
            facts.into_iter().for_each(|fact| self.learn(fact, None));
        }
    }

    /// Passes a new fact on before acting on it, so that it travels ahead of its consequences.
    pub(super) fn learn(&mut self, fact: Fact, from: Option<Token>) {
        if self.linger_until.is_some() {
            // Only one thing still matters: a neighbour that is leaving too waits for us to hang up.
            if let Fact::Departed(process, _) = fact {
                self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
            }
        } else if self.facts.record(&fact) {
            tracing::debug!(rank = self.node.me.world_rank, ?fact);
            self.overlay.flood(&Signal::Fact(fact.clone()), from);
            self.act_on(fact);
        }
    }

    pub(super) fn act_on(&mut self, fact: Fact) {
        match fact {
            Fact::Departed(process, _) if process == self.node.me.id => self.fence(),
            Fact::Departed(process, how) => self.on_departure(process, &how),
            Fact::Failed(context, cause) => {
                if let Some(group) = self.node.group(context) {
                    group.on_failure(&cause);
                }
            }
            Fact::Waiting(context, report) => {
                let closed = || {
                    lock(&self.node.closed)
                        .get(&context)
                        .copied()
                        .filter(|(_, made)| *made < report.seq)
                };
                let cause = match self.node.group(context) {
                    Some(group) => group.contradict(&report),
                    None => closed().map(|(rank, _)| Cause::Departed(rank, Departure::Left)),
                };
                if let Some(cause) = cause {
                    self.learn(Fact::Failed(context, cause), None);
                }
            }
            Fact::Vote(ballot, note) => {
                let decision = Fact::Vote(ballot, Note::Decide { left_out: Vec::new() });
                if let (Note::Decide { left_out }, Some(group)) =
                    (&note, self.node.group(ballot.old))
                {
                    group.on_decision(left_out);
                }
                let answer = self.elections.hear(&self.node, ballot, note);
                if let Some(answer) = answer.filter(|_| !self.facts.knows(&decision)) {
                    self.learn(answer, None);
                }
            }
            Fact::Aborted(.., worlds) if !worlds.contains(&self.node.me.world) => {}
            Fact::Aborted(process, code, _) => {
                // All ranks exit alike, so only this tells a supervisor which one was the cause.
                if let Some(culprit) = self.switchboard.members.get(&process) {
                    self.node.blame(culprit);
                }
                self.exit_code = Some(code);
                self.overlay
                    .flood(&Signal::Fact(Fact::Departed(self.node.me.id, Departure::Left)), None);
                self.linger();
            }
        }
    }

    pub(super) fn on_departure(&mut self, process: ProcessId, how: &Departure) {
        let Some(member) = self.switchboard.members.get(&process) else { return };
        // One that may come back keeps its connection, on which it will read that it is out.
        if !how.is_unconfirmed() {
            self.overlay.neighbours.retain(|_, neighbour| neighbour.peer.id != process);
        }
        if how.is_fatal() {
            self.node.groups().iter().for_each(|group| group.on_fatal_departure(process, how));
        } else if self.switchboard.awaits_verdict(process) {
            return self.overtaking.push((process, how.clone()));
        }
        let _ = member.departure.set(how.clone());
        self.tend_links();
        self.node.sleep.wake_all();
    }

    pub(super) fn fence(&mut self) {
        self.node.condemn(ErrorKind::Fenced);
        self.stop_at_once();
    }

    /// This process cannot do its part, so none of its communicators can go on.
    pub(super) fn break_down(&mut self, action: &'static str, error: io::Error) {
        let kind = ErrorKind::system(action, error);
        for group in self.node.groups() {
            group.fail_here(kind.clone());
            self.learn(
                Fact::Failed(
                    group.roster.context(),
                    Cause::Failed(group.roster.rank, kind.to_string()),
                ),
                None,
            );
        }
        self.node.condemn(kind);
    }

    pub(super) fn begin_survey(&mut self, asker: Asker) {
        let survey = self.surveys.begin(asker, self.now());
        self.on_question(survey, None);
    }

    fn on_question(&mut self, survey: u64, from: Option<Token>) {
        if self.surveys.on_question(survey, from) {
            self.overlay.flood(&Signal::Question { survey }, from);
            let positions = self.node.groups().iter().map(|group| group.position()).collect();
            self.pass_answer(survey, self.node.me.id, positions);
        }
    }

    fn pass_answer(&mut self, survey: u64, from: ProcessId, positions: Vec<Position>) {
        match self.surveys.route(survey) {
            Some(towards) => {
                self.overlay.send(towards, &Signal::Answer { survey, from, positions })
            }
            None if self.switchboard.members.contains_key(&from) => {
                self.surveys.on_answer(survey, from, positions)
            }
            None => {}
        }
    }

    /// Gives the results that callers wait for.
    pub(super) fn report(&mut self) {
        if !self.when_watched.is_empty() && self.overlay.is_complete() {
            self.when_watched.clear();
            self.node.sleep.wake_all();
        }
        let members = &self.switchboard.members;
        let live = || members.values().filter(|member| !member.has_departed()).count();
        for survey in self.surveys.take_finished(self.node.clock.now(), live) {
            match survey.asker {
                Asker::Call(result) => drop(result.send(survey.answers)),
                Asker::Tool(mut connection) => {
                    let mut members: Vec<_> = members.values().map(|member| &**member).collect();
                    members.retain(|member| member.world == self.node.me.world);
                    members.sort_unstable_by_key(|member| member.world_rank);
                    let recent = crate::group::describe_recent_calls(&self.node);
                    connection.queue(&inspect::describe(&members, &survey.answers, &recent));
                    let _ = connection.flush();
                }
            }
            self.node.sleep.wake_all();
        }
    }
}
