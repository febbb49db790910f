//! Finds deadlocks: when a process that waits asks the others, and what it concludes.
//!
//! A *probe* is one or two rounds of queries. The first finds processes that wait only for each other.
//! The second shows that none of them has left its wait meanwhile, and that nothing is in flight between
//! them. Every first reply was made before any second one, so there was an instant at which all those
//! waits held together. None of them can be the first to end, since it needs another to have ended.
//!
//! A deadlock is complete when its last thread begins to wait, so a process has it probed for only at a
//! few *checkpoints* of each stall. Any process's probe does for all that reply to it. So the job as a
//! whole makes at most about one probe a second, and one a minute while its waits are old.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::Context;
use super::graph::{Certainty, Processes, WaitGraph};
use super::record::{Deadlock, Stall, Statuses};
use super::wording::Wording;
use crate::progress::TICK;
use crate::types::ProcessId;
use crate::util::digest;

/// How often a process looks whether it has stalled.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The first checkpoints. The second is there in case the first probe is lost.
const EARLY: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(2250)];
/// Ranks that have waited for each other this long, and made no call, get the warning.
const WARN_AFTER: Duration = Duration::from_secs(20);
/// The time between later checkpoints.
const LATE: Duration = Duration::from_secs(60);
/// A process probes this long after a checkpoint, by when those that stalled with it have passed theirs.
const SLACK: Duration = Duration::from_millis(500);
/// The least time between two probes. A large job has up to twice that.
const GAP: Duration = Duration::from_secs(1);

/// When this process is to probe.
#[derive(Default)]
pub(super) struct Schedule {
    next_look: Duration,
    /// With the number of processes that have exited, since an exit can complete a deadlock too.
    stall: Option<(Stall, usize)>,
    since: Duration,
    /// When this process last replied to a probe of its world.
    last_probe: Option<Duration>,
    /// Set if its own probe found a deadlock that the second round did not bear out.
    pub must_repeat: bool,
}

impl Schedule {
    /// `None` unless the program waits.
    pub(super) fn stalled_for(&self, now: Duration) -> Option<Duration> {
        self.stall.map(|_| now.saturating_sub(self.since))
    }

    pub(super) fn on_probe(&mut self, now: Duration) {
        (self.last_probe, self.must_repeat) = (Some(now), false);
    }

    pub(super) fn is_due(
        &mut self,
        Context { now, me, members, process, .. }: &Context<'_>,
    ) -> bool {
        if *now >= self.next_look {
            self.next_look = *now + LOOK_EVERY;
            let exited = || members.values().filter(|member| member.has_exited()).count();
            let stall = process.stall().map(|stall| (stall, exited()));
            if std::mem::replace(&mut self.stall, stall) != stall {
                self.since = *now;
            }
        }
        if self.stall.is_none() {
            return false;
        }
        let covered = self.last_probe.and_then(|time| time.checked_sub(self.since));
        let checkpoint = match covered {
            // No backing off: the last message in flight may arrive at any moment, and the error is
            // then due as soon as for any other deadlock.
            Some(covered) if self.must_repeat => covered + GAP,
            _ => (EARLY.into_iter().chain([WARN_AFTER]).find(|&it| Some(it) > covered))
                .unwrap_or(covered.unwrap_or_default() + LATE),
        };
        let gap = GAP + GAP * members.len().min(4096) as u32 / 4096;
        let earliest = self.last_probe.map_or(Duration::ZERO, |time| time + gap);
        // Ids are random, so each tick has half as many processes as the next. Of any that are due
        // together only one or two probe, and the rest then need not.
        let ticks = members.len().max(1).ilog2().saturating_sub(me.id.0.trailing_zeros());
        *now >= earliest.max(self.since + checkpoint + SLACK) + TICK * ticks
    }
}

/// A deadlock that is only likely, since another thread or a timeout may yet end a wait.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct LikelyDeadlock {
    /// In ascending order.
    pub stuck: Vec<ProcessId>,
    pub waits: Arc<str>,
}

/// A likely deadlock that has lasted long.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Warning {
    /// One process prints it, even if several have found it.
    pub printer: ProcessId,
    /// For each process in it, a digest of its id and of the lines at which it waits.
    pub keys: Vec<u64>,
    pub text: String,
}

pub(super) enum Finding {
    Nothing,
    /// The first round shows a deadlock, so a second is needed.
    Suspicion,
    /// The second round does not bear out a certain deadlock, though it may yet come to one.
    Unconfirmed,
    Deadlock(Deadlock),
    Likely(LikelyDeadlock, Option<Warning>),
}

/// Judges a round of replies, which is the second if there is an `earlier` one. `was_warned_of` knows the
/// keys of earlier warnings.
pub(super) fn judge(
    statuses: &Statuses,
    earlier: Option<&Statuses>,
    was_warned_of: impl Fn(&u64) -> bool,
    context: &Context<'_>,
) -> Finding {
    let graph = WaitGraph::new(statuses);
    let certain = graph.stuck(graph.wholly_waiting(earlier), Certainty::Certain);
    let likely_for = |time| {
        let has_waited = statuses.iter().filter(|(_, status)| {
            status.stalled_for >= time && status.blocking_waits().next().is_some()
        });
        graph.stuck(has_waited.map(|(&id, _)| id).collect(), Certainty::Likely)
    };
    let likely = likely_for(EARLY[0]);

    let Some(earlier) = earlier else {
        let is_suspect = !certain.is_empty() || !likely.is_empty();
        return if is_suspect { Finding::Suspicion } else { Finding::Nothing };
    };
    let describe =
        |stuck: &Processes| Wording::new(context.members, stuck).waits(&graph, statuses, stuck);
    if !certain.is_empty() {
        let operations = certain.iter().flat_map(|id| statuses[id].blocking_operations());
        let contexts = BTreeSet::from_iter(operations.map(|it| it.context)).into_iter().collect();
        let report = format!(
            "{}; no thread is left to end these waits, so check the tags and the order of the calls, and \
             exchange with send_recv or nonblocking calls",
            describe(&certain)
        );
        let version = |id| statuses[id].census.map_or(0, |census| census.version);
        let versions = certain.iter().map(version).collect();
        let stuck = certain.into_iter().collect();
        return Finding::Deadlock(Deadlock { stuck, versions, contexts, report: report.into() });
    }
    let old = likely_for(WARN_AFTER);
    let keys = Vec::from_iter(old.iter().map(|id| key(*id, statuses)));
    let rank = |id: &&ProcessId| context.members.get(*id).map(|member| member.world_rank);
    let printer = old.iter().min_by_key(rank).filter(|_| !keys.iter().any(was_warned_of));
    let warning = printer.map(|&printer| {
        let text = format!(
            "warning: a deadlock is likely, since these ranks have waited for each other for {WARN_AFTER:?}: \
             {}; it is no error, because another thread or a timeout may yet end a wait",
            describe(&old)
        );
        Warning { printer, keys, text }
    });
    let first = WaitGraph::new(earlier);
    let seemed_certain = !first.stuck(first.wholly_waiting(None), Certainty::Certain).is_empty();
    if seemed_certain && warning.is_none() {
        return Finding::Unconfirmed;
    }
    if likely.is_empty() {
        return Finding::Nothing;
    }
    let waits = describe(&likely).into();
    Finding::Likely(LikelyDeadlock { stuck: likely.into_iter().collect(), waits }, warning)
}

fn key(id: ProcessId, statuses: &Statuses) -> u64 {
    let lines = BTreeSet::from_iter(statuses[&id].blocking_operations().map(|it| &*it.location));
    digest(format!("{id:?} {lines:?}").as_bytes())
}
