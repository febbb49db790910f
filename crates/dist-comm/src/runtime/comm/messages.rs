//! Tagged messages between ranks, as operations over the links.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use super::wait::Awaiting;
use super::{CallDescription, Cause, CommState};
use crate::backend::OpError;
use crate::link::{
    Envelope, Filter, Links, Outcome, PostedBuffersGuard, RecvBuf, RequestId, SendBuf,
    SendDescriptor,
};
use crate::progress::until;
use crate::reduce::{Plain, Writable, bytes_of};
use crate::transport::LinkError;
use crate::types::{Call, ElementType, ErrorKind, Member, Result, zeroed_vec};

/// Describes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// Its number of elements.
    pub count: usize,
}

/// Which message a receive waits for; `None` is any.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub source: Option<usize>,
    pub tag: Option<u32>,
    /// Once set, the receive gives up unless it has found its message.
    pub is_cancelled: Option<&'a AtomicBool>,
}

impl CommState {
    pub(crate) async fn send<T: Plain>(
        &self,
        data: &[T],
        dest: usize,
        tag: u32,
        call: &Call,
    ) -> Result<()> {
        self.admit(Some(dest), call)?;
        let (bytes, element) = (bytes_of(data), ElementType::of::<T>());
        if let Some(ring) = self.mlx_ring() {
            return Box::pin(ring.call(self, *call).send(bytes, dest, tag)).await;
        }
        let operation = async {
            let (peer, loans) = (&self.group.members[dest], PostedBuffersGuard::new(&self.group));
            // SAFETY: `data` stays borrowed while this future lives. It either collects the outcome
            // or drops `loans`, and both end the loan.
            let source = unsafe { SendBuf::new(bytes.as_ptr(), bytes.len()) };
            let ticket = self.group.process.links().send(
                peer,
                self.group.route,
                SendDescriptor { tag, element, source },
            );
            let outcome = self.outcome(ticket, Some(dest), |_, _| None).await;
            loans.disarm();
            outcome.map(drop)
        };
        self.watch_message(call, Some(dest), Some(tag), operation).await
    }

    pub(crate) async fn receive<T: Plain>(
        &self,
        buffer: &mut [T],
        wanted: Wanted<'_>,
        call: &Call,
    ) -> Result<Status> {
        self.admit(wanted.source, call)?;
        let count = buffer.len();
        if let Some(ring) = self.mlx_ring() {
            let mut buffer = Writable::new(buffer);
            return Box::pin(ring.call(self, *call).receive(buffer.bytes(), count, wanted)).await;
        }
        let operation = async {
            let mut buffer = Writable::new(buffer);
            let (bytes, loans) = (buffer.bytes(), PostedBuffersGuard::new(&self.group));
            // SAFETY: as in `send`; `loans` drops before `buffer` does.
            let sink = unsafe { RecvBuf::new(bytes.as_mut_ptr(), bytes.len()) };
            let outcome = self.post(wanted, ElementType::of::<T>(), Some(sink)).await;
            loans.disarm();
            match outcome? {
                Outcome::Received(envelope) => Ok(self.status(envelope)),
                other => Err(self.unfit(&other, &ElementType::of::<T>().describe(count), call)),
            }
        };
        self.watch_message(call, wanted.source, wanted.tag, operation).await
    }

    pub(crate) async fn receive_vec<T: Plain>(
        &self,
        wanted: Wanted<'_>,
        call: &Call,
    ) -> Result<(Vec<T>, Status)> {
        self.admit_envelope(wanted.source, call)?;
        let element = ElementType::of::<T>();
        let operation = async {
            let arrival = match self.post(wanted, element, None).await? {
                Outcome::Claimed(arrival) => arrival,
                other => return Err(self.unfit(&other, &element.describe_any_count(), call)),
            };
            let status = self.status(arrival.envelope);
            let mut buffer = zeroed_vec::<T>(status.count).map_err(|kind| self.fail_with(kind))?;
            let mut writable = Writable::new(&mut buffer);
            let (bytes, loans) = (writable.bytes(), PostedBuffersGuard::new(&self.group));
            // SAFETY: as in `receive`.
            let sink = unsafe { RecvBuf::new(bytes.as_mut_ptr(), bytes.len()) };
            let ticket =
                self.group.process.links().receive_claimed(self.group.context(), arrival, sink);
            let outcome = self.outcome(ticket, Some(status.source), |_, _| None).await;
            loans.disarm();
            drop(writable);
            outcome.map(|_| (buffer, status))
        };
        self.watch_message(call, wanted.source, wanted.tag, operation).await
    }

    pub(crate) async fn probe(&self, wanted: Wanted<'_>, call: &Call) -> Result<Status> {
        self.admit_envelope(wanted.source, call)?;
        self.watch_message(call, wanted.source, wanted.tag, until(|| self.look(wanted))).await
    }

    pub(crate) fn try_probe(&self, wanted: Wanted<'_>, call: &Call) -> Result<Option<Status>> {
        self.admit_envelope(wanted.source, call)?;
        Ok(self.look(wanted).and_then(Result::ok))
    }

    /// `None` if no matching message has come, but one still may.
    fn look(&self, wanted: Wanted<'_>) -> Option<Result<Status, OpError>> {
        let mut links = self.group.process.links();
        let gone = self.progress(&mut links, wanted.source);
        let found = links.peek(self.group.context(), self.filter(wanted));
        found.map(|envelope| Ok(self.status(envelope))).or(gone.map(Err))
    }

    fn admit(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        self.group.process.inject_fault();
        self.check_ranks([peer], call)
    }

