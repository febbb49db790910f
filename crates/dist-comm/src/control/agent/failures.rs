//! The agent's verdicts on peers: who has exited, who is given up, and whether this process is fenced.

use std::time::Duration;

use super::Agent;
use crate::control::Event;
use crate::control::connection_manager::Refusal;
use crate::control::consensus::Observation;
use crate::control::detector::{Exit, Verdict};
use crate::control::handshake::Purpose;
use crate::control::overlay::{ControlMessage, Neighbour};
use crate::control::ring::{Ring, Standing};
use crate::control::timing::Time;
use crate::types::{Cause, ContextId, ErrorKind, ExitReason, Member, ProcessId};

/// A peer that was never a neighbour and refuses connections has usually just exited. Waiting this long
/// before reporting the refusal lets its own `Exited` event, which has the real reason, arrive first.
pub(super) const EXIT_GRACE: Duration = Duration::from_millis(200);

impl Agent {
    /// Gives the failure detector the silences of all that this process watches, and acts on its verdicts.
    pub(super) fn review_silences(&mut self) {
        let (now, timing) = (self.time.now, self.timing);
        let neighbours = self.watched().map(|it| (it.peer.id, now - it.heard));
        let dials = self.connections.dials().filter(|(key, _)| key.1 != Purpose::Control);
        let dials = dials.map(|(key, dial)| (key.0, now - dial.since));
        let mut silences = Vec::from_iter(neighbours.chain(dials).chain(self.link_silences()));
        silences.retain(|&(peer, it)| it >= timing.overdue() && self.detector.is_present(peer));
        // A map keeps the last value for each peer, which is then its longest silence.
        silences.sort_unstable();
        self.silences = silences.into_iter().collect();
        for verdict in self.detector.review(now, timing, &self.silences) {
            match verdict {
                Verdict::Suspect(event) => self.gossip(event, None),
                // Gossip also tells of processes that this one never knew, or has forgotten.
                Verdict::GiveUp { peer, .. } if !self.connections.members.contains_key(&peer) => {
                    self.detector.remove(peer)
                }
                Verdict::GiveUp { peer, is_running } => {
                    self.give_up(peer, |this| this.describe_silence(peer, is_running))
                }
            }
        }
        self.connections
            .cancel_if(|key, dial| key.1 != Purpose::Control && now - dial.since >= timing.timeout);
    }

    fn describe_silence(&self, peer: ProcessId, is_running: bool) -> ExitReason {
        let timeout = self.timing.timeout;
        let has_answered = self.overlay.neighbours.get(&peer).is_some_and(|it| it.has_answered);
        let is_watched =
            self.silences.get(&peer).is_some_and(|it| *it + self.timing.heartbeat > timeout);
        match self.connections.obstacle(peer).filter(|_| is_watched && !has_answered) {
            _ if is_running => ExitReason::Unreachable(format!(
                "carried nothing for {timeout:.1?}, though both run"
            )),
            Some(why) => ExitReason::Unreachable(format!("was not made in {timeout:.1?} ({why})")),
            None => ExitReason::Silent(timeout),
        }
    }

    /// Fails every communicator that has `peer`, on all its ranks. None can have both processes again.
    pub(super) fn give_up(&mut self, peer: ProcessId, reason: impl FnOnce(&Self) -> ExitReason) {
        let member = self.connections.members.get(&peer).filter(|member| !member.has_exited());
        let Some(member) = member.cloned().filter(|_| !self.detector.has_exited(peer)) else {
            return;
        };
        self.overlay.broadcast(&ControlMessage::GivenUp, |neighbour| neighbour == peer);
        let reason = reason(self);
        let cause = Cause::Link([self.me.id, peer], reason.clone());
        self.mark_exited(&member, reason, |this| drop(this.fail_shared(peer, &cause)));
        self.reroute_links();
    }

    /// Fails the communicators that have both this process and `peer`, and returns them.
    pub(super) fn fail_shared(&mut self, peer: ProcessId, cause: &Cause) -> Vec<ContextId> {
        let contexts = self.runtime.contexts_with(peer);
        contexts.iter().for_each(|it| self.gossip(Event::Failed(*it, cause.clone()), None));
        contexts
    }

    /// The host of `peer` has refused a dial, so the process has ended.
    pub(super) fn on_refused(&mut self, Refusal { peer, purpose, failure, waited }: Refusal) {
        let neighbour = self.overlay.neighbours.get(&peer).filter(|it| it.has_answered);
        let reason = match neighbour {
            _ if self.detector.has_exited(peer) => return,
            // A peer that leaves too does not wait until this process has read that.
            _ if self.left_at.is_some() => return self.detector.on_exit(peer, Exit::Unconfirmed),
            // A process that leaves gracefully says so to its neighbours first.
            Some(_) if purpose == Purpose::Control => ExitReason::Died,
            _ if waited >= EXIT_GRACE => ExitReason::Refused(failure),
            _ => return,
        };
        // A firewall that turns strangers away refuses too. So until the job has admitted this process, it
        // must not tell the job that a member has ended, which would fence that member.
        let has_peer = |ring: &Ring| ring.added().iter().any(|it| it.id == peer);
        if self.rings.iter().any(|ring| ring.standing == Standing::OnTrial && has_peer(ring)) {
            let why = "was refused or closed: the member has ended, or a firewall is in the way";
            return self.give_up(peer, |_| ExitReason::Unreachable(why.to_owned()));
        }
        // The peer must leave the electorate of a shrink only if it cannot have gone on without this
        // process before it ended. Its own lease shows that. If it was no neighbour, no other sign of a
        // partition may be there.
        let is_prompt = neighbour.map_or_else(
            || {
                let is_known = |peer| self.connections.members.contains_key(&peer);
                waited < self.timing.lease()
                    && self.watched().all(|it| self.has_lease(it))
                    && !self.detector.in_doubt().any(is_known)
            },
            |neighbour| self.has_lease(neighbour),
        );
        self.gossip(if is_prompt { Event::Exited } else { Event::FoundGone }(peer, reason), None);
    }

