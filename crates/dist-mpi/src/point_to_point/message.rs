//! Messages that have been set aside, and receives that make their own values.

use std::mem::MaybeUninit;

use super::Status;
use crate::datatype::typemap::AsTypemap;
use crate::datatype::{BufferMut, Equivalence};
use crate::handle::Handle;
use crate::request::pending::{Call, Pending};
use crate::request::{Data, Request, Scope};
use crate::wire::Typed;

/// Room for a value that is to be received.
pub(super) struct Slot<T>(MaybeUninit<T>);

impl<T: Equivalence> Slot<T> {
    #[inline]
    pub(super) fn new() -> Self {
        Self(MaybeUninit::zeroed())
    }

    #[inline]
    pub(super) fn room(&mut self) -> Typed<'_> {
        // SAFETY: it is zeroed, and borrowed exclusively.
        unsafe { Typed::room(self.0.as_mut_ptr(), 1) }
    }

    /// `status` is that of the receive into [`room`](Self::room).
    #[inline]
    #[track_caller]
    pub(super) fn take(self, status: Status) -> (T, Status) {
        let size = T::equivalent_datatype().typemap().size;
        assert!(
            status.bytes == size,
            "rank {} sent {} bytes, but one value has {size}; receive_vec takes a message of any length",
            status.source,
            status.bytes
        );
        // SAFETY: the receive has written all that the datatype lists, which is every field.
        (unsafe { self.0.assume_init() }, status)
    }
}

/// A message that a matched probe has set aside. Dropping it puts it back.
#[must_use]
pub struct Message {
    handle: Handle,
    message: distworld::Message,
}

impl Message {
    pub(super) fn new(handle: &Handle, message: distworld::Message) -> (Self, Status) {
        let status = Status::new(message.status(), handle.remote.start);
        (Self { handle: handle.clone(), message }, status)
    }

    /// Whether it is from MPI's null process, which no source here can name.
    pub fn is_no_proc(&self) -> bool {
        false
    }

    /// Receives it as one value.
    #[track_caller]
    pub fn matched_receive<Msg: Equivalence>(self) -> (Msg, Status) {
        let mut slot = Slot::new();
        let status = self.receive(slot.room());
        slot.take(status)
    }

    /// Receives it into `buf`.
    #[track_caller]
    pub fn matched_receive_into<Buf: BufferMut + ?Sized>(self, buf: &mut Buf) -> Status {
        self.receive(Typed::output(buf))
    }

    /// Starts to receive it into `buf`.
    #[track_caller]
    pub fn immediate_matched_receive_into<'a, Sc: Scope<'a>, Buf: 'a + BufferMut + ?Sized>(
        self,
        scope: Sc,
        buf: &'a mut Buf,
    ) -> Request<'a, Buf, Sc> {
        // SAFETY: the buffer goes to this request's call, which its scope sees is dropped within `'a`.
        unsafe {
            let (data, buf) = Data::lend(buf);
            Request::new(scope, data, self.start(Typed::output(buf)))
        }
    }

    #[track_caller]
    fn receive(self, buffer: Typed<'_>) -> Status {
        // SAFETY: the call is dropped here.
        Pending::new(unsafe { self.start(buffer) }).wait()
    }

    /// # Safety
    /// The call must be dropped while the buffer is still borrowed.
    #[track_caller]
    unsafe fn start(self, Typed { bytes, element }: Typed<'_>) -> Call {
        // SAFETY: the caller's promise.
        let bytes = unsafe { bytes.erase_lifetime() };
        let request = self.handle.calls(element).nonblocking.recv_matched(bytes, self.message);
        Call::Receive(request, self.handle.remote.start as u32)
    }
}

/// What a matched probe gives.
pub trait MatchedReceiveVec {
    /// Receives the message, whatever its length.
    fn matched_receive_vec<Msg: Equivalence>(self) -> (Vec<Msg>, Status);
}

impl MatchedReceiveVec for (Message, Status) {
    #[track_caller]
    fn matched_receive_vec<Msg: Equivalence>(self) -> (Vec<Msg>, Status) {
        let (bytes, size) =
            (self.0.message.status().bytes, Msg::equivalent_datatype().typemap().size);
        // The room is rounded down, so a message that is no whole number of values is a mismatch.
        let count = bytes.checked_div(size).unwrap_or(0);
        let mut values = Box::<[Msg]>::new_zeroed_slice(count);
        // SAFETY: the room is zeroed, and borrowed exclusively.
        let status = self.0.receive(unsafe {
            Typed::room(values.as_mut_ptr().cast::<Msg>(), crate::to_count(count))
        });
        // SAFETY: the message fitted, and so has filled every field of every value.
        (unsafe { values.assume_init() }.into_vec(), status)
    }
}

/// A receive of one value that is under way. Dropping it takes the receive back.
#[must_use]
pub struct ReceiveFuture<T> {
    /// Fields drop in order, so the call is over before its room is freed.
    receive: CancelOnDrop,
    /// A `Vec` of one, since moving a `Box` would assert that nothing else points into it.
    slot: Vec<Slot<T>>,
}

struct CancelOnDrop(Pending);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        // An error has failed the communicator, and its next call reports that.
        _ = self.0.cancel();
    }
}

impl<T: Equivalence> ReceiveFuture<T> {
    pub(super) fn new(call: Call, slot: Vec<Slot<T>>) -> Self {
        Self { receive: CancelOnDrop(Pending::new(call)), slot }
    }

    /// Waits for the value.
    #[track_caller]
    pub fn get(mut self) -> (T, Status) {
        let status = self.receive.0.wait();
        self.slot.remove(0).take(status)
    }

    /// The value if it has come, and otherwise the future.
    #[track_caller]
    pub fn r#try(mut self) -> Result<(T, Status), Self> {
        if self.receive.0.test() { Ok(self.get()) } else { Err(self) }
    }
}