    /// Admits a call that needs a message's length, which MLX's wire does not carry.
    fn admit_envelope(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        self.admit(peer, call)?;
        let refuse = |ring: &crate::backend::mlx_ring::Ring| {
            Err(ring.call(self, *call).unsupported("a message of unknown length"))
        };
        self.mlx_ring().map_or(Ok(()), refuse)
    }

    pub(crate) fn check_ranks(
        &self,
        peers: impl IntoIterator<Item = Option<usize>>,
        call: &Call,
    ) -> Result<()> {
        let size = self.group.size();
        let kind = match (self.failure(), peers.into_iter().flatten().find(|&peer| peer >= size)) {
            (Some(failure), _) => failure.clone(),
            (None, Some(peer)) => ErrorKind::InvalidArgument(format!(
                "there is no rank {peer} in a communicator of {size}"
            )),
            (None, None) => return Ok(()),
        };
        Err(self.error(kind, Some(*call)))
    }

    async fn watch_message<T>(
        &self,
        call: &Call,
        peer: Option<usize>,
        tag: Option<u32>,
        operation: impl Future<Output = Result<T, OpError>>,
    ) -> Result<T> {
        let limit = self.group.process.options.op_timeout;
        let result =
            self.watch(call, Awaiting::Message { peer, tag }, limit, pin!(operation)).await;
        result.map_err(|kind| self.error(kind, Some(*call)))
    }

    async fn post(
        &self,
        wanted: Wanted<'_>,
        element: ElementType,
        sink: Option<RecvBuf>,
    ) -> Result<Outcome, OpError> {
        let context = self.group.context();
        let ticket =
            self.group.process.links().receive(context, self.filter(wanted), element, sink);
        let give_up = |links: &mut Links, gone: Option<OpError>| {
            let is_cancelled = wanted.is_cancelled.is_some_and(|flag| flag.load(Ordering::Relaxed));
            let reason = if is_cancelled { Some(ErrorKind::Cancelled.into()) } else { gone };
            reason.filter(|_| links.withdraw(context, ticket))
        };
        self.outcome(ticket, wanted.source, give_up).await
    }

    /// Waits for a transfer with `peer`, or with anyone. `give_up` is told when no message can come any more.
    async fn outcome(
        &self,
        ticket: RequestId,
        peer: Option<usize>,
        give_up: impl Fn(&mut Links, Option<OpError>) -> Option<OpError>,
    ) -> Result<Outcome, OpError> {
        let outcome = until(|| {
            let mut links = self.group.process.links();
            if let Some(outcome) = links.collect(ticket) {
                return Some(Ok(outcome));
            }
            let gone = self.progress(&mut links, peer);
            links.collect(ticket).map(Ok).or_else(|| give_up(&mut links, gone).map(Err))
        });
        match outcome.await? {
            Outcome::Severed(process, link) => {
                Err(OpError::Gone { rank: self.sender(process), link })
            }
            outcome => Ok(outcome),
        }
    }

    /// Moves traffic with `peer`, or with everyone. Returns who is gone, if nobody is left to send.
    fn progress(&self, links: &mut Links, peer: Option<usize>) -> Option<OpError> {
        let context = self.group.context();
        let gone = self.partners(peer).try_fold(None, |_, rank| {
            let member = &self.group.members[rank];
            let ended = (peer.is_some() || member.has_exited()).then(|| links.progress(member));
            let left = links.has_closed(member, context).then_some(LinkError::Left);
            left.or(ended.flatten()).map(|link| Some(OpError::Gone { rank, link }))
        });
        if peer.is_none() {
            links.progress_all(false);
        }
        gone.flatten()
    }

    /// For a wait that has stalled, and would last for ever if its peers have closed the communicator.
    /// One that is still there is reason enough to wait, so only one at a time is asked.
    pub(super) fn inquire_after(&self, peer: Option<usize>) {
        let (context, mut links) = (self.group.context(), self.group.process.links());
        let mut members = self.partners(peer).map(|rank| &self.group.members[rank]);
        let is_there = |member: &Member| !member.has_exited() && !links.has_closed(member, context);
        if let Some(member) = members.find(|member| is_there(member)) {
            links.inquire(member, context);
        }
    }

    /// The other ranks that could end a wait on `peer`, or on anyone. Each rank's list begins with its
    /// successor, so that they do not all inquire after the same one.
    fn partners(&self, peer: Option<usize>) -> impl Iterator<Item = usize> {
        let (own, all) = (self.group.rank, peer.map_or(self.group.remote(), |it| it..it + 1));
        ((own + 1).max(all.start)..all.end).chain(all.start..own.min(all.end))
    }

    fn filter(&self, wanted: Wanted<'_>) -> Filter {
        Filter { from: wanted.source.map(|rank| self.group.members[rank].id), tag: wanted.tag }
    }

    /// Only members know the context, so every message on it is from one.
    fn sender(&self, process: crate::types::ProcessId) -> usize {
        self.rank_of(process).unwrap_or(self.group.rank)
    }

    fn status(&self, envelope: Envelope) -> Status {
        Status { source: self.sender(envelope.from), tag: envelope.tag, count: envelope.count() }
    }

    #[cold]
    fn unfit(&self, outcome: &Outcome, expected: &str, call: &Call) -> OpError {
        let Outcome::Unfit(envelope) = outcome else { return ErrorKind::Closed.into() };
        let sent = format!(
            "sent {} with tag {}",
            envelope.element.describe(envelope.count()),
            envelope.tag
        );
        OpError::Cause(Box::new(Cause::Mismatch(Box::new([
            CallDescription {
                rank: self.group.rank,
                action: format!("expected {expected}"),
                location: Some(call.place()),
                call: None,
            },
            CallDescription {
                rank: self.sender(envelope.from),
                action: sent,
                location: None,
                call: None,
            },
        ]))))
    }
}
