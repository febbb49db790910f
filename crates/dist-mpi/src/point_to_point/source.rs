//! Receiving and probing.

use super::message::Slot;
use super::{MatchedReceiveVec, Message, ReceiveFuture, Status};
use crate::datatype::{BufferMut, Equivalence};
use crate::handle::{ANY, AsHandle};
use crate::request::pending::Call;
use crate::request::{Data, Request, Scope};
use crate::topology::{AnyProcess, AsCommunicator, Process};
use crate::wire::Typed;
use crate::{Rank, Tag, check};

/// A process, or any process, that messages can be received from.
///
/// # Safety
/// It asks nothing of an implementation, and is `unsafe` because rsmpi's is.
pub unsafe trait Source: AsCommunicator {
    /// Its rank, or -1 for any.
    fn source_rank(&self) -> Rank;

    /// Waits for a message, and describes it without receiving it.
    #[track_caller]
    fn probe_with_tag(&self, tag: Tag) -> Status {
        let handle = self.as_communicator().as_handle();
        let (source, tag) = handle.filters(self.source_rank(), tag);
        Status::new(check(handle.comm.probe(source, tag)), handle.remote.start)
    }

    /// The same for any tag.
    #[track_caller]
    fn probe(&self) -> Status {
        self.probe_with_tag(ANY)
    }

    /// Describes a message, if one has arrived.
    #[track_caller]
    fn immediate_probe_with_tag(&self, tag: Tag) -> Option<Status> {
        let handle = self.as_communicator().as_handle();
        let (source, tag) = handle.filters(self.source_rank(), tag);
        Some(Status::new(check(handle.comm.try_probe(source, tag))?, handle.remote.start))
    }

    /// The same for any tag.
    #[track_caller]
    fn immediate_probe(&self) -> Option<Status> {
        self.immediate_probe_with_tag(ANY)
    }

    /// Waits for a message, and sets it aside so that no other receive can take it.
    #[track_caller]
    fn matched_probe_with_tag(&self, tag: Tag) -> (Message, Status) {
        let handle = self.as_communicator().as_handle();
        let (source, tag) = handle.filters(self.source_rank(), tag);
        Message::new(handle, check(handle.comm.probe_matched(source, tag)))
    }

    /// The same for any tag.
    #[track_caller]
    fn matched_probe(&self) -> (Message, Status) {
        self.matched_probe_with_tag(ANY)
    }

    /// Sets a message aside, if one has arrived.
    #[track_caller]
    fn immediate_matched_probe_with_tag(&self, tag: Tag) -> Option<(Message, Status)> {
        let handle = self.as_communicator().as_handle();
        let (source, tag) = handle.filters(self.source_rank(), tag);
        Some(Message::new(handle, check(handle.comm.try_probe_matched(source, tag))?))
    }

    /// The same for any tag.
    #[track_caller]
    fn immediate_matched_probe(&self) -> Option<(Message, Status)> {
        self.immediate_matched_probe_with_tag(ANY)
    }

    /// Receives a message of one value.
    #[inline]
    #[track_caller]
    fn receive_with_tag<Msg: Equivalence>(&self, tag: Tag) -> (Msg, Status) {
        let mut slot = Slot::new();
        let status = receive(self, slot.room(), tag);
        slot.take(status)
    }

    /// The same for any tag.
    #[inline]
    #[track_caller]
    fn receive<Msg: Equivalence>(&self) -> (Msg, Status) {
        self.receive_with_tag(ANY)
    }

    /// Receives a message into `buf`, whose rest stays as it is.
    #[inline]
    #[track_caller]
    fn receive_into_with_tag<Buf: BufferMut + ?Sized>(&self, buf: &mut Buf, tag: Tag) -> Status {
        receive(self, Typed::output(buf), tag)
    }

    /// The same for any tag.
    #[inline]
    #[track_caller]
    fn receive_into<Buf: BufferMut + ?Sized>(&self, buf: &mut Buf) -> Status {
        self.receive_into_with_tag(buf, ANY)
    }

    /// Receives a message of any length.
    #[track_caller]
    fn receive_vec_with_tag<Msg: Equivalence>(&self, tag: Tag) -> (Vec<Msg>, Status) {
        self.matched_probe_with_tag(tag).matched_receive_vec()
    }

    /// The same for any tag.
    #[track_caller]
    fn receive_vec<Msg: Equivalence>(&self) -> (Vec<Msg>, Status) {
        self.receive_vec_with_tag(ANY)
    }

    /// Starts to receive a message into `buf`.
    #[inline]
    #[track_caller]
    fn immediate_receive_into_with_tag<'a, Sc: Scope<'a>, Buf: 'a + BufferMut + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a mut Buf,
        tag: Tag,
    ) -> Request<'a, Buf, Sc> {
        // SAFETY: the buffer goes to this request's call, which its scope sees is dropped within `'a`.
        unsafe {
            let (data, buf) = Data::lend(buf);
            Request::new(scope, data, start(self, Typed::output(buf), tag))
        }
    }

    /// The same for any tag.
    #[inline]
    #[track_caller]
    fn immediate_receive_into<'a, Sc: Scope<'a>, Buf: 'a + BufferMut + ?Sized>(
        &self,
        scope: Sc,
        buf: &'a mut Buf,
    ) -> Request<'a, Buf, Sc> {
        self.immediate_receive_into_with_tag(scope, buf, ANY)
    }

    /// Starts to receive a message of one value.
    #[track_caller]
    fn immediate_receive_with_tag<Msg: Equivalence>(&self, tag: Tag) -> ReceiveFuture<Msg> {
        let mut slot = vec![Slot::new()];
        // SAFETY: the future drops the call before the slot, which does not move.
        let call = unsafe { start(self, slot[0].room(), tag) };
        ReceiveFuture::new(call, slot)
    }

    /// The same for any tag.
    #[track_caller]
    fn immediate_receive<Msg: Equivalence>(&self) -> ReceiveFuture<Msg> {
        self.immediate_receive_with_tag(ANY)
    }
}

// SAFETY: the trait asks nothing.
unsafe impl Source for Process<'_> {
    #[inline]
    fn source_rank(&self) -> Rank {
        self.rank()
    }
}

// SAFETY: as above.
unsafe impl Source for AnyProcess<'_> {
    #[inline]
    fn source_rank(&self) -> Rank {
        ANY
    }
}

#[inline]
#[track_caller]
pub(super) fn receive(
    from: &(impl Source + ?Sized),
    Typed { mut bytes, element }: Typed<'_>,
    tag: Tag,
) -> Status {
    let handle = from.as_communicator().as_handle();
    let (source, tag) = handle.filters(from.source_rank(), tag);
    let status = check(handle.calls(element).blocking.recv(bytes.as_mut(), source, tag));
    bytes.deliver(status.bytes);
    Status::new(status, handle.remote.start)
}

/// # Safety
/// The call must be dropped while the buffer is still borrowed.
#[inline]
#[track_caller]
unsafe fn start(
    from: &(impl Source + ?Sized),
    Typed { bytes, element }: Typed<'_>,
    tag: Tag,
) -> Call {
    let handle = from.as_communicator().as_handle();
    let (source, tag) = handle.filters(from.source_rank(), tag);
    // SAFETY: the caller's promise.
    let bytes = unsafe { bytes.erase_lifetime() };
    Call::Receive(
        handle.calls(element).nonblocking.recv(bytes, source, tag),
        handle.remote.start as u32,
    )
}
