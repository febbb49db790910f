//! Length-prefixed messages on a nonblocking socket, TCP or local.
//!
//! It never reads past the message that it returns, so after the handshake the socket can become a
//! link's transport with no byte lost.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use crate::sys;

const PREFIX: usize = size_of::<u32>();
/// A peer with this many bytes queued has stopped reading. Further messages to it are dropped,
/// which bounds memory until it is declared silent.
const MAX_BACKLOG: usize = 16 << 20;

pub(super) struct Connection {
    pub socket: Socket,
    pub token: Token,
    /// A descriptor that came with a message.
    pub attachment: Option<OwnedFd>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Connection {
    pub(super) fn new(socket: Socket, registry: &Registry, token: Token) -> io::Result<Self> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&socket.as_raw_fd()), token, interest)?;
        Ok(Self { socket, token, attachment: None, incoming: Vec::new(), outgoing: Vec::new() })
    }

    /// Deregisters the socket, so that the control thread no longer polls it.
    pub(super) fn release(self, registry: &Registry) -> io::Result<Socket> {
        registry.deregister(&mut SourceFd(&self.socket.as_raw_fd()))?;
        Ok(self.socket)
    }

    pub(super) fn queue(&mut self, message: &impl Serialize) {
        if self.outgoing.len() < MAX_BACKLOG {
            self.outgoing.extend(encode(message));
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            match self.socket.send_with_flags(&self.outgoing, sys::NO_SIGPIPE) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(error) => return ignore_would_block(error),
            }
        }
        Ok(())
    }

    /// Sends a short message with a descriptor, on a local socket that has nothing else to send.
    pub(super) fn send_with(
        &mut self,
        message: &impl Serialize,
        attachment: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let (bytes, descriptors) = (encode(message), [attachment]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
        let flags = SendFlags::from_bits_retain(sys::NO_SIGPIPE as u32);
        let written =
            rustix::net::sendmsg(&self.socket, &[IoSlice::new(&bytes)], &mut ancillary, flags)?;
        self.outgoing.extend(&bytes[written..]);
        Ok(())
    }

    /// The next message, if all of it has come. One longer than `limit` is an error.
    pub(super) fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        loop {
            let body =
                self.incoming.first_chunk().map(|prefix| u32::from_le_bytes(*prefix) as usize);
            if body.is_some_and(|len| len > limit) {
                return Err(io::Error::new(ErrorKind::InvalidData, "an oversized message"));
            }
            let (have, want) = (self.incoming.len(), PREFIX + body.unwrap_or(0));
            if have == want {
                let message = postcard::from_bytes(&std::mem::take(&mut self.incoming)[PREFIX..]);
                let garbled = |_| io::Error::new(ErrorKind::InvalidData, "a garbled message");
                return message.map(Some).map_err(garbled);
            }
            self.incoming.resize(want, 0);
            let read = self.read_from(have);
            self.incoming.truncate(have + read.as_ref().map_or(0, |read| *read));
            match read {
                Ok(0) => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "the connection was closed",
                    ));
                }
                Ok(_) => {}
                Err(error) => return ignore_would_block(error).map(|()| None),
            }
        }
    }

    fn read_from(&mut self, start: usize) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let mut room = [IoSliceMut::new(&mut self.incoming[start..])];
        let flags = sys::RECEIVE_FLAGS;
        let read = rustix::net::recvmsg(&self.socket, &mut room, &mut ancillary, flags)?.bytes;
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.attachment = descriptors.last();
            }
        }
        // Where `recvmsg` has no flag to make descriptors close-on-exec, that is a second step.
        if let Some(attachment) = self.attachment.as_ref().filter(|_| flags.is_empty()) {
            rustix::io::fcntl_setfd(attachment, rustix::io::FdFlags::CLOEXEC)?;
        }
        Ok(read)
    }
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; PREFIX])
        .expect("our messages have no part that can fail");
    let len = (bytes.len() - PREFIX) as u32;
    bytes[..PREFIX].copy_from_slice(&len.to_le_bytes());
    bytes
}

/// While a connection is still being made, some systems report `NotConnected` for `WouldBlock`.
fn ignore_would_block(error: io::Error) -> io::Result<()> {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::NotConnected => Ok(()),
        _ => Err(error),
    }
}
