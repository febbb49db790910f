//! Lets ranks that met through PMI or PMIx meet again.
//!
//! Those serve a process once. So in the first round rank 0 also hands out its host's name and a
//! secret, from which later joins derive the port and the key of a TCP store. The record is
//! process-wide because the launcher's connection is.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use dist_env::{Key, Meeting};

use crate::error::{Error, Result};
use crate::exchange::{Exchange, check_value};
use crate::random::random_bytes;

enum Record {
    Unused,
    Spent,
    Met(Reunion),
}

static RECORD: Mutex<Record> = Mutex::new(Record::Unused);

fn record() -> MutexGuard<'static, Record> {
    RECORD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How to meet the same ranks again.
#[derive(Clone)]
pub(crate) struct Reunion {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
    /// The secret of the first meeting, if that was through PMI.
    pub key: Option<Key>,
}

/// Claims this process's one use of PMI with `None`, or says how to meet instead.
pub(crate) fn claim_pmi() -> Result<Option<Reunion>> {
    let mut record = record();
    match &*record {
        Record::Unused => *record = Record::Spent,
        Record::Met(reunion) => return Ok(Some(reunion.clone())),
        Record::Spent => {
            return Err(Error::Protocol(
                "this launcher's PMI serves a process once, and an earlier attempt to join used it \
                 up; set DIST_RENDEZVOUS to be able to try again"
                    .into(),
            ));
        }
    }
    Ok(None)
}

/// Records a world's size that was learned from PMI without meeting through it.
pub(crate) fn remember(reunion: Reunion) {
    *record() = Record::Met(reunion);
}

/// An exchange whose first round also arranges the reunion.
pub(crate) struct FirstMeeting<E> {
    inner: E,
    local_world: Option<usize>,
    arranged: bool,
}

impl<E: Exchange> FirstMeeting<E> {
    pub fn new(inner: E, local_world: Option<usize>) -> Self {
        Self { inner, local_world, arranged: false }
    }

    /// The secret, the length of the host's name, and the name.
    fn invitation(&self) -> Result<Vec<u8>> {
        let system = rustix::system::uname();
        let one_host = self.local_world == Some(self.size());
        let host = if one_host { b"localhost" } else { system.nodename().to_bytes() };
        let host = &host[..host.len().min(u8::MAX.into())];
        Ok([&random_bytes::<32>()?[..], &[host.len() as u8], host].concat())
    }

    /// Takes the invitation off the front of rank 0's value.
    fn accept(&self, value: &[u8]) -> Option<Vec<u8>> {
        let (secret, rest) = value.split_first_chunk::<32>()?;
        let (&length, rest) = rest.split_first()?;
        let (host, rest) = rest.split_at_checked(length.into())?;
        let launch = hex::encode(blake3::derive_key("distworld reunion 1", secret));
        let meeting = Meeting::derived(String::from_utf8_lossy(host), launch, self.rank() == 0);
        let key = Some(Key::new(secret));
        remember(Reunion { rank: self.rank(), size: self.size(), meeting, key });
        Some(rest.to_vec())
    }
}

impl<E: Exchange> Exchange for FirstMeeting<E> {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        check_value(value)?;
        if std::mem::replace(&mut self.arranged, true) {
            return self.inner.all_gather(value, deadline);
        }
        let invitation = if self.rank() == 0 { self.invitation()? } else { Vec::new() };
        let mut values = self.inner.all_gather(&[&invitation, value].concat(), deadline)?;
        let garbled = || Error::Protocol("the launcher garbled the value of rank 0".into());
        values[0] = self.accept(&values[0]).ok_or_else(garbled)?;
        Ok(values)
    }
}
