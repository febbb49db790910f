//! Tagged messages between the ranks of a group, as operations over the links.
//!
//! The links know processes and never wait. This module turns ranks into processes, posts a request,
//! and moves the peer's traffic until that request has an outcome or nobody is left who could end it.

use std::sync::Mutex;
use std::task::Poll;

use super::{OpError, OpResult};
use crate::link::{Envelope, Filter, Links, Outcome, RequestId, Route, SendDescriptor};
use crate::link::{PostedBuffersGuard, RecvBuf, SendBuf};
use crate::progress::until;
use crate::reduce::{Plain, Writable, bytes_of};
use crate::transport::LinkError;
use crate::types::{
    Call, Cause, ElementType, ErrorKind, Group, Member, ProcessId, RecvSpec, Status, zeroed_vec,
};
use crate::util::lock;

/// How often the fast path looks for its message: for about a microsecond or two.
const SPINS: u32 = 32;

#[derive(Clone, Copy)]
pub(crate) struct Messages<'a> {
    pub links: &'a Mutex<Links>,
    pub group: &'a Group,
}

impl<'a> Messages<'a> {
    /// The fast path of a blocking send. `None`, with nothing changed, if it must take the slow path.
    #[inline]
    pub(crate) fn try_send_fast<T: Plain>(self, data: &[T], dest: usize, tag: u32) -> Option<()> {
        let (peer, label) = (self.live_member(dest)?, (tag, ElementType::of::<T>()));
        lock(self.links).try_send_fast(peer.id, Route::of(self.group), label, bytes_of(data))
    }

    /// The fast path of a blocking receive, likewise.
    #[inline]
    pub(crate) fn try_recv_fast<T: Plain>(
        self,
        buffer: &mut [T],
        spec: RecvSpec<'_>,
    ) -> Option<Status> {
        let (Self { links, group }, source, count) = (self, spec.source?, buffer.len());
        let (peer, label) = (self.live_member(source)?, (spec.tag, ElementType::of::<T>()));
        let mut buffer = Writable::new(buffer);
        for _ in 0..=if group.members[group.rank].is_oversubscribed { 0 } else { SPINS } {
            let received =
                lock(links).try_receive_fast(peer.id, group.context, label, buffer.bytes())?;
            if let Poll::Ready(envelope) = received {
                return Some(Status { source, tag: envelope.tag, count });
            }
            std::hint::spin_loop();
        }
        None
    }

    pub(super) async fn send<T: Plain>(self, data: &[T], dest: usize, tag: u32) -> OpResult {
        let (Self { links, group }, bytes, guard) = (self, bytes_of(data), self.guard());
        // SAFETY: `data` stays borrowed while this future lives. The future either takes the request's
        // outcome or drops `guard`, and after either the links hold no pointer to the data.
        let buffer = unsafe { SendBuf::new(bytes.as_ptr(), bytes.len()) };
        let send = SendDescriptor { tag, element: ElementType::of::<T>(), buffer };
        let request = lock(links).send(&group.members[dest], Route::of(group), send);
        let outcome = self.outcome(request, Some(dest), |_, _| None).await;
        guard.disarm();
        outcome.map(drop)
    }

    pub(super) async fn recv<T: Plain>(
        self,
        buffer: &mut [T],
        spec: RecvSpec<'_>,
        call: &Call,
    ) -> OpResult<Status> {
        let (element, count, mut buffer) =
            (ElementType::of::<T>(), buffer.len(), Writable::new(buffer));
        let (bytes, guard) = (buffer.bytes(), self.guard());
        // SAFETY: as in `send`; `guard` drops before `buffer` does.
        let posted = unsafe { RecvBuf::new(bytes.as_mut_ptr(), bytes.len()) };
        let outcome = self.post_recv(spec, element, Some(posted)).await;
        guard.disarm();
        match outcome? {
            Outcome::Received(envelope) => Ok(self.status(envelope)),
            other => Err(self.mismatch(&other, &element.describe(count), call)),
        }
    }

    /// Claims the first matching message, and then receives it into a buffer of its length.
    pub(crate) async fn recv_vec<T: Plain>(
        self,
        spec: RecvSpec<'_>,
        call: &Call,
    ) -> OpResult<(Vec<T>, Status)> {
        let element = ElementType::of::<T>();
        let arrival = match self.post_recv(spec, element, None).await? {
            Outcome::Claimed(arrival) => arrival,
            other => return Err(self.mismatch(&other, &element.describe_any_count(), call)),
        };
        let status = self.status(arrival.envelope);
        let mut buffer = zeroed_vec::<T>(status.count)?;
        let mut writable = Writable::new(&mut buffer);
        let (bytes, guard) = (writable.bytes(), self.guard());
        // SAFETY: as in `recv`.
        let posted = unsafe { RecvBuf::new(bytes.as_mut_ptr(), bytes.len()) };
        let request = lock(self.links).receive_claimed(self.group.context, arrival, posted);
        let outcome = self.outcome(request, Some(status.source), |_, _| None).await;
        guard.disarm();
        drop(writable);
        outcome.map(|_| (buffer, status))
    }

