//! Encrypts and authenticates a stream of bytes. All that distworld encrypts goes through this wrapper.
//!
//! The protocol is Noise's `NNpsk0`, from the crate `snow`: one round trip in which both ends mix fresh
//! X25519 keys with a shared secret. So only a holder of the secret can be the other end, and a secret
//! that leaks later opens no recording. The stream then travels as numbered *records* in AES-256-GCM.
//!
//! Opens no socket and reads no clock. It waits only as its inner stream does, and after `WouldBlock`
//! any call may be repeated. Invariant: no byte is returned before its record has been authenticated,
//! and none at all after a record has failed.
//!
//! The end of the stream is not authenticated. Every protocol above knows how long its messages are,
//! and so takes an early end for an error.

#[cfg(any(test, fuzzing))]
pub(crate) mod pipe;
mod records;
mod session;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice, Read, Write};

use dist_env::Key;

pub use self::records::is_altered;
use self::session::Session;
use crate::error::{Error, Result};

/// The key to encrypt with. No secret that processes could agree on over the network would do.
pub fn require_key(key: Option<&Key>) -> Result<&Key> {
    key.filter(|key| !key.as_bytes().is_empty()).ok_or_else(|| {
        Error::Invalid(
            "DIST_ENCRYPT is on, but there is no secret that has stayed off the network; give every \
             process the same long random DIST_KEY"
                .into(),
        )
    })
}

/// Which end of a connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It dialled, and speaks first.
    Client,
    /// It accepted. The client's first message could be a replay, so only bytes that have been *read*
    /// prove that a holder of the secret is there.
    Server,
}

/// A stream that is plain until [`encrypt`](Self::encrypt) is called.
///
/// An encrypted write counts a record's bytes only once all of it has left, so nothing needs flushing.
/// In return, each write must begin with the first byte that none has counted.
pub struct Encryptable<S> {
    inner: S,
    session: Option<Box<Session>>,
}

impl<S> Encryptable<S> {
    /// Passes bytes through as they are.
    pub fn plain(inner: S) -> Self {
        Self { inner, session: None }
    }

    /// Encrypts all that follows. Both ends must give the same `secret`, and the same `context`, which
    /// says what the connection is for.
    pub fn encrypt(&mut self, role: Role, secret: &[u8], context: &[u8]) -> io::Result<()> {
        self.session = Some(Box::new(Session::new(role, secret, context)?));
        Ok(())
    }

    /// Whether [`encrypt`](Self::encrypt) has been called.
    pub fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    /// Whether this end has sent what it can of the handshake, and waits for the other's part.
    pub fn awaits_handshake(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.awaits_handshake())
    }

    /// Whether it holds decrypted bytes, of which the inner stream shows no sign. It never reads past
    /// the record that it needs.
    pub fn has_buffered(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.has_buffered())
    }

    /// The stream underneath.
    pub fn inner(&self) -> &S {
        &self.inner
    }

    /// The stream underneath, which is not to be read or written.
    pub fn inner_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Ends any encryption.
    pub fn into_inner(self) -> S {
        self.inner
    }

    /// Goes on over another handle of the same stream.
    pub fn map<T>(self, convert: impl FnOnce(S) -> T) -> Encryptable<T> {
        Encryptable { inner: convert(self.inner), session: self.session }
    }
}

impl<S: Read + Write> Encryptable<S> {
    /// Finishes the handshake, if there is one. A read or a write does that too.
    pub fn handshake(&mut self) -> io::Result<()> {
        self.session.as_mut().map_or(Ok(()), |session| session.handshake(&mut self.inner))
    }
}

impl<S: Read + Write> Read for Encryptable<S> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match &mut self.session {
            None => self.inner.read(into),
            Some(session) => session.read(&mut self.inner, into),
        }
    }
}

impl<S: Read + Write> Write for Encryptable<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.session {
            None => self.inner.write(bytes),
            Some(session) => session.write(&mut self.inner, &[IoSlice::new(bytes)]),
        }
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.session {
            None => self.inner.write_vectored(parts),
            Some(session) => session.write(&mut self.inner, parts),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
