//! The keys of one connection, and the bytes that are on their way through them.

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;

use snow::{Builder, HandshakeState, TransportState};

use super::Role;
use super::records::{Incoming, Outgoing, altered, grow, is_altered};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const TAG: usize = 16;
/// Each of the two handshake messages is a public key and a tag.
const HANDSHAKE: usize = 32 + TAG;
/// The most bytes of the stream in one record.
const RECORD: usize = 32 << 10;
/// One write seals records until they hold this many bytes.
const BATCH: usize = 2 * RECORD;
/// AES-GCM's margin of safety shrinks with the bytes under one key, and a link may carry petabytes. So
/// each direction takes Noise's next key after this many records, which is at most 2 GiB.
pub(super) const RECORDS_PER_KEY: u64 = 1 << 16;

enum State {
    Handshake(Box<HandshakeState>),
    Open(TransportState),
    Failed,
}

pub(super) struct Session {
    state: State,
    incoming: Incoming,
    outgoing: Outgoing,
    /// A record that was longer than its reader's buffer, and the part of it that is left.
    decrypted: Vec<u8>,
    unread: Range<usize>,
    /// How many of the writer's bytes have been sealed into records, but not yet counted as written.
    uncounted: usize,
}

impl Session {
    pub fn new(role: Role, secret: &[u8], context: &[u8]) -> io::Result<Self> {
        let key = blake3::derive_key("distworld encrypted stream 1", secret);
        let start = || {
            let builder = Builder::new(PROTOCOL.parse()?).psk(0, &key)?.prologue(context)?;
            match role {
                Role::Client => builder.build_initiator(),
                Role::Server => builder.build_responder(),
            }
        };
        let state = State::Handshake(Box::new(start().map_err(io::Error::other)?));
        let (incoming, outgoing, decrypted, unread, uncounted) = Default::default();
        Ok(Self { state, incoming, outgoing, decrypted, unread, uncounted })
    }

    pub fn awaits_handshake(&self) -> bool {
        matches!(&self.state, State::Handshake(noise) if !noise.is_my_turn() && self.outgoing.is_empty())
    }

    pub fn has_buffered(&self) -> bool {
        !self.unread.is_empty()
    }

    pub fn handshake(&mut self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        self.exchange_keys(stream).inspect_err(|error| self.on_error(error))
    }

    fn exchange_keys(&mut self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        while let State::Handshake(noise) = &mut self.state {
            self.outgoing.flush(stream)?;
            if noise.is_handshake_finished() {
                if let State::Handshake(noise) = std::mem::replace(&mut self.state, State::Failed) {
                    self.state =
                        State::Open(noise.into_transport_mode().map_err(io::Error::other)?);
                }
            } else if noise.is_my_turn() {
                // snow asks for room for one more tag than it writes.
                self.outgoing.push(HANDSHAKE + TAG, |room| noise.write_message(&[], room))?;
            } else {
                let message = self.incoming.next(stream, HANDSHAKE..=HANDSHAKE)?;
                noise.read_message(message, &mut []).map_err(|_| altered())?;
            }
        }
        self.state.keys().map(drop)
    }

    pub fn read(&mut self, stream: &mut (impl Read + Write), into: &mut [u8]) -> io::Result<usize> {
        self.handshake(stream)?;
        if self.unread.is_empty() && !into.is_empty() {
            match self.open_record(stream, into).inspect_err(|error| self.on_error(error))? {
                0 => {}
                direct => return Ok(direct),
            }
        }
        let len = into.len().min(self.unread.len());
        into[..len].copy_from_slice(&self.decrypted[self.unread.start..][..len]);
        self.unread.start += len;
        Ok(len)
    }

    /// Decrypts the next record into `into` if it fits, and returns its length. Otherwise keeps it, and
    /// returns 0.
    fn open_record(&mut self, stream: &mut impl Read, into: &mut [u8]) -> io::Result<usize> {
        let record = self.incoming.next(stream, TAG + 1..=TAG + RECORD)?;
        let (keys, len) = (self.state.keys()?, record.len() - TAG);
        let fits = len <= into.len();
        if !fits {
            grow(&mut self.decrypted, len);
        }
        let room = if fits { &mut into[..len] } else { &mut self.decrypted[..len] };
        if keys.read_message(record, room).is_err() {
            // snow decrypts in place, which has left a stranger's bytes there.
            room.fill(0);
            return Err(altered());
        }
        if keys.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            keys.rekey_incoming();
        }
        self.unread = 0..if fits { 0 } else { len };
        Ok(if fits { len } else { 0 })
    }

    pub fn write(
        &mut self,
        stream: &mut (impl Read + Write),
        parts: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        self.handshake(stream)?;
        if self.uncounted == 0 {
            self.seal(parts)?;
        }
        self.outgoing.flush(stream)?;
        let counted = self.uncounted.min(parts.iter().map(|part| part.len()).sum());
        self.uncounted -= counted;
        Ok(counted)
    }

    fn seal(&mut self, parts: &[IoSlice<'_>]) -> io::Result<()> {
        let keys = self.state.keys()?;
        for bytes in parts.iter().flat_map(|part| part.chunks(RECORD)) {
            self.outgoing.push(bytes.len() + TAG, |room| keys.write_message(bytes, room))?;
            if keys.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
                keys.rekey_outgoing();
            }
            self.uncounted += bytes.len();
            if self.uncounted >= BATCH {
                break;
            }
        }
        Ok(())
    }

    /// Whoever has altered one record gets no second try.
    fn on_error(&mut self, error: &io::Error) {
        if is_altered(error) {
            self.state = State::Failed;
        }
    }
}

impl State {
    fn keys(&mut self) -> io::Result<&mut TransportState> {
        if let Self::Open(keys) = self { Ok(keys) } else { Err(altered()) }
    }
}
