//! How processes that start later reach a running job.
//!
//! *Newcomers* first form a world of their own, which is admitted whole or not at all. One rank on each
//! host of the job is a *listener*. It tells whoever proves the job's key the job's [`Terms`], and keeps
//! the request of a world of newcomers until a `grow` takes it and answers with a [`Ticket`].
//!
//! | File | Job |
//! |---|---|
//! | `channel` | The connection between the two, which is always encrypted |
//! | `listener` | A member's side: its thread, and the requests that wait |
//! | `dialler` | A newcomer's side: finding a listener, and waiting there |

mod channel;
mod dialler;
mod listener;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use dialler::Dialler;
use dist_env::{Backend, Endpoint, MAX_WORLD};
use dist_rdzv::dial::reserve_descriptors;
pub(crate) use listener::{Listener, MAX_CONNECTIONS, bind};
use serde::{Deserialize, Serialize};

use super::record;
use crate::control::{Command, JoinParameters};
use crate::runtime::ProcessState;
use crate::types::{Derived, ErrorKind, Group, Member, Options, ProcessId, Result};

/// A request that has waited this long is made again, at the next listener. So one whose listener is
/// stopped, cut off or outside the growing communicator does not wait in vain.
const RENEW_AFTER: Duration = Duration::from_secs(10);

/// What a newcomer sends first. With no `members` it only asks for the terms.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    members: Vec<Arc<Member>>,
    /// Of the secret with which they have formed their world.
    secret_check: u64,
}

/// All that a newcomer takes over from the job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(super) parameters: JoinParameters,
    /// Where the listener's own rank takes connections.
    addresses: Vec<SocketAddr>,
    job_id: String,
    seed: Option<u64>,
    backend: String,
    encrypts: bool,
    peer_timeout: Duration,
    op_timeout: Option<Duration>,
    port: u16,
}

/// The answer to a request, once the members are about to try the newcomers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub members: Vec<Arc<Member>>,
    /// How many further requests this `grow` takes, in which the newcomers then have a part.
    pub remaining: u64,
    pub max_size: usize,
}

impl Terms {
    fn of(process: &ProcessState, parameters: JoinParameters, port: u16) -> Self {
        let Options { seed, backend, encrypts, peer_timeout, op_timeout, .. } = process.options;
        let (addresses, job_id) = (process.me.addresses.clone(), process.options.job_id.clone());
        let backend = backend.to_string();
        Self {
            parameters,
            addresses,
            job_id,
            seed,
            backend,
            encrypts,
            peer_timeout,
            op_timeout,
            port,
        }
    }

    /// Whether the job's ranks listen on loopback alone, so that newcomers must too.
    pub(super) fn is_on_loopback(&self) -> bool {
        self.addresses.iter().all(|address| address.ip().is_loopback())
    }

    /// `own` with the job's settings. `encrypts` is what the newcomer was told, if anything.
    pub(crate) fn adopt(&self, own: Options, encrypts: Option<bool>) -> Result<Options, String> {
        if !own.job_id.is_empty() && own.job_id != self.job_id {
            let name = if self.job_id.is_empty() {
                "has no name".into()
            } else {
                format!("is {:?}", self.job_id)
            };
            return Err(format!("its job {name}, and DIST_JOB_ID asks for {:?}", own.job_id));
        }
        if encrypts.is_some_and(|is_on| is_on != self.encrypts) {
            let [theirs, ours] = if self.encrypts { ["on", "off"] } else { ["off", "on"] };
            return Err(format!("its job has DIST_ENCRYPT={theirs}, and this process {ours}"));
        }
        let Self { seed, encrypts, op_timeout, port, .. } = *self;
        let backend: Backend = self.backend.parse().map_err(|why| format!("{why}"))?;
        let host = if self.is_on_loopback() { "127.0.0.1" } else { "0.0.0.0" }.to_owned();
        let (job_id, listen) =
            (self.job_id.clone(), own.listen.clone().or(Some(Endpoint { host, port })));
        let options = Options { job_id, seed, backend, encrypts, op_timeout, listen, ..own };
        Ok(options.peer_timeout(self.peer_timeout))
    }
}

/// Whether `members`, which came from a peer, could be one side of a grow.
pub(super) fn can_be_dialled(members: &[Arc<Member>]) -> bool {
    (1..=MAX_WORLD).contains(&members.len()) && members.iter().all(|it| !it.addresses.is_empty())
}

/// The time in which members and newcomers find out whether they can work together. The control thread
/// watches the other side while this lives, and afterwards only if it was [passed](Self::pass).
pub(crate) struct Trial<'a> {
    process: &'a ProcessState,
    /// The first process of the other side.
    other_side: ProcessId,
    is_newcomer: bool,
    has_passed: bool,
}

impl<'a> Trial<'a> {
    /// `own` is this process's side, and `others` the other. Also returns the group of both.
    pub(crate) fn begin(
        process: &'a ProcessState,
        own: &Group,
        others: &[Arc<Member>],
        is_newcomer: bool,
    ) -> (Self, Group) {
        let [members, newcomers] =
            if is_newcomer { [others, &own.members] } else { [&own.members, others] };
        let (first, size) = (members.len(), members.len() + newcomers.len());
        let (rank, new) =
            if is_newcomer { (first + own.rank, 0..first) } else { (own.rank, first..size) };
        let context = newcomers[0].id.world_context().derive(Derived::Grow, 0);
        let both = Group::new(context, rank, [members, newcomers].concat());
        // Newcomers have taken the job's heartbeat.
        let (ring, heartbeat) = (both.members.clone(), Duration::MAX);
        reserve_descriptors(2 * size + MAX_CONNECTIONS);
        let is_on_trial = is_newcomer;
        process.control.send(Command::AddPeers {
            ring,
            own_index: rank,
            new,
            heartbeat,
            is_on_trial,
        });
        (Self { process, other_side: others[0].id, is_newcomer, has_passed: false }, both)
    }

    pub(crate) fn pass(mut self) {
        self.has_passed = true;
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        let Self { process, other_side, is_newcomer, has_passed } = *self;
        // A newcomer that has failed leaves, and keeps its connections so that the members hear of that.
        if has_passed || !is_newcomer {
            process.control.send(Command::EndTrial { other_side, has_passed });
        }
    }
}

/// For a broadcast: `None` is no bytes.
pub(crate) fn encode(value: Option<&impl Serialize>) -> Vec<u8> {
    value.map(record::encode).unwrap_or_default()
}

/// Reads what the listener's rank has passed on to the other members.
pub(crate) fn decode_newcomers(bytes: &[u8]) -> Option<Vec<Arc<Member>>> {
    record::decode::<Vec<_>>(bytes).filter(|members| can_be_dialled(members))
}

impl Ticket {
    /// Reads what the first newcomer has passed on to the others.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        record::decode::<Self>(bytes).filter(|ticket| can_be_dialled(&ticket.members))
    }
}

/// The error of a process that will not become a member.
pub(crate) fn not_admitted(reason: impl Into<String>) -> crate::types::Error {
    ErrorKind::NotAdmitted { reason: reason.into() }.into()
}
