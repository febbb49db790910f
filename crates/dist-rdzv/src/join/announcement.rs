//! Joining under a launcher that offers PMI or PMIx.
//!
//! Those carry only small values, one request at a time, and serve each process once. So they are used
//! for one thing: rank 0's *announcement*, which says where it serves a TCP store and with what secret.
//! The ranks meet in that store. Later joins derive another port from the same secret, which is kept
//! process-wide because the launcher's connection is.

use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dist_env::{Endpoint, Key, Meeting};

use crate::error::{Error, Result};
use crate::interfaces::Interfaces;
use crate::random::random_bytes;
use crate::stores::tcp::{Access, TcpServer};

/// What has become of this process's one use of PMI or PMIx.
enum PmiState {
    Unused,
    /// A join has begun to use it, and has not yet learnt how to rejoin.
    Claimed,
    Joined(RejoinInfo),
}

static PMI_STATE: Mutex<PmiState> = Mutex::new(PmiState::Unused);

fn state() -> MutexGuard<'static, PmiState> {
    PMI_STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How to join the same ranks again without PMI.
#[derive(Clone)]
pub(super) struct RejoinInfo {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
    /// The announcement's secret. `None` if the first join asked PMI only for the world's size.
    pub key: Option<Key>,
}

/// The first call claims this process's one use of PMI, and returns `None`. Later calls return how
/// to rejoin, or an error if the first join did not get far enough to learn that.
pub(super) fn claim_pmi() -> Result<Option<RejoinInfo>> {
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
pub(super) fn save(rejoin_info: RejoinInfo) {
    *state() = PmiState::Joined(rejoin_info);
}

/// It travels as its fields in order, with a space between them.
#[derive(Debug, PartialEq)]
pub(crate) struct Announcement {
    secret: String,
    pub port: u16,
    host_name: String,
    addresses: Vec<IpAddr>,
}

impl Announcement {
    /// Starts rank 0's store, which encrypts if it is given a `private_key`.
    pub(super) fn serve(is_one_host: bool, private_key: Option<&Key>) -> Result<(Self, TcpServer)> {
        // Even on one host, each rank may be in a container with a network of its own.
        let addresses = own_addresses()?;
        let host_name = match is_one_host {
            true => "localhost".into(),
            false => rustix::system::uname().nodename().to_string_lossy().replace(' ', "_"),
        };
        let host = if addresses.is_empty() { "localhost" } else { "::" }.into();
        let secret = hex::encode(random_bytes::<32>()?);
        let mut announcement = Self { secret, port: 0, host_name, addresses };
        let server =
            TcpServer::serve(&Endpoint { host, port: 0 }, announcement.access(private_key)?)?;
        announcement.port = server.local_addr().port();
        Ok((announcement, server))
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let addresses: String = self.addresses.iter().map(|it| format!(" {it}")).collect();
        format!("{} {} {}{addresses}", self.secret, self.port, self.host_name).into_bytes()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(bytes).ok()?.split(' ');
        Some(Self {
            secret: fields.next()?.into(),
            port: fields.next()?.parse().ok()?,
            host_name: fields.next()?.into(),
            addresses: fields.map(|field| field.parse().ok()).collect::<Option<_>>()?,
        })
    }

    /// The secret alone names this launch. If the ranks' own keys or job ids differ, forming the
    /// communicator says which. But the launcher has carried the secret in the clear, so encrypting
    /// takes a `private_key` too.
    pub(super) fn access(&self, private_key: Option<&Key>) -> Result<Access> {
        let key = [self.secret.as_bytes(), private_key.map_or(&[], Key::as_bytes)].concat();
        Access::job("", Some(Key::new(key))).encrypt(private_key.is_some())
    }

    /// Where to look for the store. An address that this host has too, as with container bridges, leads
    /// to this host, and so comes last, as loopback.
    pub(super) fn hosts(&self) -> Result<Vec<String>> {
        let own = own_addresses()?;
        let remote = self.addresses.iter().filter(|address| !own.contains(address));
        Ok(remote.map(IpAddr::to_string).chain(["localhost".into()]).collect())
    }

    pub(super) fn rejoin_info(&self, rank: usize, size: usize) -> RejoinInfo {
        let launch = hex::encode(blake3::derive_key("distworld reunion 1", self.secret.as_bytes()));
        let meeting = Meeting::derived(&self.host_name, launch, rank == 0);
        RejoinInfo { rank, size, meeting, key: Some(Key::new(&self.secret)) }
    }
}

fn own_addresses() -> Result<Vec<IpAddr>> {
    let interfaces = Interfaces::read().map_err(|it| Error::io("listing the interfaces", it))?;
    interfaces.offer(None, None).map_err(Error::Invalid)
}
