//! Judges the sends and receives that cannot complete, or that have waited long: which error each gets,
//! and whether that fails the communicator.

use std::time::Duration;

use super::CommState;
use super::wait::STALL;
use crate::link::{Envelope, Interruption, Links, Mode, Summary, Unexpected, Waiting};
use crate::progress::TICK;
use crate::types::{Cause, ElementType, ErrorKind, ExitReason, ProcessId, Status};

/// Such as `recv(rank 2, any tag)`.
pub(in crate::runtime) fn describe_message(
    name: &str,
    peer: Option<usize>,
    tag: Option<u32>,
) -> String {
    let peer = peer.map_or("any rank".to_owned(), |rank| format!("rank {rank}"));
    let tag = tag.map_or("any tag".to_owned(), |tag| format!("tag {tag}"));
    format!("{name}({peer}, {tag})")
}

impl CommState {
    /// The error of an interrupted request. `None` while the control plane may yet explain what it saw,
    /// for which it has waited `since` that time.
    pub(crate) fn judge(
        &self,
        request: &Summary,
        why: &Interruption,
        since: Duration,
    ) -> Option<ErrorKind> {
        Some(match *why {
            Interruption::Mismatch(sender, envelope) => {
                self.fail(self.mismatch(request, sender, envelope))
            }
            Interruption::PeerGone(rank, link) => {
                let reason = self.explain_gone(rank, link, since)?;
                // The other ranks can still exchange messages without one that left gracefully.
                if reason.is_fatal() || self.failure().is_some() {
                    self.fail(Cause::Exited(rank, reason))
                } else {
                    self.blame_leaver(request, rank, reason)
                }
            }
            Interruption::TimedOut(after) => {
                let missing = self.awaited(request).into_iter().map(|rank| self.group.peer(rank));
                ErrorKind::Timeout { missing: missing.collect(), after }
            }
            Interruption::OutOfMemory => self.fail_with(ErrorKind::out_of_memory()),
        })
    }

    /// Fails the communicator, because `request` has outlasted `limit`.
    pub(crate) fn time_out(&self, request: &Summary, limit: Duration) {
        self.fail_by_timeout(self.awaited(request), limit);
    }

    /// A sweep's look at the requests that wait for one rank, or for any. Interrupts those whose peers are
    /// gone. Returns the job's timeout, if one has outlasted it.
    pub(crate) fn check_waiting(&self, links: &mut Links, waiting: &Waiting) -> Option<Duration> {
        let (context, source) = (self.group.context, waiting.oldest.0.key.rank());
        // While one partner is still there the wait can yet end, so the others are not asked. Each rank
        // begins with its successor, so that they do not all ask the same one.
        let (own, all) = (self.group.rank, source.map_or(self.group.remote(), |it| it..it + 1));
        let partners = ((own + 1).max(all.start)..all.end).chain(all.start..own.min(all.end));
        let mut check =
            |rank| Some((rank, links.check_peer(self.group.members.get(rank)?, context)?));
        if let Some(Some(gone)) = { partners }.try_fold(None, |_, rank| check(rank).map(Some)) {
            links.give_up(context, source, gone);
            return None;
        }
        // The first reading of the clock may have been a tick old.
        let (waited, limit) = (TICK * waiting.unlimited?, self.process.options.op_timeout?);
        (waited >= STALL.max(limit.saturating_add(TICK))).then_some(limit)
    }

    /// Such as `recv(rank 2, tag 7) at solver.rs:40`.
    pub(crate) fn describe_request(&self, request: &Summary) -> String {
        format!("{} at {}", self.name_request(request), request.call.location())
    }

    /// Such as `recv(rank 2, tag 7)`, with the peer's rank in its world.
    pub(super) fn name_request(&self, Summary { key, call, .. }: &Summary) -> String {
        let member = key.rank().and_then(|rank| self.group.members.get(rank));
        describe_message(call.fingerprint.name(), member.map(|it| it.world_rank), key.tag())
    }

    /// The error of a request whose peer has left in good order. If that peer did send, but under another
    /// tag, then the tag is the likely fault, and not its leaving.
    fn blame_leaver(&self, request: &Summary, rank: usize, reason: ExitReason) -> ErrorKind {
        let is_receive = reason == ExitReason::Left && !request.mode.is_send();
        let find =
            || self.process.links.lock().first_unexpected(request.context, request.key.rank());
        let message = is_receive.then(find).flatten();
        let Some(Unexpected { envelope, location, .. }) = message.filter(|it| {
            // With the right tag, it is a message whose bytes never came.
            request.key.tag().is_some_and(|tag| tag != it.envelope.status().tag)
        }) else {
            return reason.blame(self.group.peer(rank));
        };
        let Status { source, tag, .. } = envelope.status();
        let location = location.map_or(String::new(), |location| format!(", sent at {location}"));
        let peer = self.group.peer(source);
        let unmatched = Some(format!("tag {tag} from rank {}{location}", peer.rank));
        ErrorKind::PeerLeft { peer, unmatched }
    }

    /// The ranks that a request's timeout blames.
    fn awaited(&self, request: &Summary) -> Vec<usize> {
        let group = &self.group;
        let others =
            || group.remote().filter(|&rank| rank != group.rank || group.size() == 1).collect();
        request.key.rank().map_or_else(others, |rank| vec![rank])
    }

    /// A receive's message has another type or length than it expects.
    fn mismatch(&self, request: &Summary, sender: ProcessId, envelope: Envelope) -> Cause {
        let (status, expected) = (envelope.status(), ElementType::decode(request.element));
        let sent = ElementType::decode(envelope.element).describe(status.count);
        let sent_at = self.process.links.lock().location(sender, envelope.site);
        let count = request.bytes.map(|bytes| bytes.checked_div(expected.size).unwrap_or(0));
        let expected =
            count.map_or(expected.describe_any_count(), |count| expected.describe(count));
        let at_most = if request.mode == Mode::PartialReceive { "at most " } else { "" };
        Cause::pairwise([
            (
                self.group.rank,
                format!("expected {at_most}{expected}"),
                Some(request.call.location()),
            ),
            (status.source, format!("sent {sent} with tag {}", status.tag), sent_at),
        ])
    }
}
