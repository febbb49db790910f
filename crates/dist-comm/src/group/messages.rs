//! Tagged messages between ranks, as operations over the links.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use super::watch::Awaiting;
use super::{Cause, Claim, Group};
use crate::call::{Call, ElementType};
use crate::engine::Stop;
use crate::error::{ErrorKind, Result};
use crate::link::{Broken, Envelope, Filter, Letter, Links, Loans, Outcome, Sink, Source, Ticket};
use crate::plain::{Plain, Writable, bytes_of, zeroed_vec};
use crate::process::Member;
use crate::progress::until;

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

impl Group {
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
            let (peer, loans) = (&self.roster.members[dest], Loans::new(&self.roster));
            // SAFETY: `data` stays borrowed while this future lives. It either collects the outcome
            // or drops `loans`, and both end the loan.
            let source = unsafe { Source::new(bytes.as_ptr(), bytes.len()) };
            let ticket = self.roster.node.links().send(
                peer,
                self.roster.route,
                Letter { tag, element, source },
            );
            let outcome = self.outcome(ticket, Some(dest), |_, _| None).await;
            loans.are_back();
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
            let (bytes, loans) = (buffer.bytes(), Loans::new(&self.roster));
            // SAFETY: as in `send`; `loans` drops before `buffer` does.
            let sink = unsafe { Sink::new(bytes.as_mut_ptr(), bytes.len()) };
            let outcome = self.post(wanted, ElementType::of::<T>(), Some(sink)).await;
            loans.are_back();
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
            let (bytes, loans) = (writable.bytes(), Loans::new(&self.roster));
            // SAFETY: as in `receive`.
            let sink = unsafe { Sink::new(bytes.as_mut_ptr(), bytes.len()) };
            let ticket =
                self.roster.node.links().receive_claimed(self.roster.context(), arrival, sink);
            let outcome = self.outcome(ticket, Some(status.source), |_, _| None).await;
            loans.are_back();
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
    fn look(&self, wanted: Wanted<'_>) -> Option<Result<Status, Stop>> {
        let mut links = self.roster.node.links();
        let gone = self.pump(&mut links, wanted.source);
        let found = links.peek(self.roster.context(), self.filter(wanted));
        found.map(|envelope| Ok(self.status(envelope))).or(gone.map(Err))
    }

    fn admit(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        self.roster.node.inject_fault();
        self.check_ranks([peer], call)
    }

    /// Admits a call that needs a message's length, which MLX's wire does not carry.
    fn admit_envelope(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        self.admit(peer, call)?;
        let refuse = |ring: &crate::mlx_ring::Ring| {
            Err(ring.call(self, *call).unsupported("a message of unknown length"))
        };
        self.mlx_ring().map_or(Ok(()), refuse)
    }

    pub(crate) fn check_ranks(
        &self,
        peers: impl IntoIterator<Item = Option<usize>>,
        call: &Call,
    ) -> Result<()> {
        let size = self.roster.size();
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
        operation: impl Future<Output = Result<T, Stop>>,
    ) -> Result<T> {
        let limit = self.roster.node.options.op_timeout;
        let result =
            self.watch(call, Awaiting::Message { peer, tag }, limit, pin!(operation)).await;
        result.map_err(|kind| self.error(kind, Some(*call)))
    }

    async fn post(
        &self,
        wanted: Wanted<'_>,
        element: ElementType,
        sink: Option<Sink>,
    ) -> Result<Outcome, Stop> {
        let context = self.roster.context();
        let ticket = self.roster.node.links().receive(context, self.filter(wanted), element, sink);
        let give_up = |links: &mut Links, gone: Option<Stop>| {
            let is_cancelled = wanted.is_cancelled.is_some_and(|flag| flag.load(Ordering::Relaxed));
            let reason = if is_cancelled { Some(ErrorKind::Cancelled.into()) } else { gone };
            reason.filter(|_| links.withdraw(context, ticket))
        };
        self.outcome(ticket, wanted.source, give_up).await
    }

    /// Waits for a transfer with `peer`, or with anyone. `give_up` is told when no message can come any more.
    async fn outcome(
        &self,
        ticket: Ticket,
        peer: Option<usize>,
        give_up: impl Fn(&mut Links, Option<Stop>) -> Option<Stop>,
    ) -> Result<Outcome, Stop> {
        let outcome = until(|| {
            let mut links = self.roster.node.links();
            if let Some(outcome) = links.collect(ticket) {
                return Some(Ok(outcome));
            }
            let gone = self.pump(&mut links, peer);
            links.collect(ticket).map(Ok).or_else(|| give_up(&mut links, gone).map(Err))
        });
        match outcome.await? {
            Outcome::Severed(process, link) => Err(Stop::Gone { rank: self.sender(process), link }),
            outcome => Ok(outcome),
        }
    }

    /// Moves traffic with `peer`, or with everyone. Returns who is gone, if nobody is left to send.
    fn pump(&self, links: &mut Links, peer: Option<usize>) -> Option<Stop> {
        let context = self.roster.context();
        let gone = self.partners(peer).try_fold(None, |_, rank| {
            let member = &self.roster.members[rank];
            let ended = (peer.is_some() || member.has_departed()).then(|| links.pump(member));
            let left = links.has_closed(member, context).then_some(Broken::Left);
            left.or(ended.flatten()).map(|link| Some(Stop::Gone { rank, link }))
        });
        if peer.is_none() {
            links.sweep(false);
        }
        gone.flatten()
    }

    /// For a wait that has stalled, and would last for ever if its peers have closed the communicator.
    /// One that is still there is reason enough to wait, so only one at a time is asked.
    pub(super) fn inquire_after(&self, peer: Option<usize>) {
        let (context, mut links) = (self.roster.context(), self.roster.node.links());
        let mut members = self.partners(peer).map(|rank| &self.roster.members[rank]);
        let is_there =
            |member: &Member| !member.has_departed() && !links.has_closed(member, context);
        if let Some(member) = members.find(|member| is_there(member)) {
            links.inquire(member, context);
        }
    }

    /// The other ranks that could end a wait on `peer`, or on anyone. Each rank's list begins with its
    /// successor, so that they do not all inquire after the same one.
    fn partners(&self, peer: Option<usize>) -> impl Iterator<Item = usize> {
        let (own, all) = (self.roster.rank, peer.map_or(self.roster.remote(), |it| it..it + 1));
        ((own + 1).max(all.start)..all.end).chain(all.start..own.min(all.end))
    }

    fn filter(&self, wanted: Wanted<'_>) -> Filter {
        Filter { from: wanted.source.map(|rank| self.roster.members[rank].id), tag: wanted.tag }
    }

    /// Only members know the context, so every message on it is from one.
    fn sender(&self, process: crate::id::ProcessId) -> usize {
        self.rank_of(process).unwrap_or(self.roster.rank)
    }

    fn status(&self, envelope: Envelope) -> Status {
        Status { source: self.sender(envelope.from), tag: envelope.tag, count: envelope.count() }
    }

    #[cold]
    fn unfit(&self, outcome: &Outcome, expected: &str, call: &Call) -> Stop {
        let Outcome::Unfit(envelope) = outcome else { return ErrorKind::Closed.into() };
        let sent = format!(
            "sent {} with tag {}",
            envelope.element.describe(envelope.count()),
            envelope.tag
        );
        Stop::Cause(Box::new(Cause::Mismatch(Box::new([
            Claim {
                rank: self.roster.rank,
                action: format!("expected {expected}"),
                location: Some(call.place()),
                call: None,
            },
            Claim { rank: self.sender(envelope.from), action: sent, location: None, call: None },
        ]))))
    }
}
