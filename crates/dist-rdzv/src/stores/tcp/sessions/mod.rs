//! The server's side of the protocol: bytes in from each client, bytes out to each.
//!
//! A *session* is the protocol state of one connection. Its client is *admitted* once it has passed
//! the access handshake.
//!
//! Owns no socket and reads no clock. Invariant: a client that has not been admitted reads no
//! value, writes none beyond the mark that its key was wrong, and costs a bounded amount of memory.

mod waits;

use std::collections::HashMap;
use std::io::{self, Read, Write};

use self::waits::Wait;
use super::access::{Access, AuthResult, Protection};
use super::database::{Database, Refused};
use super::wire::{self, DecodeError, Request, put_string};
use crate::encryption::{Encryptable, Role};
use crate::random::random_bytes;
use crate::reserved;

pub(crate) type ClientId = usize;

/// The longest request, and the longest reply.
const MAX_MESSAGE: usize = 256 << 20;
/// The longest request before admission.
const MAX_HANDSHAKE_REQUEST: usize = 256;
/// A client with this much unread output is not served until it catches up.
const BACKLOG: usize = 1 << 20;
/// How many ranks with a wrong key are remembered.
const MAX_REFUSALS: usize = 4096;

#[derive(Default)]
enum Stage {
    #[default]
    Connected,
    Validated,
    Challenged(Vec<u8>),
    /// It has proved the key, with this challenge and proof, and is admitted once it encrypts.
    Proved(Vec<u8>),
    Admitted,
    /// To be closed, after one attempt to send its output.
    Ended,
}

#[derive(Default)]
struct Session {
    stage: Stage,
    /// Set if the client was admitted as a rank.
    rank: Option<usize>,
    input: Vec<u8>,
    output: Vec<u8>,
    sent: usize,
    wait: Option<Wait>,
    /// Its present or next wait in the generation handshake is to end early.
    is_interrupted: bool,
}

pub(crate) struct Sessions {
    access: Access,
    database: Database,
    sessions: HashMap<ClientId, Session>,
    /// For each key, the clients that are blocked on it.
    watchers: HashMap<Vec<u8>, Vec<ClientId>>,
    woken: Vec<ClientId>,
    /// How many connections each rank has.
    ranks: HashMap<usize, usize>,
    refusals: usize,
}

impl Sessions {
    pub fn new(access: Access) -> Self {
        Self {
            access,
            database: Database::default(),
            sessions: HashMap::new(),
            watchers: HashMap::new(),
            woken: Vec::new(),
            ranks: HashMap::new(),
            refusals: 0,
        }
    }

    pub fn open(&mut self, id: ClientId) {
        self.sessions.insert(id, Session::default());
    }

    pub fn close(&mut self, id: ClientId) {
        self.cancel_wait(id);
        let Some(Session { rank: Some(rank), .. }) = self.sessions.remove(&id) else { return };
        self.ranks.entry(rank).and_modify(|connections| *connections -= 1);
        // Only this rank can set its keys of a round, so waits for them may now have to fail.
        let awaited = self.watchers.keys().filter(|key| reserved::round_owner(key) == Some(rank));
        for key in awaited.cloned().collect::<Vec<_>>() {
            self.wake(&key);
        }
    }

    pub fn is_admitted(&self, id: ClientId) -> bool {
        self.sessions.get(&id).is_some_and(|session| matches!(session.stage, Stage::Admitted))
    }

    /// If the client has proved its key and must now encrypt, goes on with that on its `stream`, whose
    /// output has all been sent. Returns whether this has admitted it.
    pub fn encrypt(
        &mut self,
        id: ClientId,
        stream: &mut Encryptable<impl Read + Write>,
    ) -> io::Result<bool> {
        let session = self.sessions.entry(id).or_default();
        let (Stage::Proved(transcript), Some(credentials)) =
            (&session.stage, self.access.credentials())
        else {
            return Ok(false);
        };
        // Anybody on the way could have put bytes behind the proof, and they would pass for encrypted ones.
        if !session.input.is_empty() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if !stream.is_encrypted() {
            credentials.encrypt(stream, Role::Server, transcript)?;
        }
        stream.handshake()?;
        session.stage = Stage::Admitted;
        Ok(true)
    }

