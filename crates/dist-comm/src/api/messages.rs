//! Tagged messages between two ranks.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use super::Communicator;
use super::caller::Caller;
use crate::link::{MessageBuf, Mode};
use crate::progress::{poll_once, until};
use crate::reduce::Plain;
use crate::types::{Kind, NULL_PEER, RecvSpec, Result, Status};

/// Receives from whichever rank sends first.
pub const ANY_SOURCE: SourceFilter = SourceFilter(None);
/// Receives a message whatever its tag.
pub const ANY_TAG: TagFilter = TagFilter(None);

/// Whom a receive listens to: a rank, or [`ANY_SOURCE`].
///
/// An `Option` is not accepted, so that a missing neighbour's `None` is never taken for any rank:
///
/// ```compile_fail,E0277
/// # let world = dist_comm::Communicator::alone();
/// world.recv(&mut [0.0], world.rank().checked_sub(1), 0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourceFilter(pub(super) Option<usize>);

/// Which messages a receive takes: those of one tag, or of [`ANY_TAG`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagFilter(pub(super) Option<u32>);

// Each converts from one type of integer only, so that a literal needs no suffix.
impl From<usize> for SourceFilter {
    #[inline]
    fn from(rank: usize) -> Self {
        Self(Some(rank))
    }
}

impl From<u32> for TagFilter {
    #[inline]
    fn from(tag: u32) -> Self {
        Self(Some(tag))
    }
}

/// Messages. Those from one sender that match one receive arrive in the order in which they were
/// sent. A `source` is a rank or [`ANY_SOURCE`], either end may be [`NULL_PEER`], and a receive's `tag` is a number or [`ANY_TAG`].
impl Communicator {
    /// Sends `data` to rank `dest`, which may be this one. Returns when `data` may be used again.
    ///
    /// A message that is long, or that finds its receiver behind, waits for its receive. So two ranks
    /// that swap data use [`send_recv`](Self::send_recv) or [`nonblocking`](Self::nonblocking) calls.
    #[inline]
    #[track_caller]
    pub fn send<T: Plain>(&self, data: &[T], dest: usize, tag: u32) -> Result<()> {
        let caller = self.caller();
        if caller.has_bare_messages() {
            return self.block_on(Box::pin(caller.send_bare(Kind::Send, data, dest, tag)));
        }
        // SAFETY: a blocking call returns only once the links have let go of its buffer.
        let buffer = unsafe { MessageBuf::to_send(data) };
        caller.comm.send(caller.send_call::<T>(Kind::Send, buffer, dest, tag)?)
    }

    /// Receives a message into `buffer`. A message of another length or type is a mismatch; use
    /// [`recv_vec`](Self::recv_vec) or [`with_partial_receives`](Self::with_partial_receives) when the
    /// length is not known.
    #[inline]
    #[track_caller]
    pub fn recv<T: Plain>(
        &self,
        buffer: &mut [T],
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        let (caller, spec) = (self.caller(), Caller::recv_spec(source, tag));
        if caller.has_bare_messages() {
            return self.block_on(Box::pin(caller.recv_bare(Kind::Recv, buffer, spec, None)));
        }
        // SAFETY: as in `send`.
        let receive =
            caller.recv_call::<T>(Kind::Recv, unsafe { MessageBuf::to_fill(buffer) }, spec)?;
        Ok(Caller::status(caller.comm.recv(receive, None)?.as_ref(), spec))
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<(Vec<T>, Status)> {
        let (spec, buffer) = (Caller::recv_spec(source, tag), MessageBuf::to_allocate::<T>());
        let receive = self.caller().message_call::<T>(Kind::Recv, Mode::Receive, buffer, spec)?;
        let delivery = self.comm().recv(receive, None)?;
        let status = Caller::status(delivery.as_ref(), spec);
        // SAFETY: the buffer is the one from `to_allocate` above, and its receive is over.
        Ok((delivery.map_or(Vec::new(), |it| unsafe { it.buffer.into_vec() }), status))
    }

    /// Sends and receives at once, so that a ring of these calls cannot deadlock.
    #[inline]
    #[track_caller]
    pub fn send_recv<S: Plain, R: Plain>(
        &self,
        data: &[S],
        dest: usize,
        send_tag: u32,
        buffer: &mut [R],
        source: impl Into<SourceFilter>,
        recv_tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        let (caller, spec) = (self.caller(), Caller::recv_spec(source, recv_tag));
        if caller.has_bare_messages() {
            return send_recv_bare(caller, (data, dest, send_tag), buffer, spec);
        }
        // SAFETY: as in `send`.
        let (data, buffer) = unsafe { (MessageBuf::to_send(data), MessageBuf::to_fill(buffer)) };
        let send = caller.send_call::<S>(Kind::SendRecv, data, dest, send_tag)?;
        let receive = caller.recv_call::<R>(Kind::SendRecv, buffer, spec)?;
        Ok(Caller::status(caller.comm.send_recv(send, receive)?.as_ref(), spec))
    }

    /// Sends `data`, and replaces it with the message that is received. It takes a copy meanwhile.
    #[doc(alias = "sendrecv_replace")]
    #[track_caller]
    pub fn send_recv_in_place<T: Plain>(
        &self,
        data: &mut [T],
        dest: usize,
        send_tag: u32,
        source: impl Into<SourceFilter>,
        recv_tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        let copy = data.to_vec();
        self.send_recv(&copy, dest, send_tag, data, source, recv_tag)
    }

    /// Waits for a matching message, and describes it without receiving it.
    #[track_caller]
    pub fn probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        let spec = Caller::recv_spec(source, tag);
        let probe =
            self.caller().message_call::<u8>(Kind::Probe, Mode::Probe, MessageBuf::NONE, spec)?;
        Ok(Caller::status(self.comm().recv(probe, None)?.as_ref(), spec))
    }

    /// Describes a matching message if one has arrived.
    #[inline]
    #[track_caller]
    pub fn try_probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Option<Status>> {
        let (source, tag) = (source.into(), tag.into());
        if source.0 == Some(NULL_PEER) {
            return self.probe(source, tag).map(Some);
        }
        let found = self
            .comm()
            .try_probe(Caller::recv_spec(source, tag), self.caller().call(Kind::Probe))?;
        Ok(found.map(|envelope| envelope.status()))
    }
}

#[cold]
fn send_recv_bare<S: Plain, R: Plain>(
    caller: Caller<'_>,
    (data, dest, tag): (&[S], usize, u32),
    buffer: &mut [R],
    spec: RecvSpec,
) -> Result<Status> {
    let (call, has_send_failed) = (caller.call(Kind::SendRecv), AtomicBool::new(false));
    // Both ranks are checked first, so that a bad source does not leave the message sent.
    [Some(dest), spec.source]
        .into_iter()
        .try_for_each(|peer| caller.comm.check_rank(peer, &call))?;
    let mut receive = pin!(caller.recv_bare(Kind::SendRecv, buffer, spec, Some(&has_send_failed)));
    let mut send = pin!(caller.send_bare(Kind::SendRecv, data, dest, tag));
    let (mut received, mut sent) = (Poll::Pending, Poll::Pending);
    caller.comm.block_on(until(|| {
        if sent.is_pending() {
            sent = poll_once(send.as_mut());
            has_send_failed.store(matches!(sent, Poll::Ready(Err(_))), Ordering::Relaxed);
        }
        if received.is_pending() {
            received = poll_once(receive.as_mut());
        }
        let (Poll::Ready(sent), Poll::Ready(received)) = (&sent, &received) else {
            return None;
        };
        Some(sent.clone().and(received.clone()))
    }))
}
