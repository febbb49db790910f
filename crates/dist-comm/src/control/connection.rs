//! Length-prefixed messages on a stream.
//!
//! It never reads past the message that it returns, so after the handshake the stream can become a
//! link's transport with no byte lost.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};

use mio::Token;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::network::Stream;

const PREFIX: usize = size_of::<u32>();
/// A peer with this many bytes queued has stopped reading.
const MAX_BACKLOG: usize = 16 << 20;

pub(super) struct Connection {
    pub stream: Box<dyn Stream>,
    pub token: Token,
    /// A descriptor that came with a message.
    pub attachment: Option<OwnedFd>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    has_overflowed: bool,
}

impl Connection {
    pub(super) fn new(stream: Box<dyn Stream>, token: Token) -> Self {
        let (attachment, incoming, outgoing, has_overflowed) = Default::default();
        Self { stream, token, attachment, incoming, outgoing, has_overflowed }
    }

    pub(super) fn queue(&mut self, message: &impl Serialize) {
        self.queue_encoded(&encode(message));
    }

    /// Once one message has been dropped for lack of room, all later ones are too. So what the peer reads
    /// has no gap.
    pub(super) fn queue_encoded(&mut self, message: &[u8]) {
        self.has_overflowed |= self.outgoing.len() >= MAX_BACKLOG;
        if !self.has_overflowed {
            self.outgoing.extend(message);
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Whether it has dropped messages, and so is of no more use.
    pub(super) fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    /// Whether the stream has its keys, or needs none.
    pub(super) fn exchange_keys(&mut self) -> io::Result<bool> {
        self.stream
            .exchange_keys()
            .map(|()| true)
            .or_else(|error| ignore_would_block(error).map(|()| false))
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            match self.stream.write(&self.outgoing, None) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(error) => return ignore_would_block(error),
            }
        }
        Ok(())
    }

    /// Sends a short message with a descriptor, on a local stream that has nothing else to send.
    pub(super) fn send_with(
        &mut self,
        message: &impl Serialize,
        attachment: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let bytes = encode(message);
        let written = self.stream.write(&bytes, Some(attachment))?;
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
            let read = self.stream.read(&mut self.incoming[have..], &mut self.attachment);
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
