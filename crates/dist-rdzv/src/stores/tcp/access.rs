//! Who may use a store that we serve, and the *access handshake* in which both sides prove that
//! they belong to the job. Opens no socket.
//!
//! The client reads a reserved key, and a server that has credentials answers with a random
//! *challenge* (PyTorch's answers with nothing). The client sends a *proof*: its job, rank and
//! nonce, with a keyed hash of those and of the challenge. The server replies with a refusal, or
//! with a keyed hash of its own. The key never travels, and a recorded proof cannot be replayed
//! because each challenge is new.
//!
//! Where both sides encrypt, all that follows the reply is encrypted, and bound to that challenge and
//! proof. Each side's hashes cover its own setting, so nobody between them can turn it off.

use std::io;

use dist_env::{Key, MAX_WORLD};

use crate::encryption::{Encryptable, Role, require_key};
use crate::error::Result;

/// Starts a challenge, and names the version of this handshake.
const CHALLENGE_PREFIX: &[u8; 16] = b"distworld store1";

pub(crate) type Nonce = [u8; 32];

/// Whom a [`TcpServer`](crate::TcpServer) admits, and what a client presents to it.
#[derive(Debug, Clone)]
pub struct Access(Option<Credentials>);

impl Access {
    /// The plain protocol, with no check. PyTorch's clients and servers speak only this.
    pub fn open() -> Self {
        Self(None)
    }

    /// Only processes that name the same job and, if there is a key, prove that they hold it.
    /// An empty key counts as none.
    pub fn job(id: &str, key: Option<Key>) -> Self {
        let key = key.filter(|key| !key.as_bytes().is_empty());
        let protection = if key.is_some() { Protection::Key } else { Protection::None };
        let job = *blake3::hash(id.as_bytes()).as_bytes();
        Self(Some(Credentials { job, key, protection, rank: None }))
    }

    /// Whether to encrypt all that follows the proof of the key. A server and its clients must agree.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if it is to encrypt, and has no key.
    pub fn encrypt(mut self, is_on: bool) -> Result<Self> {
        if is_on {
            require_key(self.credentials().and_then(|credentials| credentials.key.as_ref()))?;
        }
        if let Some(credentials) = self.0.as_mut().filter(|it| it.key.is_some()) {
            credentials.protection = if is_on { Protection::Encryption } else { Protection::Key };
        }
        Ok(self)
    }

    /// Adds the client's rank, so that the server can tell the other ranks if this one is refused
    /// or disconnects.
    pub(crate) fn for_rank(mut self, rank: usize) -> Self {
        if let Some(credentials) = &mut self.0 {
            credentials.rank = u32::try_from(rank).ok();
        }
        self
    }

    pub(crate) fn credentials(&self) -> Option<&Credentials> {
        self.0.as_ref()
    }

    pub(crate) fn has_key(&self) -> bool {
        self.credentials().is_some_and(|credentials| credentials.key.is_some())
    }
}

/// What one side of the handshake knows: the hash of the job's id, the key, and a client's rank.
#[derive(Debug, Clone)]
pub(crate) struct Credentials {
    job: [u8; 32],
    key: Option<Key>,
    pub protection: Protection,
    rank: Option<u32>,
}

/// What a side demands of the other. A challenge has the server's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protection {
    None = 0,
    Key = 1,
    Encryption = 2,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AuthResult {
    Admitted,
    OtherJob,
    WrongKey,
}

impl Credentials {
    /// The challenge that the server sends first.
    pub fn challenge(&self, nonce: &Nonce) -> Vec<u8> {
        [&CHALLENGE_PREFIX[..], &[self.protection as u8], nonce].concat()
    }

    /// What the sender of `challenge` demands, or `None` if it is no challenge of ours.
    pub fn server_protection(challenge: &[u8]) -> Option<Protection> {
        let (&demand, nonce) = challenge.strip_prefix(CHALLENGE_PREFIX)?.split_first()?;
        let mut all = [Protection::None, Protection::Key, Protection::Encryption].into_iter();
        all.find(|&it| it as u8 == demand && nonce.len() == size_of::<Nonce>())
    }

    /// The client's proof for `challenge`.
    pub fn prove(&self, challenge: &[u8], nonce: &Nonce) -> Vec<u8> {
        let identity =
            [&self.job[..], &self.rank.unwrap_or(u32::MAX).to_le_bytes(), nonce].concat();
        [&identity[..], self.sign(b'c', challenge, &identity).as_bytes()].concat()
    }

    /// Checks a client's proof on the server. Returns the result, the rank that the client claims,
    /// and the reply to send; or `None` if the proof is malformed.
    pub fn verify_proof(
        &self,
        challenge: &[u8],
        proof: &[u8],
    ) -> Option<(AuthResult, Option<usize>, Vec<u8>)> {
        let (identity, signature) = proof.split_last_chunk::<32>()?;
        let (job, rest) = identity.split_first_chunk::<32>()?;
        let (rank, nonce) = rest.split_first_chunk::<4>()?;
        if nonce.len() != size_of::<Nonce>() {
            return None;
        }
        let rank = Some(u32::from_le_bytes(*rank) as usize).filter(|&rank| rank < MAX_WORLD);
        // `Hash` compares in constant time.
        let is_authentic = self.sign(b'c', challenge, identity) == *signature;
        Some(match (*job == self.job, is_authentic) {
            (false, _) => (AuthResult::OtherJob, rank, vec![b'J']),
            (true, false) => (AuthResult::WrongKey, rank, vec![b'K']),
            (true, true) => {
                (AuthResult::Admitted, rank, self.sign(b's', challenge, proof).as_bytes().to_vec())
            }
        })
    }

    /// Checks the server's reply on the client. Returns `None` unless it is a refusal, or proves
    /// that the server has the key too.
    pub fn verify_reply(&self, challenge: &[u8], proof: &[u8], reply: &[u8]) -> Option<AuthResult> {
        match reply {
            b"J" => Some(AuthResult::OtherJob),
            b"K" => Some(AuthResult::WrongKey),
            _ => (self.sign(b's', challenge, proof) == *reply).then_some(AuthResult::Admitted),
        }
    }

    /// Encrypts `stream`, on which `transcript` was the challenge and the proof.
    pub fn encrypt<S>(
        &self,
        stream: &mut Encryptable<S>,
        role: Role,
        transcript: &[u8],
    ) -> io::Result<()> {
        stream.encrypt(role, self.secret(), transcript)
    }

    fn secret(&self) -> &[u8] {
        self.key.as_ref().map_or(&[], Key::as_bytes)
    }

    fn sign(&self, side: u8, challenge: &[u8], message: &[u8]) -> blake3::Hash {
        let purpose = match self.protection {
            Protection::Encryption => "distworld encrypted store 1",
            _ => "distworld store 1",
        };
        let mut hasher = blake3::Hasher::new_keyed(&blake3::derive_key(purpose, self.secret()));
        hasher.update(&[side]).update(challenge).update(message).finalize()
    }
}