    /// A neighbour goes on without this process only once it has heard it suspected, and has waited in
    /// vain for the refutation. It passes on a suspicion before its next pong. So for a while after a
    /// ping that it has answered, and that followed every refutation, it cannot have gone on.
    fn has_lease(&self, neighbour: &Neighbour) -> bool {
        self.time.real.saturating_sub(neighbour.acked) < self.timing.lease()
            && self.refuted_at.is_none_or(|at| neighbour.acked > at.real)
    }

    pub(super) fn on_exit_event(&mut self, process: ProcessId, reason: &ExitReason, exit: Exit) {
        if process == self.me.id {
            return self.fence();
        }
        let Some(member) = self.connections.members.get(&process) else { return };
        // While it was given up it may have gone on, and the events that would show that may be long gone.
        self.detector.on_exit(process, if member.is_given_up() { Exit::Unconfirmed } else { exit });
        self.on_exit(process, reason);
    }

    pub(super) fn on_exit(&mut self, process: ProcessId, reason: &ExitReason) {
        let Some(member) = self.connections.members.get(&process).cloned() else { return };
        // A peer may accept a link, write on it and leave gracefully, all before its admission is
        // read here. Marking it as exited now would cancel the dial, and lose what it wrote.
        if !reason.is_fatal() && self.connections.awaits_link(process) {
            return self.deferred_exits.push((process, reason.clone()));
        }
        let event = Event::Exited(process, reason.clone());
        self.mark_exited(&member, reason.clone(), |this| _ = this.runtime.on_event(&event));
    }

    /// `tell` lets the communicators know. It runs first so that a call finds their failure, and not only
    /// its consequences. It runs again because a new communicator registers itself and then reads its
    /// members' exit reasons: one that did both in between has seen neither.
    fn mark_exited(&mut self, member: &Member, reason: ExitReason, tell: impl Fn(&mut Self)) {
        tell(self);
        let _ = member.exit_reason.set(reason);
        tell(self);
        self.connections.cancel_if(|key, _| key.0 == member.id && key.1 != Purpose::Control);
        self.runtime.progress_links();
        self.runtime.wake();
    }

    pub(super) fn refute(&mut self, incarnation: u32) {
        let refutation = Event::Alive(self.me.id, incarnation.saturating_add(1));
        if !self.log.contains(&refutation) {
            self.gossip(refutation, None);
            let real = self.overlay.stamp(self.time);
            self.refuted_at = Some(Time { real, ..self.time });
            self.send_heartbeats();
        }
    }

    /// `peer` has given this process up, and so may go on without it.
    pub(super) fn on_given_up(&mut self, peer: ProcessId) {
        self.fence_if_resumed();
        let reason = "was given up after a silence";
        self.give_up(peer, |_| ExitReason::Unreachable(reason.to_owned()));
    }

    /// A process that hears that it was given up cannot tell by that alone which of the two was cut off.
    /// But one that has just been paused knows.
    pub(super) fn fence_if_resumed(&mut self) {
        if self.resumed_at.is_some_and(|at| self.time.now - at < self.timing.timeout) {
            self.fence();
        }
    }

    /// This process takes no further part in the job.
    fn fence(&mut self) {
        self.runtime.fail_all(ErrorKind::Fenced);
        self.leave(ExitReason::Silent(self.timing.timeout));
    }

    pub(super) fn advance_consensus(&mut self) {
        while self.left_at.is_none() {
            let (now, detector, silences) = (self.time.now, &self.detector, &self.silences);
            let is_doubtful =
                |peer| silences.contains_key(&peer) || self.links.is_unexplained(peer);
            let observe = |member: &Member| Observation {
                status: detector.status(member.id),
                is_usable: match member.has_exited() || detector.is_cut_off(member.id, now) {
                    true => Some(false),
                    false => (!is_doubtful(member.id)).then_some(true),
                },
            };
            let outputs = self.consensus.advance(&self.control, now, observe);
            outputs.left_behind.into_iter().for_each(|peer| self.detector.on_left_behind(peer));
            let is_idle = outputs.gossip.is_empty();
            outputs.gossip.into_iter().for_each(|event| self.gossip(event, None));
            if outputs.has_answered {
                self.runtime.wake();
            }
            if is_idle {
                return;
            }
        }
    }
}
