//! Who may use a store that we serve, and the *access handshake* in which both sides prove that
//! they belong to the job. Opens no socket.
//!
//! The client reads a reserved key, and a server that has credentials answers with a random
//! *challenge* (PyTorch's answers with nothing). The client sends a *proof*: its job, rank and
//! nonce, with a keyed hash of those and of the challenge. The server replies with a refusal, or
//! with a keyed hash of its own. The key never travels, and a recorded proof cannot be replayed
//! because each challenge is new.

use dist_env::{Key, MAX_WORLD};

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
        Self(Some(Credentials { job: *blake3::hash(id.as_bytes()).as_bytes(), key, rank: None }))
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
    rank: Option<u32>,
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
        [&CHALLENGE_PREFIX[..], &[u8::from(self.key.is_some())], nonce].concat()
    }

    /// Whether the sender of `challenge` has a key, or `None` if it is no challenge of ours.
    pub fn server_has_key(challenge: &[u8]) -> Option<bool> {
        let (&keyed, nonce) = challenge.strip_prefix(CHALLENGE_PREFIX)?.split_first()?;
        (nonce.len() == size_of::<Nonce>()).then_some(keyed != 0)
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

    fn sign(&self, side: u8, challenge: &[u8], message: &[u8]) -> blake3::Hash {
        let secret = self.key.as_ref().map_or(&[][..], Key::as_bytes);
        let mut hasher =
            blake3::Hasher::new_keyed(&blake3::derive_key("distworld store 1", secret));
        hasher.update(&[side]).update(challenge).update(message).finalize()
    }
}
