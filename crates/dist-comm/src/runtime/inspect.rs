//! What a process tells those who ask where it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::comm::STALL;
use super::waits::{Record, are_all_waiting};
use super::{ProcessState, history};
use crate::control::status::{
    Deadlock, Detail, Inspect, Operation, Stall, Status, Traffic, Unmatched, Wait, Waiter,
};
use crate::link::{Links, Pending, Unexpected};
use crate::progress::TICK;
use crate::types::{ContextId, ElementType};
use crate::util::{SpinLockGuard, lock, notify};

/// How many different needs a wait lists. Those beyond count as ones that may be met.
const MOST_OPERATIONS: usize = 4096;
/// How many it lists of the requests that nobody waits for, and of the unmatched messages.
const MOST_LISTED: usize = 4;
/// A process with more channels than this, or than its share of the job's, cannot show that nothing is in
/// flight. All the replies pass through a few connections, whose backlog is bounded.
const MOST_CHANNELS: usize = 1 << 15;
const MOST_CHANNELS_OF_JOB: usize = 1 << 19;
/// How often the control thread tries for the links' lock, which it must not wait for.
const ATTEMPTS: usize = 64;

impl Inspect for ProcessState {
    fn status(&self, detail: Detail) -> Status {
        // The record is read first and checked last, so a census shows that no wait ended in between.
        let record = lock(&self.waits.record).clone();
        let mut comms = self.comms();
        comms.sort_unstable_by_key(|comm| comm.group.context);
        let mut status =
            Status { comms: comms.iter().map(|it| it.status()).collect(), ..Status::default() };
        if detail == Detail::Communicators {
            return status;
        }
        let links = self.try_links();
        status.waits = self.describe_waits(&record, links.as_deref(), detail == Detail::History);
        let may_go_on = links.as_ref().is_none_or(|links| links.may_act_alone())
            || status.waits.iter().any(|wait| wait.waiter == Waiter::Executor);
        let mut messages = Vec::new();
        if let Some(links) = links.filter(|_| detail != Detail::Waits) {
            let (count, unexpected) = links.unexpected(MOST_LISTED);
            (status.unmatched_count, status.unmatched) =
                (count, unexpected.into_iter().map(unmatched).collect());
            let ranks = comms.iter().map(|comm| comm.group.size()).max().unwrap_or(1);
            let most = MOST_CHANNELS.min(MOST_CHANNELS_OF_JOB / ranks);
            status.traffic = (detail == Detail::Traffic).then(|| traffic(&links, most)).flatten();
            messages.extend(links.recent());
        }
        if detail == Detail::History {
            let mut ledgers = Vec::from_iter(lock(&self.history.closed).iter().cloned());
            ledgers.retain(|ledger| comms.iter().all(|comm| comm.group.context != ledger.context));
            status.comms.extend(ledgers.iter().map(|ledger| ledger.status()));
            ledgers.extend(comms.iter().map(|comm| comm.ledger()));
            ledgers.sort_by_key(|ledger| std::cmp::Reverse(ledger.size));
            status.recent = history::recent_calls(&ledgers, messages);
        } else if !may_go_on && self.options.op_timeout.is_none() {
            status.census = self.waits.census(&record);
        }
        status
    }

    fn stall(&self) -> Option<Stall> {
        let (version, has_threads, awaited) = {
            let record = lock(&self.waits.record);
            (record.version, !record.threads.is_empty(), record.awaited.clone())
        };
        let mut has_awaited = false;
        for (context, seq) in awaited {
            let is_pending = self.collectives(&[(context, seq)]).next().is_some();
            has_awaited |= is_pending;
            if !is_pending {
                lock(&self.waits.record)
                    .awaited
                    .retain(|&other, last| (other, *last) != (context, seq));
            }
        }
        let is_waiting =
            has_threads || has_awaited || self.try_links().is_some_and(|links| links.has_awaited());
        is_waiting.then(|| Stall {
            version: version + self.history.last_stamp(),
            may_be_certain: has_threads && self.options.op_timeout.is_none() && are_all_waiting(),
        })
    }

    fn on_deadlock(&self, deadlock: &Deadlock) {
        self.end_deadlock(deadlock);
    }

    fn on_likely_deadlock(&self, waits: &Arc<str>) {
        *lock(&self.waits.likely_deadlock) = Some((self.history.last_stamp(), Arc::clone(waits)));
    }

    fn warn(&self, warning: &str) {
        notify(format_args!("{warning}"));
    }

    fn on_post_mortem(&self, report: String) {
        self.options.on_post_mortem.iter().for_each(|hook| hook(report.clone()));
    }
}

/// The unfinished messages of one wait. Those with the same peer that are equally far count as one.
#[derive(Default)]
struct Messages(BTreeMap<(ContextId, Option<usize>, [bool; 3]), Operation>);

