//! The failure detector: what this process believes of each peer. It follows SWIM.
//!
//! - A process *watches* the peers that it has connections or dials to. When one has been silent for half
//!   the peer timeout, the watcher gossips that it *suspects* it.
//! - A suspect that hears this *refutes* it, by gossiping a higher *incarnation*, a number that only it
//!   raises. That shows that it runs, and that some path leads to it.
//! - A suspect that has not done so after another half of the timeout is *absent*, until it does.
//! - A process *gives up* on a peer that is absent, and on one that it has watched in vain for the whole
//!   timeout. That is for good: the two are never again in one communicator.
//!
//! Each process reaches these verdicts by its own timers, and takes none from another. So processes that
//! can all reach each other never give one another up, whatever a cut-off process says when it returns.

use std::collections::BTreeMap;
use std::time::Duration;

use super::timing::Timing;
use super::{Event, PeerStatus};
use crate::progress::TICK;
use crate::types::ProcessId;
use crate::util::IdMap;

/// For how long each watched peer has been silent, of those whose heartbeat is overdue.
pub(super) type Silences = BTreeMap<ProcessId, Duration>;

/// Has entries only for the peers that have been suspected, or have exited.
#[derive(Default)]
pub(super) struct Detector(IdMap<ProcessId, Belief>);

#[derive(Default)]
struct Belief {
    incarnation: u32,
    /// When this process heard the suspicion that the peer has yet to refute.
    suspected_since: Option<Duration>,
    is_absent: bool,
    exit: Option<Exit>,
    /// Whether a shrink that this process went on from has left the peer out, not knowing it to be gone.
    is_left_behind: bool,
    /// Set while this process's own watch finds the peer silent: when it last had it suspected.
    accused_at: Option<Duration>,
    /// Likewise: since when it has known that the peer runs nevertheless.
    running_since: Option<Duration>,
}

/// A process has ended. It is `Unconfirmed` if it may first have gone on without this one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Exit {
    Unconfirmed,
    Confirmed,
}

pub(super) enum Verdict {
    Suspect(Event),
    /// It is repeated while it holds. A peer that `is_running` has refuted the suspicion.
    GiveUp {
        peer: ProcessId,
        is_running: bool,
    },
}

impl Detector {
    pub(super) fn on_suspect(&mut self, peer: ProcessId, incarnation: u32, now: Duration) {
        self.on_alive(peer, incarnation);
        let belief = self.0.entry(peer).or_default();
        if belief.incarnation == incarnation {
            belief.suspected_since.get_or_insert(now);
        }
    }

    /// Returns whether the peer was absent until now.
    pub(super) fn on_alive(&mut self, peer: ProcessId, incarnation: u32) -> bool {
        let belief = self.0.entry(peer).or_default();
        if incarnation <= belief.incarnation {
            return false;
        }
        (belief.incarnation, belief.suspected_since) = (incarnation, None);
        std::mem::take(&mut belief.is_absent)
    }

    pub(super) fn on_exit(&mut self, peer: ProcessId, exit: Exit) {
        let belief = self.0.entry(peer).or_default();
        belief.exit = belief.exit.max(Some(exit));
    }

    pub(super) fn on_left_behind(&mut self, peer: ProcessId) {
        self.0.entry(peer).or_default().is_left_behind = true;
    }

    pub(super) fn remove(&mut self, peer: ProcessId) {
        self.0.remove(&peer);
    }

    /// Runs the timers.
    pub(super) fn review(
        &mut self,
        now: Duration,
        timing: Timing,
        silences: &Silences,
    ) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        silences.keys().for_each(|peer| _ = self.0.entry(*peer).or_default());
        for (&peer, belief) in self.0.iter_mut().filter(|(_, belief)| belief.exit.is_none()) {
            let silence = silences.get(&peer).copied().unwrap_or_default();
            belief.is_absent =
                belief.suspected_since.is_some_and(|it| now - it >= timing.suspicion());
            if belief.is_absent || silence < timing.suspicion() {
                (belief.accused_at, belief.running_since) = (None, None);
            } else if belief.accused_at.is_none_or(|at| now - at > timing.timeout) {
                // It is repeated, since no other process may be watching this peer.
                belief.accused_at = Some(now);
                verdicts.push(Verdict::Suspect(Event::Suspect(peer, belief.incarnation)));
            } else if belief.suspected_since.is_none() {
                belief.running_since.get_or_insert(now);
            }
            if belief.is_absent || silence >= timing.timeout {
                verdicts.push(Verdict::GiveUp { peer, is_running: belief.running_since.is_some() });
            }
        }
        verdicts
    }

    /// The events that bring a new neighbour's beliefs up to date, however old they are.
    pub(super) fn summary(&self) -> impl Iterator<Item = Event> {
        self.0.iter().filter(|(_, belief)| belief.exit.is_none()).flat_map(|(&peer, belief)| {
            let alive = (belief.incarnation > 0).then_some(Event::Alive(peer, belief.incarnation));
            let suspect = belief.suspected_since.map(|_| Event::Suspect(peer, belief.incarnation));
            alive.into_iter().chain(suspect)
        })
    }

    pub(super) fn status(&self, peer: ProcessId) -> PeerStatus {
        match self.0.get(&peer).map(|belief| (belief.exit, belief.is_absent)) {
            None | Some((None, false)) => PeerStatus::Present,
            Some((Some(Exit::Confirmed), _)) => PeerStatus::Dead,
            Some(_) => PeerStatus::Absent,
        }
    }

    pub(super) fn is_present(&self, peer: ProcessId) -> bool {
        self.status(peer) == PeerStatus::Present
    }

    pub(super) fn is_left_behind(&self, peer: ProcessId) -> bool {
        self.0.get(&peer).is_some_and(|belief| belief.is_left_behind)
    }

    pub(super) fn has_exited(&self, peer: ProcessId) -> bool {
        self.0.get(&peer).is_some_and(|belief| belief.exit.is_some())
    }

    /// Whether `peer` runs, and yet stays silent to this process. One that resumes after a pause may
    /// refute a moment before it answers, so that takes a tick.
    pub(super) fn is_cut_off(&self, peer: ProcessId, now: Duration) -> bool {
        self.0.get(&peer).and_then(|it| it.running_since).is_some_and(|since| now - since >= TICK)
    }

    /// Whether `peer` may be on the other side of a partition that no shrink has dealt with.
    pub(super) fn is_in_doubt(&self, peer: ProcessId) -> bool {
        self.0.get(&peer).is_some_and(Belief::is_in_doubt)
    }

    pub(super) fn in_doubt(&self) -> impl Iterator<Item = ProcessId> {
        self.0.iter().filter(|(_, belief)| belief.is_in_doubt()).map(|(peer, _)| *peer)
    }
}

impl Belief {
    fn is_in_doubt(&self) -> bool {
        let is_unaccounted =
            self.exit.map_or(self.suspected_since.is_some(), |exit| exit == Exit::Unconfirmed);
        is_unaccounted && !self.is_left_behind
    }
}
