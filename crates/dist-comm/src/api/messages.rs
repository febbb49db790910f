//! Tagged messages between two ranks.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use super::Communicator;
use super::caller::Caller;
use crate::link::{Delivery, MessageBuf, Mode};
use crate::progress::{poll_once, until};
use crate::reduce::Plain;
use crate::types::{Kind, RecvSpec, Result, Status};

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
/// sent. A `source` is a rank or [`ANY_SOURCE`], either end may be [`NULL_PEER`](crate::NULL_PEER), and a receive's `tag` is a number or [`ANY_TAG`].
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
        caller.check_message::<T>(Kind::Send, size_of_val(data))?;
        // SAFETY: a blocking call returns only once the links have let go of its buffer.
        let data = unsafe { MessageBuf::to_send(data) };
        caller.comm.send(&caller.send_call::<T>(Kind::Send, data, dest, tag))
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
        caller.check_message::<T>(Kind::Recv, size_of_val(buffer))?;
        // SAFETY: as in `send`.
        let (buffer, mut delivery) =
            (unsafe { MessageBuf::to_fill(buffer) }, Delivery::none(spec.tag));
        caller.comm.recv(&caller.recv_call::<T>(Kind::Recv, buffer, spec), None, &mut delivery)?;
        Ok(delivery.status)
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<(Vec<T>, Status)> {
        let (spec, buffer) = (Caller::recv_spec(source, tag), MessageBuf::to_allocate::<T>());
        let receive = self.caller().post::<T>(Kind::Recv, Mode::Receive, buffer, spec);
        let mut delivery = Delivery::none(spec.tag);
        self.comm().recv(&receive, None, &mut delivery)?;
        // SAFETY: the buffer is the one from `to_allocate` above, and its receive is over.
        Ok((delivery.buffer.map_or(Vec::new(), |it| unsafe { it.into_vec() }), delivery.status))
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
        caller.check_message::<S>(Kind::SendRecv, size_of_val(data))?;
        caller.check_message::<R>(Kind::SendRecv, size_of_val(buffer))?;
        // SAFETY: as in `send`.
        let (data, buffer) = unsafe { (MessageBuf::to_send(data), MessageBuf::to_fill(buffer)) };
        let send = caller.send_call::<S>(Kind::SendRecv, data, dest, send_tag);
        let receive = caller.recv_call::<R>(Kind::SendRecv, buffer, spec);
        let mut delivery = Delivery::none(spec.tag);
        caller.comm.send_recv(&send, &receive, &mut delivery).map(|()| delivery.status)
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
        let (probe, mut delivery) =
            (self.caller().probe_call(Mode::Probe, spec), Delivery::none(spec.tag));
        self.comm().recv(&probe, None, &mut delivery).map(|()| delivery.status)
    }

    /// Describes a matching message if one has arrived.
    #[inline]
    #[track_caller]
    pub fn try_probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Option<Status>> {
        self.comm()
            .try_probe(&self.caller().probe_call(Mode::Probe, Caller::recv_spec(source, tag)))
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