    pub fn is_rank(&self, id: ClientId) -> bool {
        self.sessions.get(&id).is_some_and(|session| session.rank.is_some())
    }

    pub fn is_ended(&self, id: ClientId) -> bool {
        self.sessions.get(&id).is_none_or(|session| matches!(session.stage, Stage::Ended))
    }

    pub fn is_waiting(&self, id: ClientId) -> bool {
        self.sessions.get(&id).is_some_and(|session| session.wait.is_some())
    }

    /// The bytes that are yet to be sent to a client.
    pub fn output(&self, id: ClientId) -> &[u8] {
        self.sessions.get(&id).map_or(&[], |session| &session.output[session.sent..])
    }

    pub fn mark_sent(&mut self, id: ClientId, count: usize) {
        let session = self.session(id);
        session.sent += count;
        if session.sent == session.output.len() {
            (session.output, session.sent) = (Vec::new(), 0);
        }
    }

    /// The clients whose waits have ended since the last call, and so have output.
    pub fn take_woken(&mut self) -> Vec<ClientId> {
        std::mem::take(&mut self.woken)
    }

    /// Takes a client's next bytes, and serves its requests until the backlog is full. Call it
    /// again, with or without new bytes, once that has been sent.
    pub fn receive(&mut self, id: ClientId, bytes: &[u8]) {
        let mut input = std::mem::take(&mut self.session(id).input);
        input.extend_from_slice(bytes);
        let mut used = 0;
        while !self.is_ended(id) && self.output(id).len() < BACKLOG {
            let admitted = self.is_admitted(id);
            let limit = if admitted { MAX_MESSAGE } else { MAX_HANDSHAKE_REQUEST };
            let served = match Request::decode(&input[used..]) {
                Ok((request, length)) => {
                    used += length;
                    if admitted { self.serve(id, request) } else { self.handshake(id, request) }
                }
                Err(DecodeError::Incomplete) if input.len() - used <= limit => break,
                Err(_) => Err(Refused("the request is malformed or too long")),
            };
            if let Err(Refused(why)) = served {
                tracing::debug!(client = id, why, "the store ends a connection");
                self.cancel_wait(id);
                self.session(id).stage = Stage::Ended;
            }
        }
        self.session(id).input = if used == 0 { input } else { input[used..].to_vec() };
    }

    fn session(&mut self, id: ClientId) -> &mut Session {
        self.sessions.entry(id).or_default()
    }

    fn handshake(&mut self, id: ClientId, request: Request<'_>) -> Result<(), Refused> {
        let session = self.sessions.entry(id).or_default();
        session.stage = match (&session.stage, request, self.access.credentials()) {
            (Stage::Connected, Request::Validate(wire::MAGIC), None) => Stage::Admitted,
            (Stage::Connected, Request::Validate(wire::MAGIC), Some(_)) => Stage::Validated,
            (Stage::Validated, Request::Get(key), Some(credentials))
                if key == reserved::CHALLENGE.as_bytes() =>
            {
                let nonce = random_bytes().map_err(|_| Refused("there are no random bytes"))?;
                let challenge = credentials.challenge(&nonce);
                put_string(&mut session.output, &challenge);
                Stage::Challenged(challenge)
            }
            (Stage::Challenged(challenge), Request::Prove(proof), Some(credentials)) => {
                let (result, rank, reply) = credentials
                    .verify_proof(challenge, proof)
                    .ok_or(Refused("the proof is malformed"))?;
                put_string(&mut session.output, &reply);
                match result {
                    AuthResult::Admitted => {
                        session.rank = rank;
                        rank.inspect(|&rank| *self.ranks.entry(rank).or_default() += 1);
                        match credentials.protection {
                            Protection::Encryption => Stage::Proved([challenge, proof].concat()),
                            _ => Stage::Admitted,
                        }
                    }
                    AuthResult::OtherJob => return Err(Refused("the client is of another job")),
                    AuthResult::WrongKey => {
                        if let Some(rank) = rank.filter(|_| self.refusals < MAX_REFUSALS) {
                            self.refusals += 1;
                            self.database.set(reserved::refused(rank).as_bytes(), b"key")?;
                        }
                        return Err(Refused("the client has another key"));
                    }
                }
            }
            _ => return Err(Refused("the client did not greet")),
        };
        Ok(())
    }

