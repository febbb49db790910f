//! The TCP transport, with every byte encrypted. It keeps the keys of the control thread's handshake.

use std::io::{self, IoSlice, Read, Write};
use std::sync::Arc;

use dist_rdzv::dial::{Encryptable, is_altered};

use super::tcp::Tcp;
use super::{Connected, Connector, LinkError, LocalEnd, Transport};
use crate::progress::Interest;
use crate::types::Member;

pub(super) struct EncryptedConnector;

impl Connector for EncryptedConnector {
    fn reaches(&self, local: &LocalEnd, _: &Member) -> bool {
        local.options.encrypts
    }

    fn open(
        &self,
        local: &Arc<LocalEnd>,
        Connected { peer, socket, .. }: Connected,
    ) -> io::Result<()> {
        if !socket.is_encrypted() {
            return Err(io::Error::other("its connection is not encrypted"));
        }
        let stream = socket.map(|socket| Ciphertext(Tcp::new(socket)));
        local.owner.add_transport(peer, Box::new(Encrypted(stream)));
        Ok(())
    }
}

struct Encrypted(Encryptable<Ciphertext>);

/// The plain transport as a stream. Its reading ahead gets a short record in one system call.
struct Ciphertext(Tcp);

impl Transport for Encrypted {
    fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let (mut parts, mut total) = ([head, body].map(IoSlice::new), 0);
        let mut rest = &mut parts[..];
        while !rest.is_empty()
            && let Ok(written @ 1..) = self.0.write_vectored(rest)
        {
            IoSlice::advance_slices(&mut rest, written);
            total += written;
        }
        total
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        self.0.read(into).or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Ok(0),
            _ if is_altered(&error) => Err(LinkError::Altered),
            _ => Err(LinkError::Closed),
        })
    }

    fn is_write_costly(&self) -> bool {
        true
    }

    fn has_buffered(&self) -> bool {
        self.0.has_buffered() || self.0.inner().0.has_buffered()
    }

    fn readiness(&self, wants_write: bool) -> Option<Interest> {
        self.0.inner().0.readiness(wants_write)
    }

    fn arm_wakeup(&mut self, wants_write: bool, interests: &mut Vec<Interest>) {
        self.0.inner_mut().0.arm_wakeup(wants_write, interests);
    }

    /// The socket reports the peer's end by itself.
    fn on_peer_exit(&mut self) {}

    fn shutdown_write(&mut self) {
        self.0.inner_mut().0.shutdown_write();
    }

    fn has_unacked(&self) -> bool {
        self.0.inner().0.has_unacked()
    }

    fn close(&mut self) {
        self.0.inner_mut().0.close();
    }
}

impl Read for Ciphertext {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).map_or(Ok(0), or_would_block)
    }
}

impl Write for Ciphertext {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        or_would_block(self.0.write(bytes, &[]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn or_would_block(moved: usize) -> io::Result<usize> {
    if moved == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(moved) }
}