    /// `None` if no matching message has come, but one still may.
    pub(crate) fn probe(self, spec: RecvSpec<'_>) -> Option<OpResult<Status>> {
        let mut links = lock(self.links);
        let gone = self.progress(&mut links, spec.source);
        let found = links.peek(self.group.context, self.filter(spec));
        found.map(|envelope| Ok(self.status(envelope))).or(gone.map(Err))
    }

    /// A rank that closes a communicator tells only those who have asked, so a wait on `peer`, or on any
    /// rank, must ask once it has stalled. While one possible partner is still there the wait can yet
    /// end, so it asks only one at a time.
    pub(crate) fn query_close(self, peer: Option<usize>) {
        let (context, mut links) = (self.group.context, lock(self.links));
        let mut members = self.partners(peer).map(|rank| &self.group.members[rank]);
        if let Some(member) = members.find(|it| !it.has_exited() && !links.has_closed(it, context))
        {
            links.query_close(member, context);
        }
    }

    /// With no `posted` buffer, the outcome is a claim on the message.
    async fn post_recv(
        self,
        spec: RecvSpec<'_>,
        element: ElementType,
        posted: Option<RecvBuf>,
    ) -> OpResult<Outcome> {
        let context = self.group.context;
        let request = lock(self.links).receive(context, self.filter(spec), element, posted);
        let give_up = |links: &mut Links, gone: Option<OpError>| {
            let cancelled =
                spec.is_cancelled().then(|| OpError::Local(ErrorKind::Cancelled.into()));
            cancelled.or(gone).filter(|_| links.cancel(context, request))
        };
        self.outcome(request, spec.source, give_up).await
    }

    /// Waits for a request with `peer`, or with any rank. While it has no outcome `give_up` may end the
    /// wait, and is given the error if nobody is left who could send.
    async fn outcome(
        self,
        request: RequestId,
        peer: Option<usize>,
        give_up: impl Fn(&mut Links, Option<OpError>) -> Option<OpError>,
    ) -> OpResult<Outcome> {
        let outcome = until(|| {
            let mut links = lock(self.links);
            if let Some(outcome) = links.take_outcome(request) {
                return Some(Ok(outcome));
            }
            let gone = self.progress(&mut links, peer);
            links.take_outcome(request).map(Ok).or_else(|| give_up(&mut links, gone).map(Err))
        });
        match outcome.await? {
            Outcome::Aborted(id, link) => Err(OpError::PeerGone { rank: self.rank_of(id), link }),
            outcome => Ok(outcome),
        }
    }

    /// Moves the traffic with `peer`, or with every rank. If all of those are gone, names one of them.
    fn progress(self, links: &mut Links, peer: Option<usize>) -> Option<OpError> {
        let gone = self.partners(peer).try_fold(None, |_, rank| {
            let member = &self.group.members[rank];
            let ended = (peer.is_some() || member.has_exited()).then(|| links.progress(member));
            let left = links.has_closed(member, self.group.context).then_some(LinkError::Left);
            left.or(ended.flatten()).map(|link| Some(OpError::PeerGone { rank, link }))
        });
        if peer.is_none() {
            links.progress_all(false);
        }
        gone.flatten()
    }

    /// The other ranks that could end a wait on `peer`, or on any rank. Each rank's list begins with its
    /// successor, so that they do not all send their close queries to the same one.
    fn partners(self, peer: Option<usize>) -> impl Iterator<Item = usize> {
        let (own, all) = (self.group.rank, peer.map_or(self.group.remote(), |it| it..it + 1));
        ((own + 1).max(all.start)..all.end).chain(all.start..own.min(all.end))
    }

    #[inline]
    fn live_member(self, rank: usize) -> Option<&'a Member> {
        self.group.members.get(rank).map(|member| &**member).filter(|member| !member.has_exited())
    }

    fn guard(self) -> PostedBuffersGuard<'a> {
        PostedBuffersGuard(self.links, self.group.context)
    }

    fn filter(self, spec: RecvSpec<'_>) -> Filter {
        Filter { from: spec.source.map(|rank| self.group.members[rank].id), tag: spec.tag }
    }

    /// Only members know a communicator's context id, so every message on it is from one of them.
    fn rank_of(self, process: ProcessId) -> usize {
        self.group.rank_of(process).unwrap_or(self.group.rank)
    }

    fn status(self, envelope: Envelope) -> Status {
        Status { source: self.rank_of(envelope.from), tag: envelope.tag, count: envelope.count() }
    }

    /// The error of a receive whose message has another type or length than `expected`.
    #[cold]
    fn mismatch(self, outcome: &Outcome, expected: &str, call: &Call) -> OpError {
        let Outcome::Mismatch(sent) = outcome else {
            return OpError::Local(ErrorKind::Closed.into());
        };
        let theirs = format!("sent {} with tag {}", sent.element.describe(sent.count()), sent.tag);
        let ours = (self.group.rank, format!("expected {expected}"), Some(call.location()));
        OpError::Cause(Box::new(Cause::pairwise([ours, (self.rank_of(sent.from), theirs, None)])))
    }
}