    fn serve(&mut self, id: ClientId, request: Request<'_>) -> Result<(), Refused> {
        let database = &mut self.database;
        let out = &mut self.sessions.entry(id).or_default().output;
        let put_count = |out: &mut Vec<u8>, count: usize| out.extend((count as i64).to_le_bytes());
        match request {
            Request::Validate(_) | Request::Prove(_) => {
                return Err(Refused("the client greeted twice"));
            }
            Request::Ping(token) => out.extend(token.to_le_bytes()),
            Request::Get(key) => put_string(out, database.get(key).unwrap_or_default()),
            Request::MultiGet(keys) => {
                put_strings(out, keys.iter().map(|key| database.get(key).unwrap_or_default()))?;
            }
            Request::Check(keys) => {
                let ready = keys.iter().all(|key| database.has(key));
                out.push(if ready { wire::READY } else { wire::NOT_READY });
            }
            Request::CountKeys => put_count(out, database.keys().len()),
            Request::ListKeys => {
                put_count(out, database.keys().len());
                put_strings(out, database.keys().map(Vec::as_slice))?;
            }
            Request::Delete(key) => put_count(out, database.delete(key).into()),
            Request::QueueLen(key) => put_count(out, database.queue_len(key)),
            Request::QueuePop(key) => {
                put_count(out, database.queue_len(key));
                database.pop(key).inspect(|item| put_string(out, item));
            }
            Request::Set(key, value) => {
                self.write(key, |database| database.set(key, value))?;
                self.interrupt_for(id, key);
            }
            Request::Append(key, tail) => self.write(key, |database| database.append(key, tail))?,
            Request::QueuePush(key, item) => {
                self.write(key, |database| database.push(key, item))?
            }
            Request::MultiSet(pairs) => {
                for (key, value) in pairs {
                    self.write(key, |database| database.set(key, value))?;
                }
            }
            Request::Add(key, amount) => {
                out.extend(database.add(key, amount)?.to_le_bytes());
                self.wake(key);
            }
            Request::CompareSet { key, expected, desired } => match database.get(key) {
                // PyTorch echoes `expected` for an absent key.
                None if !expected.is_empty() => put_string(out, expected),
                Some(current) if current != expected => put_string(out, current),
                _ => {
                    database.set(key, desired)?;
                    put_string(out, desired);
                    self.wake(key);
                }
            },
            Request::Wait(keys) => {
                let keys = keys.iter().map(|key| key.to_vec()).collect();
                self.begin_wait(id, Wait { keys, count: None })?;
            }
            Request::Barrier(key, world) => {
                self.write(key, |database| database.add(key, 1).map(drop))?;
                self.begin_wait(id, Wait { keys: vec![key.to_vec()], count: Some(world) })?;
            }
            Request::CancelWait => {
                out.push(wire::CANCELLED);
                self.cancel_wait(id);
            }
        }
        Ok(())
    }

    fn write(
        &mut self,
        key: &[u8],
        change: impl FnOnce(&mut Database) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        change(&mut self.database)?;
        self.wake(key);
        Ok(())
    }
}

fn put_strings<'a>(
    out: &mut Vec<u8>,
    strings: impl Iterator<Item = &'a [u8]>,
) -> Result<(), Refused> {
    for string in strings {
        if out.len() + string.len() > MAX_MESSAGE {
            return Err(Refused("the reply would be too long"));
        }
        put_string(out, string);
    }
    Ok(())
}
