//! Sending, in each of MPI's modes.

use super::{Status, buffered};
use crate::datatype::Buffer;
use crate::handle::{AsHandle, wire_tag};
use crate::request::pending::Call;
use crate::request::{Data, Request, Scope};
use crate::topology::{AsCommunicator, Process};
use crate::wire::Typed;
use crate::{Rank, Tag, check};

/// A process that messages can be sent to.
pub trait Destination: AsCommunicator {
    /// Its rank.
    fn destination_rank(&self) -> Rank;

    /// Sends `buf`, and returns once it may be used again. A long message waits for its receive.
    #[inline]
    #[track_caller]
    fn send_with_tag<Buf: Buffer + ?Sized>(&self, buf: &Buf, tag: Tag) {
        let (handle, Typed { bytes, element }) =
            (self.as_communicator().as_handle(), Typed::input(buf));
        let (dest, tag) = (handle.peer(self.destination_rank()), wire_tag(tag));
        check(handle.calls(element).blocking.send(bytes.as_ref(), dest, tag));
    }

    /// The same with tag 0.
    #[inline]
    #[track_caller]
    fn send<Buf: Buffer + ?Sized>(&self, buf: &Buf) {
        self.send_with_tag(buf, 0);
    }

    /// Starts [`send_with_tag`](Self::send_with_tag).
    #[inline]
    #[track_caller]
    fn immediate_send_with_tag<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
        tag: Tag,
    ) -> Request<'a, Buf, Sc> {
        start(self, scope, buf, tag, false)
    }

    /// The same with tag 0.
    #[inline]
    #[track_caller]
    fn immediate_send<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
    ) -> Request<'a, Buf, Sc> {
        self.immediate_send_with_tag(scope, buf, 0)
    }

    /// Sends a copy of `buf`, and returns at once.
    #[track_caller]
    fn buffered_send_with_tag<Buf: Buffer + ?Sized>(&self, buf: &Buf, tag: Tag) {
        let (handle, Typed { bytes, element }) =
            (self.as_communicator().as_handle(), Typed::input(buf));
        let (dest, tag) = (handle.peer(self.destination_rank()), wire_tag(tag));
        buffered::add(handle.calls(element).nonblocking.send(bytes.into_vec(), dest, tag));
    }

    /// The same with tag 0.
    #[track_caller]
    fn buffered_send<Buf: Buffer + ?Sized>(&self, buf: &Buf) {
        self.buffered_send_with_tag(buf, 0);
    }

    /// Starts [`buffered_send_with_tag`](Self::buffered_send_with_tag).
    #[track_caller]
    fn immediate_buffered_send_with_tag<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
        tag: Tag,
    ) -> Request<'a, Buf, Sc> {
        self.buffered_send_with_tag(buf, tag);
        Request::new(scope, Data::of(buf), Call::Over(Status::EMPTY))
    }

    /// The same with tag 0.
    #[track_caller]
    fn immediate_buffered_send<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
    ) -> Request<'a, Buf, Sc> {
        self.immediate_buffered_send_with_tag(scope, buf, 0)
    }

    /// Sends `buf`, and returns once a receive has matched it.
    #[track_caller]
    fn synchronous_send_with_tag<Buf: Buffer + ?Sized>(&self, buf: &Buf, tag: Tag) {
        let (handle, Typed { bytes, element }) =
            (self.as_communicator().as_handle(), Typed::input(buf));
        let (dest, tag) = (handle.peer(self.destination_rank()), wire_tag(tag));
        check(handle.calls(element).blocking.with_synchronous_sends().send(
            bytes.as_ref(),
            dest,
            tag,
        ));
    }

    /// The same with tag 0.
    #[track_caller]
    fn synchronous_send<Buf: Buffer + ?Sized>(&self, buf: &Buf) {
        self.synchronous_send_with_tag(buf, 0);
    }

    /// Starts [`synchronous_send_with_tag`](Self::synchronous_send_with_tag).
    #[track_caller]
    fn immediate_synchronous_send_with_tag<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
        tag: Tag,
    ) -> Request<'a, Buf, Sc> {
        start(self, scope, buf, tag, true)
    }

    /// The same with tag 0.
    #[track_caller]
    fn immediate_synchronous_send<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
    ) -> Request<'a, Buf, Sc> {
        self.immediate_synchronous_send_with_tag(scope, buf, 0)
    }

    /// Sends `buf` to a receive that has been posted already.
    ///
    /// # Safety
    /// MPI requires the matching receive to have been posted. Here it need not be.
    #[track_caller]
    unsafe fn ready_send_with_tag<Buf: Buffer + ?Sized>(&self, buf: &Buf, tag: Tag) {
        self.send_with_tag(buf, tag);
    }

    /// The same with tag 0.
    ///
    /// # Safety
    /// MPI requires the matching receive to have been posted. Here it need not be.
    #[track_caller]
    unsafe fn ready_send<Buf: Buffer + ?Sized>(&self, buf: &Buf) {
        self.send_with_tag(buf, 0);
    }

    /// Starts [`ready_send_with_tag`](Self::ready_send_with_tag).
    ///
    /// # Safety
    /// MPI requires the matching receive to have been posted. Here it need not be.
    #[track_caller]
    unsafe fn immediate_ready_send_with_tag<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
        tag: Tag,
    ) -> Request<'a, Buf, Sc> {
        self.immediate_send_with_tag(scope, buf, tag)
    }

    /// The same with tag 0.
    ///
    /// # Safety
    /// MPI requires the matching receive to have been posted. Here it need not be.
    #[track_caller]
    unsafe fn immediate_ready_send<'a, Sc: Scope<'a>, Buf: 'a + Buffer + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a Buf,
    ) -> Request<'a, Buf, Sc> {
        self.immediate_send_with_tag(scope, buf, 0)
    }
}

impl Destination for Process<'_> {
    #[inline]
    fn destination_rank(&self) -> Rank {
        self.rank()
    }
}

#[inline]
#[track_caller]
fn start<'a, Sc: Scope<'a>, Buf: Buffer + ?Sized>(
    to: &(impl Destination + ?Sized),
    scope: Sc,
    buffer: &'a Buf,
    tag: Tag,
    is_synchronous: bool,
) -> Request<'a, Buf, Sc> {
    let (handle, Typed { bytes, element }) =
        (to.as_communicator().as_handle(), Typed::input(buffer));
    let (dest, tag, calls) =
        (handle.peer(to.destination_rank()), wire_tag(tag), handle.calls(element));
    // SAFETY: the request drops them, and its scope sees that it does so within `'a`.
    let bytes = unsafe { bytes.erase_lifetime() };
    let send = match is_synchronous {
        true => calls.blocking.with_synchronous_sends().nonblocking().send(bytes, dest, tag),
        false => calls.nonblocking.send(bytes, dest, tag),
    };
    Request::new(scope, Data::of(buffer), Call::Send(send))
}
