//! Says where a rank is in one communicator, and what its unfinished calls there need of other ranks.

use super::CommState;
use crate::control::status::{CommStatus, Need, Operation};
use crate::link::{Links, Pending};
use crate::types::{Call, ContextId, RECENT};

/// A communicator with more lineages of subgroups than this does not list them.
const MOST_MEETINGS: usize = 1024;

/// A copy of what a rank has done in a communicator, which outlasts the communicator.
#[derive(Clone)]
pub(in crate::runtime) struct Ledger {
    pub context: ContextId,
    rank: usize,
    pub size: usize,
    pub entered: u64,
    shrinks: u64,
    last_finished: Option<Call>,
    /// Each with its stamp.
    pub recent: [Option<(u64, Call)>; RECENT],
}

impl Ledger {
    /// That of a communicator which has been closed.
    pub(in crate::runtime) fn status(&self) -> CommStatus {
        let Self { context, rank, size, entered, shrinks, .. } = *self;
        let describe = |call: Call| {
            format!("#{} ({} at {})", call.seq, call.fingerprint.name(), call.location())
        };
        let last_finished = self.last_finished.filter(|call| call.seq > 0).map(describe);
        let (is_open, has_failed, has_deadline, meetings) = (false, false, false, None);
        CommStatus {
            context,
            rank,
            size,
            is_open,
            has_failed,
            has_deadline,
            entered,
            shrinks,
            has_timed_shrink: false,
            meetings,
            last_finished,
        }
    }
}

impl CommState {
    pub(in crate::runtime) fn ledger(&self) -> Ledger {
        let (group, queue) = (&self.group, self.queue.lock());
        Ledger {
            context: group.context,
            rank: group.rank,
            size: group.size(),
            entered: queue.entered,
            shrinks: queue.shrinks,
            last_finished: queue.last_finished,
            recent: queue.recent,
        }
    }

    pub(in crate::runtime) fn status(&self) -> CommStatus {
        let (has_failed, has_deadline) = (self.failure().is_some(), self.has_deadline());
        let meetings = self.meetings(MOST_MEETINGS);
        let status = self.ledger().status();
        let has_timed_shrink = self.queue.lock().has_timed_shrink;
        CommStatus { is_open: true, has_failed, has_deadline, has_timed_shrink, meetings, ..status }
    }

    fn has_deadline(&self) -> bool {
        self.next_deadline().is_some()
    }

    /// The collective that has the backend, or the call that is forming the communicator.
    pub(in crate::runtime) fn running(&self) -> Option<Operation> {
        let call = self.queue.lock().running?;
        Some(self.operation(&call, self.collective_need(call.seq), 1))
    }

    /// Those of the collectives with these numbers that are not over, as one operation. They finish in
    /// order, so what the first needs they all do.
    pub(in crate::runtime) fn unfinished(
        &self,
        numbers: impl Iterator<Item = u64>,
    ) -> Option<Operation> {
        let finished = self.queue.lock().last_finished.map_or(0, |call| call.seq);
        let numbers = Vec::from_iter(numbers.filter(|&seq| seq > finished));
        let first = *numbers.iter().min().filter(|_| self.failure().is_none())?;
        // A nonblocking call says what it is only when its turn comes, and may then be refused. Until
        // then it needs what the running one does.
        let queue = self.queue.lock();
        let call =
            queue.find(first).or(queue.running).filter(|call| !call.fingerprint.is_refused())?;
        drop(queue);
        Some(self.operation(&call, self.collective_need(call.seq), numbers.len()))
    }

    fn collective_need(&self, seq: u64) -> Need {
        match &self.group.meeting {
            _ if seq == 0 => Need::Nothing,
            Some(meeting) => Need::Meeting(meeting.clone()),
            None => Need::Collective(seq),
        }
    }

    pub(in crate::runtime) fn shrink_operation(&self, call: &Call) -> Operation {
        let need = Need::Shrink(self.queue.lock().shrinks);
        self.operation(call, need, 1)
    }

    fn operation(&self, call: &Call, need: Need, count: usize) -> Operation {
        let name = call.fingerprint.name();
        let is_numbered = call.seq > 0 && !self.group.is_meeting();
        Operation {
            context: self.group.context,
            need,
            count,
            has_deadline: self.has_deadline(),
            call: if is_numbered { format!("{name} #{}", call.seq) } else { name.to_owned() },
            location: call.location(),
        }
    }

    pub(in crate::runtime) fn message_operation(
        &self,
        pending: &Pending,
        links: &Links,
    ) -> Operation {
        let Pending { request, has_deadline, .. } = pending;
        Operation {
            context: self.group.context,
            need: self.message_need(pending, links),
            count: 1,
            has_deadline: *has_deadline,
            call: self.name_request(request),
            location: request.call.location(),
        }
    }

    fn message_need(&self, Pending { request, is_unmatched, .. }: &Pending, links: &Links) -> Need {
        let (members, senders) = (&self.group.members, self.group.remote());
        match request.key.rank().map(|rank| members.get(rank)) {
            _ if !is_unmatched => Need::Nothing,
            Some(Some(peer)) if peer.has_exited() => Need::Nothing,
            Some(Some(peer)) if request.mode.is_send() => Need::Receiver(peer.id),
            Some(peer) => peer.map_or(Need::Nothing, |peer| Need::Sender(peer.id)),
            None => {
                let is_gone = |&rank: &usize| {
                    members[rank].has_exited() && links.is_drained(members[rank].id)
                };
                let gone = Vec::from_iter(senders.clone().filter(is_gone));
                let others = senders.len() - usize::from(senders.contains(&self.group.rank));
                // A sweep ends a wildcard whose senders have all gone.
                if others > 0 && gone.len() == others {
                    return Need::Nothing;
                }
                Need::AnySender { first: senders.start, end: senders.end, gone }
            }
        }
    }
}
