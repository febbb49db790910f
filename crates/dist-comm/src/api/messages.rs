//! Tagged messages between two ranks.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use super::Communicator;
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
/// sent. A `source` is a rank or [`ANY_SOURCE`], and a receive's `tag` is a number or [`ANY_TAG`].
impl Communicator {
    /// Sends `data` to rank `dest`, which may be this one. Returns when `data` may be used again.
    ///
    /// A message that is long, or that finds its receiver behind, waits for its receive. So two ranks
    /// that swap data use [`send_recv`](Self::send_recv) or [`nonblocking`](Self::nonblocking) calls.
    #[track_caller]
    pub fn send<T: Plain>(&self, data: &[T], dest: usize, tag: u32) -> Result<()> {
        self.comm().send_blocking(data, dest, tag, &self.caller().call(Kind::Send))
    }

    /// Receives a message into `buffer`. A message of another length or type is a mismatch; use
    /// [`recv_vec`](Self::recv_vec) when the length is not known.
    #[track_caller]
    pub fn recv<T: Plain>(
        &self,
        buffer: &mut [T],
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        let spec = self.caller().recv_spec(source.into(), tag.into());
        self.comm().recv_blocking(buffer, spec, &self.caller().call(Kind::Recv))
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<(Vec<T>, Status)> {
        let spec = self.caller().recv_spec(source.into(), tag.into());
        self.block_on(self.comm().recv_vec(spec, self.caller().call(Kind::Recv)))
    }

    /// Sends and receives at once, so that a ring of these calls cannot deadlock.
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
        let (comm, call) = (self.comm(), self.caller().call(Kind::SendRecv));
        let (source, has_send_failed) = (source.into().0, AtomicBool::new(false));
        // Both ranks are checked first, so that a bad source does not leave the message sent.
        [Some(dest), source].into_iter().try_for_each(|peer| comm.check_rank(peer, &call))?;
        let spec = RecvSpec { source, tag: recv_tag.into().0, cancel: Some(&has_send_failed) };
        let mut receive = pin!(comm.recv(buffer, spec, call));
        let mut send = pin!(comm.send(data, dest, send_tag, call));
        let (mut received, mut sent) = (Poll::Pending, Poll::Pending);
        self.block_on(until(|| {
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

    /// Waits for a matching message, and describes it without receiving it.
    #[track_caller]
    pub fn probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        let spec = self.caller().recv_spec(source.into(), tag.into());
        self.block_on(self.comm().probe(spec, self.caller().call(Kind::Probe)))
    }

    /// Describes a matching message if one has arrived.
    #[track_caller]
    pub fn try_probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Option<Status>> {
        let spec = self.caller().recv_spec(source.into(), tag.into());
        self.comm().try_probe(spec, self.caller().call(Kind::Probe))
    }
}
