//! Connects neighbours that must prove a key to each other, and that may go on to encrypt.
//!
//! A rank with no key, as MLX's all are, takes whoever connects for its neighbour and any byte for data. So
//! nothing is written to a peer before it has shown that it is not such a rank:
//!
//! 1. The dialler sends a *probe*: a connection that it shuts for writing at once. A rank with a key
//!    answers with a greeting. Any other finds that its neighbour has left, which is an error there.
//! 2. It dials again, and both encrypt, which proves the key and which connection of the ring this is.
//! 3. Each says whether it wants to go on encrypting. That is under the key, so nobody else can change it.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;

use dist_env::Key;
use dist_rdzv::dial::{Encryptable, Role, is_altered};

use super::sockets::Stream;
use crate::util::is_transient;

const GREETING: &[u8] = b"distworld: this ring has a key\n";
/// The most connections to one address that may be unproved. One more evicts the oldest.
const MAX_UNPROVED: usize = 32;

/// What both ends of one connection must have in common, and this end's setting.
pub(super) struct Terms {
    pub key: Key,
    pub context: String,
    pub encrypts: bool,
}

/// A connection whose other end has proved the key.
pub(super) struct Proved {
    pub stream: Encryptable<Stream>,
    pub peer_encrypts: bool,
}

/// A connection in steps 2 and 3.
struct Proving {
    stream: Encryptable<Stream>,
    has_spoken: bool,
}

/// The dialling end of one connection.
#[derive(Default)]
pub(super) struct Dialler {
    probe: Option<Stream>,
    answer: Vec<u8>,
    proving: Option<Proving>,
}

/// The listening end of one connection.
#[derive(Default)]
pub(super) struct Acceptor {
    /// Each is plain until it has sent something.
    callers: VecDeque<Proving>,
}

impl Proving {
    fn new(stream: Stream) -> Self {
        Self { stream: Encryptable::plain(stream), has_spoken: false }
    }

    /// Gives the other end's setting, once that has come.
    fn advance(&mut self, role: Role, terms: &Terms) -> io::Result<bool> {
        if !self.stream.is_encrypted() {
            self.stream.encrypt(role, terms.key.as_bytes(), terms.context.as_bytes())?;
        }
        if !self.has_spoken {
            self.stream.write_all(&[terms.encrypts.into()])?;
            self.has_spoken = true;
        }
        let mut theirs = [0];
        self.stream.read_exact(&mut theirs).map(|()| theirs != [0])
    }

    fn finish(self, terms: &Terms, peer_encrypts: bool) -> Proved {
        let Self { stream, .. } = self;
        let stream = if terms.encrypts { stream } else { Encryptable::plain(stream.into_inner()) };
        Proved { stream, peer_encrypts }
    }
}

impl Dialler {
    /// Does what it can without waiting, but for `dial`. An error says what is lacking, and a later call
    /// goes on, or begins again.
    pub(super) fn advance(
        &mut self,
        terms: &Terms,
        dial: impl Fn() -> io::Result<Stream>,
    ) -> Result<Proved, Lack> {
        if self.answer != GREETING {
            self.probe(&dial)?;
        }
        let mut proving = match self.proving.take() {
            Some(proving) => proving,
            None => Proving::new(dial().map_err(Lack::Connection)?),
        };
        match proving.advance(Role::Client, terms) {
            Ok(peer_encrypts) => Ok(proving.finish(terms, peer_encrypts)),
            Err(error) if is_transient(&error) => {
                self.proving = Some(proving);
                Err(Lack::Answer)
            }
            Err(_) => {
                self.answer.clear();
                Err(Lack::Proof)
            }
        }
    }

    fn probe(&mut self, dial: impl Fn() -> io::Result<Stream>) -> Result<(), Lack> {
        let mut probe = match self.probe.take() {
            Some(probe) => probe,
            None => {
                let probe = dial().map_err(Lack::Connection)?;
                probe.shutdown(Shutdown::Write).map_err(Lack::Connection)?;
                self.answer.clear();
                probe
            }
        };
        let missing = (GREETING.len() - self.answer.len()) as u64;
        match Read::take(&mut probe, missing).read_to_end(&mut self.answer) {
            _ if self.answer == GREETING => Ok(()),
            Err(error) if is_transient(&error) && GREETING.starts_with(&self.answer) => {
                self.probe = Some(probe);
                Err(Lack::Answer)
            }
            _ => Err(Lack::Key),
        }
    }
}

impl Acceptor {
    /// Takes a new `caller`, if there is one, and does what it can for all without waiting.
    pub(super) fn advance(
        &mut self,
        terms: &Terms,
        caller: Option<Stream>,
    ) -> Result<Proved, Lack> {
        self.callers.extend(caller.map(Proving::new));
        if self.callers.len() > MAX_UNPROVED {
            self.callers.pop_front();
        }
        let mut lack = Lack::Answer;
        for mut caller in std::mem::take(&mut self.callers) {
            match Self::serve(&mut caller, terms) {
                Ok(Some(peer_encrypts)) => return Ok(caller.finish(terms, peer_encrypts)),
                Err(error) if is_transient(&error) => self.callers.push_back(caller),
                Err(error) if is_altered(&error) => lack = Lack::Proof,
                Ok(None) | Err(_) => {}
            }
        }
        Err(lack)
    }

    /// Gives the caller's setting once it has proved the key, or `None` for a probe.
    fn serve(caller: &mut Proving, terms: &Terms) -> io::Result<Option<bool>> {
        if !caller.stream.is_encrypted() && caller.stream.inner().peek(&mut [0])? == 0 {
            return caller.stream.write_all(GREETING).map(|()| None);
        }
        caller.advance(Role::Server, terms).map(Some)
    }
}

/// Why a connection is not made yet.
pub(super) enum Lack {
    /// The peer could not be dialled.
    Connection(io::Error),
    /// Nothing has spoken yet.
    Answer,
    /// The peer answered the probe as no rank with a key does.
    Key,
    /// The peer failed to prove this key.
    Proof,
}
