//! Tagged messages between two ranks.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use super::Communicator;
use super::caller::Caller;
use crate::progress::{poll_once, until};
use crate::reduce::Plain;
use crate::runtime::{Status, Wanted};
use crate::types::{Call, Kind, Result};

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
        match self.comm().send_at_once(data, dest, tag) {
            Some(()) => Ok(()),
            None => self.block_on(self.caller().send(data, dest, tag)),
        }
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
        let (source, tag) = (source.into().0, tag.into().0);
        match self.comm().receive_at_once(buffer, source, tag) {
            Some(status) => Ok(status),
            None => self.block_on(self.caller().recv(buffer, source, tag)),
        }
    }

    /// Receives a message of any length.
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<(Vec<T>, Status)> {
        self.block_on(self.caller().recv_vec(source.into().0, tag.into().0))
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
        let (comm, call) = (self.comm(), Call::unnumbered(Kind::SendRecv, self.caller().site));
        let (source, has_send_failed) = (source.into().0, AtomicBool::new(false));
        comm.check_ranks([Some(dest), source], &call)?;
        let wanted =
            Wanted { source, tag: recv_tag.into().0, is_cancelled: Some(&has_send_failed) };
        let (mut receive, mut send) = (
            pin!(comm.receive(buffer, wanted, &call)),
            pin!(comm.send(data, dest, send_tag, &call)),
        );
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
        let caller = self.caller();
        let call = Call::unnumbered(Kind::Probe, caller.site);
        self.block_on(self.comm().probe(caller.wanted(source.into().0, tag.into().0), &call))
    }

    /// Describes a matching message if one has arrived.
    #[track_caller]
    pub fn try_probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Option<Status>> {
        let caller = self.caller();
        let (wanted, call) = (
            caller.wanted(source.into().0, tag.into().0),
            Call::unnumbered(Kind::Probe, caller.site),
        );
        self.block_on(async { self.comm().try_probe(wanted, &call) })
    }
}

impl<'a> Caller<'a> {
    pub(super) async fn send<T: Plain>(self, data: &[T], dest: usize, tag: u32) -> Result<()> {
        self.comm.send(data, dest, tag, &Call::unnumbered(Kind::Send, self.site)).await
    }

    pub(super) async fn recv<T: Plain>(
        self,
        buffer: &mut [T],
        source: Option<usize>,
        tag: Option<u32>,
    ) -> Result<Status> {
        self.comm
            .receive(buffer, self.wanted(source, tag), &Call::unnumbered(Kind::Recv, self.site))
            .await
    }

    pub(super) async fn recv_vec<T: Plain>(
        self,
        source: Option<usize>,
        tag: Option<u32>,
    ) -> Result<(Vec<T>, Status)> {
        self.comm
            .receive_vec(self.wanted(source, tag), &Call::unnumbered(Kind::Recv, self.site))
            .await
    }

    fn wanted(&self, source: Option<usize>, tag: Option<u32>) -> Wanted<'a> {
        Wanted { source, tag, is_cancelled: self.background }
    }
}
