//! Sending and receiving at once, so that a ring of these calls cannot deadlock.

use super::message::Slot;
use super::source::receive;
use super::{Destination, Source, Status};
use crate::datatype::{Buffer, BufferMut, Equivalence};
use crate::handle::{ANY, AsHandle, wire_tag};
use crate::request::pending::{Call, Pending};
use crate::wire::{Bytes, Typed};
use crate::{Tag, check};

/// Sends one value, and receives one.
#[track_caller]
pub fn send_receive_with_tags<M: Equivalence, D: Destination, R: Equivalence, S: Source>(
    msg: &M,
    destination: &D,
    sendtag: Tag,
    source: &S,
    receivetag: Tag,
) -> (R, Status) {
    let mut slot = Slot::new();
    let status =
        exchange((Typed::input(msg), destination, sendtag), (slot.room(), source, receivetag));
    slot.take(status)
}

/// The same, sending tag 0 and receiving any.
#[track_caller]
pub fn send_receive<R: Equivalence, M: Equivalence, D: Destination, S: Source>(
    msg: &M,
    destination: &D,
    source: &S,
) -> (R, Status) {
    send_receive_with_tags(msg, destination, 0, source, ANY)
}

/// Sends `msg`, and receives into `buf`.
#[inline]
#[track_caller]
pub fn send_receive_into_with_tags<
    M: Buffer + ?Sized,
    D: Destination,
    B: BufferMut + ?Sized,
    S: Source,
>(
    msg: &M,
    destination: &D,
    sendtag: Tag,
    buf: &mut B,
    source: &S,
    receivetag: Tag,
) -> Status {
    exchange((Typed::input(msg), destination, sendtag), (Typed::output(buf), source, receivetag))
}

/// The same, sending tag 0 and receiving any.
#[inline]
#[track_caller]
pub fn send_receive_into<M: Buffer + ?Sized, D: Destination, B: BufferMut + ?Sized, S: Source>(
    msg: &M,
    destination: &D,
    buf: &mut B,
    source: &S,
) -> Status {
    send_receive_into_with_tags(msg, destination, 0, buf, source, ANY)
}

/// Sends `buf`, and receives into it. It takes a copy meanwhile.
#[track_caller]
pub fn send_receive_replace_into_with_tags<B: BufferMut + ?Sized, D: Destination, S: Source>(
    buf: &mut B,
    destination: &D,
    sendtag: Tag,
    source: &S,
    receivetag: Tag,
) -> Status {
    let buffer = Typed::in_place(buf);
    let copy = Typed {
        bytes: Bytes::staged(buffer.bytes.as_ref().to_vec(), None),
        element: buffer.element,
    };
    exchange((copy, destination, sendtag), (buffer, source, receivetag))
}

/// The same, sending tag 0 and receiving any.
#[track_caller]
pub fn send_receive_replace_into<B: BufferMut + ?Sized, D: Destination, S: Source>(
    buf: &mut B,
    destination: &D,
    source: &S,
) -> Status {
    send_receive_replace_into_with_tags(buf, destination, 0, source, ANY)
}

#[inline]
#[track_caller]
fn exchange(
    (input, to, send_tag): (Typed<'_>, &impl Destination, Tag),
    (mut output, from, receive_tag): (Typed<'_>, &impl Source, Tag),
) -> Status {
    let handle = to.as_communicator().as_handle();
    assert!(
        handle.is(from.as_communicator().as_handle()),
        "the two processes are of different communicators"
    );
    let (dest, send_tag) = (handle.peer(to.destination_rank()), wire_tag(send_tag));
    let calls = handle.calls(input.element);
    if input.element != output.element {
        // One handle has one type of element, so these are two calls.
        // SAFETY: the send is dropped here.
        let send = calls.nonblocking.send(unsafe { input.bytes.erase_lifetime() }, dest, send_tag);
        let mut send = Pending::new(Call::Send(send));
        let status = receive(from, output, receive_tag);
        send.wait();
        return status;
    }
    let (source, tag) = handle.filters(from.source_rank(), receive_tag);
    let status = check(calls.blocking.send_recv(
        input.bytes.as_ref(),
        dest,
        send_tag,
        output.bytes.as_mut(),
        source,
        tag,
    ));
    output.bytes.deliver(status.bytes);
    Status::new(status, handle.remote.start)
}
