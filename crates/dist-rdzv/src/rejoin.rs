//! Lets ranks that joined through PMI or PMIx join again.
//!
//! Those services accept each process only once. So in the first round rank 0 also sends a *header*
//! with its host's name and a secret, from which later joins derive the port and the key of a TCP
//! store on that host. The state is process-wide because the launcher's connection is.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use dist_env::{Key, Meeting};

use crate::error::{Error, Result};
use crate::exchange::{Exchange, check_value};
use crate::random::random_bytes;

/// What has become of this process's one use of PMI or PMIx.
enum PmiState {
    Unused,
    /// A join has begun to use it, and has not finished its first round.
    Claimed,
    Joined(RejoinInfo),
}

static PMI_STATE: Mutex<PmiState> = Mutex::new(PmiState::Unused);

fn state() -> MutexGuard<'static, PmiState> {
    PMI_STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How to join the same ranks again without PMI.
#[derive(Clone)]
pub(crate) struct RejoinInfo {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
    /// The secret from rank 0's header. `None` if the first join asked PMI only for the world's
    /// size.
    pub key: Option<Key>,
}

/// The first call claims this process's one use of PMI, and returns `None`. Later calls return how
/// to rejoin, or an error if the first join did not get far enough to learn that.
pub(crate) fn claim_pmi() -> Result<Option<RejoinInfo>> {
    let mut state = state();
    match &*state {
        PmiState::Unused => *state = PmiState::Claimed,
        PmiState::Joined(rejoin_info) => return Ok(Some(rejoin_info.clone())),
        PmiState::Claimed => {
            return Err(Error::Protocol(
                "this launcher's PMI serves a process once, and an earlier attempt to join used it \
                 up; set DIST_RENDEZVOUS to be able to try again"
                    .into(),
            ));
        }
    }
    Ok(None)
}

/// Saves `rejoin_info` for this process's later joins.
pub(crate) fn save(rejoin_info: RejoinInfo) {
    *state() = PmiState::Joined(rejoin_info);
}

/// Wraps a PMI or PMIx exchange, and adds rank 0's header to its first round.
pub(crate) struct FirstExchange<E> {
    inner: E,
    local_world: Option<usize>,
    has_sent_header: bool,
}

impl<E: Exchange> FirstExchange<E> {
    pub fn new(inner: E, local_world: Option<usize>) -> Self {
        Self { inner, local_world, has_sent_header: false }
    }

    /// The header: a new secret, the length of the host's name, and the name.
    fn make_header(&self) -> Result<Vec<u8>> {
        let system = rustix::system::uname();
        let one_host = self.local_world == Some(self.size());
        let host = if one_host { b"localhost" } else { system.nodename().to_bytes() };
        let host = &host[..host.len().min(u8::MAX.into())];
        Ok([&random_bytes::<32>()?[..], &[host.len() as u8], host].concat())
    }

    /// Takes the header off the front of rank 0's value, saves how to rejoin, and returns the rest
    /// of the value.
    fn consume_header(&self, value: &[u8]) -> Option<Vec<u8>> {
        let (secret, rest) = value.split_first_chunk::<32>()?;
        let (&length, rest) = rest.split_first()?;
        let (host, rest) = rest.split_at_checked(length.into())?;
        let launch = hex::encode(blake3::derive_key("distworld reunion 1", secret));
        let meeting = Meeting::derived(String::from_utf8_lossy(host), launch, self.rank() == 0);
        let key = Some(Key::new(secret));
        save(RejoinInfo { rank: self.rank(), size: self.size(), meeting, key });
        Some(rest.to_vec())
    }
}

impl<E: Exchange> Exchange for FirstExchange<E> {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        check_value(value)?;
        if std::mem::replace(&mut self.has_sent_header, true) {
            return self.inner.all_gather(value, deadline);
        }
        let header = if self.rank() == 0 { self.make_header()? } else { Vec::new() };
        let mut values = self.inner.all_gather(&[&header, value].concat(), deadline)?;
        let garbled = || Error::Protocol("the launcher garbled the value of rank 0".into());
        values[0] = self.consume_header(&values[0]).ok_or_else(garbled)?;
        Ok(values)
    }
}
