//! Who may use a store that we serve, and how both sides prove it. Opens no socket.
//!
//! The client reads a reserved key, and a guarded server answers with a random challenge (PyTorch's
//! answers with nothing). The client sends its own nonce and a keyed hash of everything said so
//! far; the server replies with a verdict and a hash of its own. The key never travels, and a
//! recorded proof is worthless because each challenge is new.

use dist_env::{Key, MAX_WORLD};

/// Starts a challenge, and names the version of this handshake.
const GREETING: &[u8; 16] = b"distworld store1";

pub(crate) type Nonce = [u8; 32];

/// Whom a [`TcpServer`](crate::TcpServer) admits, and what a client presents to it.
#[derive(Debug, Clone)]
pub struct Access(Option<Guard>);

impl Access {
    /// The plain protocol, with no check. PyTorch's clients and servers speak only this.
    pub fn open() -> Self {
        Self(None)
    }

    /// Only processes that name the same job and, if there is a key, prove that they hold it.
    /// An empty key counts as none.
    pub fn job(id: &str, key: Option<Key>) -> Self {
        let key = key.filter(|key| !key.as_bytes().is_empty());
        Self(Some(Guard { job: *blake3::hash(id.as_bytes()).as_bytes(), key, rank: None }))
    }

    /// Says which rank is calling, so that the server can tell the others if it is turned away
    /// or hangs up.
    pub(crate) fn for_rank(mut self, rank: usize) -> Self {
        if let Some(guard) = &mut self.0 {
            guard.rank = u32::try_from(rank).ok();
        }
        self
    }

    pub(crate) fn guard(&self) -> Option<&Guard> {
        self.0.as_ref()
    }

    pub(crate) fn has_key(&self) -> bool {
        self.guard().is_some_and(|guard| guard.key.is_some())
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Guard {
    job: [u8; 32],
    key: Option<Key>,
    rank: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Admitted,
    OtherJob,
    WrongKey,
}

impl Guard {
    /// The server's opening.
    pub fn challenge(&self, nonce: &Nonce) -> Vec<u8> {
        [&GREETING[..], &[u8::from(self.key.is_some())], nonce].concat()
    }

    /// Whether the sender of `challenge` has a key, or `None` if it is no challenge of ours.
    pub fn server_has_key(challenge: &[u8]) -> Option<bool> {
        let (&keyed, nonce) = challenge.strip_prefix(GREETING)?.split_first()?;
        (nonce.len() == size_of::<Nonce>()).then_some(keyed != 0)
    }

    /// The client's answer.
    pub fn prove(&self, challenge: &[u8], nonce: &Nonce) -> Vec<u8> {
        let claim = [&self.job[..], &self.rank.unwrap_or(u32::MAX).to_le_bytes(), nonce].concat();
        [&claim[..], self.sign(b'c', challenge, &claim).as_bytes()].concat()
    }

    /// The server's verdict on a proof, the rank that the client claims, and the reply to send.
    pub fn judge(
        &self,
        challenge: &[u8],
        proof: &[u8],
    ) -> Option<(Verdict, Option<usize>, Vec<u8>)> {
        let (claim, signature) = proof.split_last_chunk::<32>()?;
        let (job, rest) = claim.split_first_chunk::<32>()?;
        let (rank, nonce) = rest.split_first_chunk::<4>()?;
        if nonce.len() != size_of::<Nonce>() {
            return None;
        }
        let rank = Some(u32::from_le_bytes(*rank) as usize).filter(|&rank| rank < MAX_WORLD);
        // `Hash` compares in constant time.
        let genuine = self.sign(b'c', challenge, claim) == *signature;
        Some(match (*job == self.job, genuine) {
            (false, _) => (Verdict::OtherJob, rank, vec![b'J']),
            (true, false) => (Verdict::WrongKey, rank, vec![b'K']),
            (true, true) => {
                (Verdict::Admitted, rank, self.sign(b's', challenge, proof).as_bytes().to_vec())
            }
        })
    }

    /// The client's reading of the reply. Being admitted counts only if the server has the key too.
    pub fn read_verdict(&self, challenge: &[u8], proof: &[u8], reply: &[u8]) -> Option<Verdict> {
        match reply {
            b"J" => Some(Verdict::OtherJob),
            b"K" => Some(Verdict::WrongKey),
            _ => (self.sign(b's', challenge, proof) == *reply).then_some(Verdict::Admitted),
        }
    }

    fn sign(&self, side: u8, challenge: &[u8], message: &[u8]) -> blake3::Hash {
        let secret = self.key.as_ref().map_or(&[][..], Key::as_bytes);
        let mut hasher =
            blake3::Hasher::new_keyed(&blake3::derive_key("distworld store 1", secret));
        hasher.update(&[side]).update(challenge).update(message).finalize()
    }
}
