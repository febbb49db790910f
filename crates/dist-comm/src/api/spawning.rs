//! How a communicator takes in a new world of children. Starting processes is another crate's job.
//!
//! 1. The root gives the children its spawn info: the job's secret, and where the parents listen.
//! 2. The children join their own world with that secret, and reply with where they listen.
//! 3. Every parent adds the children to its peers. Only then are the children released, so that no parent
//!    refuses a connection of theirs.
//! 4. Both sides form one communicator, and the parents agree on whether that worked.

use std::time::Instant;

use dist_rdzv::{Exchange, MemoryStore, StoreExchange};

use super::caller::Caller;
use super::{Communicator, InterCommunicator};
use crate::runtime::join::{self, Joined, Origin, SpawnInfo, SpawnReply};
use crate::types::{Call, ErrorKind, Fingerprint, Kind, Options, Result, Site};

pub use crate::runtime::leave_all;
pub use crate::sys::at_exit;

/// How the root starts its children and talks to them. An error is the text that every parent gets.
pub trait ChildLauncher {
    /// Starts the children, and gives them `spawn_info`.
    fn start(&mut self, spawn_info: &[u8]) -> Result<(), String>;
    /// Waits a moment for their reply.
    fn reply(&mut self) -> Result<Option<Vec<u8>>, String>;
    /// Lets them go on.
    fn release(&mut self) -> Result<(), String>;
}

/// The parents' side. Only the root's `launcher` is used. If it fails, `parents` stays usable.
///
/// A world of one has no sockets that children could connect to, so it first joins a second world of one
/// that has them, with `options`.
#[track_caller]
pub fn accept(
    parents: &Communicator,
    root: usize,
    launcher: &mut dyn ChildLauncher,
    options: Options,
) -> Result<InterCommunicator> {
    let (caller, fingerprint) = (parents.caller(), Fingerprint::new(Kind::Spawn).root(root));
    let (call, deadline) =
        (Call { fingerprint, seq: 0, site: caller.site }, options.join_deadline());
    caller.check_root(root).map_err(|reason| caller.refuse(fingerprint, reason))?;
    let (mut membership, mut rejoined) = (parents.membership()?, None);
    membership.0.protocol.admit(&call).map_err(|kind| caller.comm.refusal(kind, call))?;
    if membership.0.control.parameters().is_none() {
        let mut exchange = StoreExchange::new(MemoryStore::new(), 0, 1);
        let joined = join::join(&mut exchange, options, deadline, Origin::NewJob)?;
        (rejoined, membership) = (Some(joined.0), joined.1);
    }
    let (process, own) = (&membership.0, rejoined.as_ref().unwrap_or(parents.group()));

    let start = || launcher.start(&SpawnInfo::encode(process, own)).map(|()| Vec::new());
    run_on_root(caller, call, root, start)?;
    // The root polls in many short calls. One long one could trip the other parents' operation timeout,
    // and would keep the root from noticing a parent's death.
    let mut reply = Vec::new();
    while reply.is_empty() {
        reply =
            run_on_root(caller, call, root, || launcher.reply().map(Option::unwrap_or_default))?;
    }
    let both = SpawnReply::decode(&reply)?.add_children(process, own);
    run_on_root(caller, call, root, || Ok(Vec::new()))?;
    run_on_root(caller, call, root, || launcher.release().map(|()| Vec::new()))?;
    let formed = connect((both, membership), call.site, deadline);

    let mut failed = vec![false; parents.size()];
    parents.block_on(caller.all_gather_as(fingerprint, &[formed.is_err()], &mut failed, None))?;
    if let Some(first_failed) = failed.iter().position(|&failed| failed) {
        let reason = formed.as_ref().err().map(|error| error.kind().to_string());
        run_on_root(caller, call, first_failed, || Err(reason.unwrap_or_default()))?;
    }
    formed
}

/// The children's side. Returns their own world, and the way to their parents.
///
/// `reply` is given what rank 0 must pass to [`ChildLauncher::reply`], and waits for [`ChildLauncher::release`].
#[track_caller]
pub fn join(
    exchange: &mut dyn Exchange,
    options: Options,
    spawn_info: &[u8],
    reply: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<(Communicator, InterCommunicator)> {
    let (parents, deadline) = (SpawnInfo::decode(spawn_info)?, options.join_deadline());
    let call = Call::unnumbered(Kind::Join, Site::caller());
    let joined = join::join(exchange, options, deadline, Origin::Children(&parents))?;
    let (membership, limit) =
        (joined.1.clone(), deadline.saturating_duration_since(Instant::now()));
    let world = Communicator::form(joined, call, Some(limit))?;
    reply(&SpawnReply::encode(&membership.0, world.group()))?;
    let both = parents.add_parents(&membership.0, world.group());
    Ok((world, connect((both, membership), call.site, deadline)?))
}

fn connect(both: Joined, site: Site, deadline: Instant) -> Result<InterCommunicator> {
    let limit = deadline.saturating_duration_since(Instant::now());
    // Both sides must make the same call, although one is in `spawn` and the other in `init`.
    let call = Call::unnumbered(Kind::Spawn, site);
    Communicator::form(both, call, Some(limit)).map(InterCommunicator::new)
}

/// Runs `step` on `root`, and gives every parent its result. It is a barrier too.
fn run_on_root(
    caller: Caller<'_>,
    call: Call,
    root: usize,
    step: impl FnOnce() -> Result<Vec<u8>, String>,
) -> Result<Vec<u8>> {
    let result = if caller.rank() == root { step() } else { Ok(Vec::new()) };
    let is_error = result.is_err();
    let mut bytes = result.unwrap_or_else(String::into_bytes);
    bytes.push(is_error.into());
    caller.comm.block_on(caller.broadcast_vec(Kind::Spawn, &mut bytes, root))?;
    if bytes.pop() == Some(0) {
        return Ok(bytes);
    }
    let reason = String::from_utf8_lossy(&bytes).into_owned();
    Err(caller.comm.error(ErrorKind::Spawn { reason }, Some(call)))
}