impl Messages {
    fn add(
        &mut self,
        pending: &Pending,
        most: usize,
        describe: impl FnOnce() -> Option<Operation>,
    ) {
        let Pending { request, is_unmatched, has_deadline, .. } = pending;
        let key = (
            request.context,
            request.key.rank(),
            [request.mode.is_send(), *is_unmatched, *has_deadline],
        );
        if let Some(operation) = self.0.get_mut(&key) {
            operation.count += 1;
        } else if self.0.len() < most {
            self.0.extend(describe().map(|operation| (key, operation)));
        }
    }
}

impl ProcessState {
    /// `None` if a thread keeps the links for long, and so is not waiting.
    pub(super) fn try_links(&self) -> Option<SpinLockGuard<'_, Links>> {
        (0..ATTEMPTS).find_map(|_| {
            self.links.try_lock().or_else(|| {
                std::thread::yield_now();
                None
            })
        })
    }

    /// The waits of threads, then that of executors, and then, `with_idle`, the calls that have been
    /// pending for a while with nobody to wait for them.
    pub(super) fn describe_waits(
        &self,
        record: &Record,
        links: Option<&Links>,
        with_idle: bool,
    ) -> Vec<Wait> {
        let mut of_threads =
            BTreeMap::from_iter(record.threads.iter().map(|it| (it.id, Messages::default())));
        let (mut of_executors, mut idle, tick) =
            (Messages::default(), Messages::default(), self.tick());
        for (links, pending) in
            links.iter().flat_map(|links| links.all_pending().map(move |it| (links, it)))
        {
            let describe =
                || Some(self.comm(pending.request.context)?.message_operation(&pending, links));
            let mut is_waited_for = pending.is_awaited;
            for id in pending.waits {
                is_waited_for |= of_threads
                    .get_mut(&id)
                    .map(|it| it.add(&pending, MOST_OPERATIONS, describe))
                    .is_some();
            }
            let is_old =
                pending.first_seen > 0 && TICK * tick.saturating_sub(pending.first_seen) >= STALL;
            if pending.is_awaited {
                of_executors.add(&pending, MOST_OPERATIONS, describe);
            } else if with_idle && is_old && !is_waited_for {
                idle.add(&pending, MOST_LISTED, describe);
            }
        }

        let mut waits = Vec::new();
        for wait in &record.threads {
            let shrink = wait.shrink.and_then(|(context, call, has_deadline)| {
                Some(Operation { has_deadline, ..self.comm(context)?.shrink_operation(&call) })
            });
            let messages = of_threads.remove(&wait.id).unwrap_or_default().0.into_values();
            let operations =
                self.collectives(&wait.collectives).chain(shrink).chain(messages).collect();
            waits.push(Wait { waiter: Waiter::Thread, operations, spare: wait.spare });
        }
        // Any one request that ends may set an executor going.
        let awaited = Vec::from_iter(record.awaited.iter().map(|(&context, &seq)| (context, seq)));
        let operations =
            Vec::from_iter(self.collectives(&awaited).chain(of_executors.0.into_values()));
        if let Some(spare) = operations.iter().map(|it| it.count).sum::<usize>().checked_sub(1) {
            waits.push(Wait { waiter: Waiter::Executor, operations, spare });
        }
        if with_idle {
            let running = self.comms().into_iter().filter_map(|comm| comm.running());
            let listed = || waits.iter().flat_map(|wait| &wait.operations);
            let is_new = |it: &Operation| {
                listed().all(|other| (other.context, &other.call) != (it.context, &it.call))
            };
            let operations = running.filter(is_new).chain(idle.0.into_values()).collect();
            waits.push(Wait { waiter: Waiter::Nobody, operations, spare: 0 });
        }
        waits
    }

    /// An operation for each communicator on which any of these collectives is unfinished.
    fn collectives(&self, calls: &[(ContextId, u64)]) -> impl Iterator<Item = Operation> {
        let mut numbers = BTreeMap::<_, Vec<u64>>::new();
        calls.iter().for_each(|&(context, seq)| numbers.entry(context).or_default().push(seq));
        numbers
            .into_iter()
            .filter_map(|(context, numbers)| self.comm(context)?.unfinished(numbers.into_iter()))
    }
}

fn unmatched(Unexpected { context, from, envelope, location }: Unexpected) -> Unmatched {
    let status = envelope.status();
    let contents = ElementType::decode(envelope.element).describe(status.count);
    Unmatched { context, from, tag: status.tag, contents, location }
}

fn traffic(links: &Links, most: usize) -> Option<Vec<Traffic>> {
    let all = links.match_counts().map(|(context, peer, [sent, received])| Traffic {
        context,
        peer,
        sent,
        received,
    });
    Some(Vec::from_iter(all.take(most + 1))).filter(|all| all.len() <= most)
}
