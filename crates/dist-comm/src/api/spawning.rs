//! How a communicator takes in a new world of children. Starting processes is another crate's job.
//!
//! 1. The root gives the children an invitation: the job's secret, and where the parents listen.
//! 2. The children join their own world with that secret, and reply with where they listen.
//! 3. Every parent admits the children. Only then are those released, so no call of theirs is turned away.
//! 4. Both sides form one communicator, and the parents agree on whether that worked.

use std::panic::Location;
use std::sync::Arc;
use std::time::Instant;

use dist_rdzv::{Exchange, MemoryStore, StoreExchange};

use super::caller::Caller;
use super::{Communicator, InterCommunicator};
use crate::runtime;
use crate::runtime::{MembershipGuard, Reply, SpawnInfo};
use crate::types::{Call, ErrorKind, Fingerprint, Group, Kind, Options, Result};

pub use crate::runtime::leave_all;
pub use crate::sys::at_exit;

/// The root's way to its children. An error is the text that every parent gets.
pub trait ChildLauncher {
    /// Starts the children, and gives them `invitation`.
    fn start(&mut self, invitation: &[u8]) -> Result<(), String>;
    /// Waits a moment for their reply.
    fn reply(&mut self) -> Result<Option<Vec<u8>>, String>;
    /// Lets them go on.
    fn release(&mut self) -> Result<(), String>;
}

/// The parents' side. Only the root's `nursery` is used. If it fails, `parents` stays usable.
///
/// A world of one has no sockets, so for the children's sake it joins another, with `options`.
#[track_caller]
pub fn accept(
    parents: &Communicator,
    root: usize,
    nursery: &mut dyn ChildLauncher,
    options: Options,
) -> Result<InterCommunicator> {
    let (caller, fingerprint) = (parents.caller(), Fingerprint::new(Kind::Spawn).root(root));
    let (call, deadline) =
        (Call { fingerprint, seq: 0, site: caller.site }, options.join_deadline());
    if let Err(reason) = caller.check_root(root) {
        return Err(parents.comm().refuse(fingerprint, caller.site, reason));
    }
    let talk = Talk { parents, caller, call, root };
    let (own, mut membership, mut listening) = (&parents.comm().group, parents.membership()?, None);
    if let Some(ring) = parents.comm().mlx_ring() {
        return Err(ring.call(parents.comm(), call).unsupported("spawn"));
    }
    if !own.process.is_listening() {
        let mut exchange = StoreExchange::new(MemoryStore::new(), 0, 1);
        let joined = runtime::join(&mut exchange, options, deadline, None)?;
        (listening, membership) = (Some(joined.0), joined.1);
    }
    let own = listening.as_ref().unwrap_or(own);

    talk.root_says(|| nursery.start(&SpawnInfo::new(own).encode()).map(|()| Vec::new()))?;
    // Many short calls, so that a slow child trips no operation timeout, and a parent's death is seen.
    let mut reply = Vec::new();
    while reply.is_empty() {
        reply = talk.root_says(|| nursery.reply().map(Option::unwrap_or_default))?;
    }
    let both = Reply::decode(&reply)?.admit(own);
    talk.root_says(|| Ok(Vec::new()))?;
    talk.root_says(|| nursery.release().map(|()| Vec::new()))?;
    let formed = connect(both, membership, call, deadline);

    let mut failed = vec![false; parents.size()];
    parents.block_on(caller.all_gather_as(fingerprint, &[formed.is_err()], &mut failed, None))?;
    if let Some(witness) = failed.iter().position(|&failed| failed) {
        let reason = formed.as_ref().err().map(|error| error.kind().to_string());
        Talk { root: witness, ..talk }.root_says(|| Err(reason.unwrap_or_default()))?;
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
    invitation: &[u8],
    reply: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<(Communicator, InterCommunicator)> {
    let (invitation, deadline) = (SpawnInfo::decode(invitation)?, options.join_deadline());
    let call = Call::unnumbered(Kind::Join, Location::caller());
    let (group, membership) = runtime::join(exchange, options, deadline, Some(&invitation))?;
    let limit = deadline.saturating_duration_since(Instant::now());
    let world = Communicator::form(group, Arc::clone(&membership), call, Some(limit))?;
    let own = &world.comm().group;
    reply(&Reply::new(own).encode())?;
    let parents = connect(invitation.accept(own), membership, call, deadline)?;
    Ok((world, parents))
}

fn connect(
    both: Group,
    membership: Arc<MembershipGuard>,
    call: Call,
    deadline: Instant,
) -> Result<InterCommunicator> {
    let limit = deadline.saturating_duration_since(Instant::now());
    // Both sides must make the same call, although one is in `spawn` and the other in `init`.
    let call = Call::unnumbered(Kind::Spawn, call.site);
    Communicator::form(both, membership, call, Some(limit)).map(InterCommunicator::new)
}

/// The parents' calls during one spawn.
struct Talk<'a> {
    parents: &'a Communicator,
    caller: Caller<'a>,
    call: Call,
    root: usize,
}

impl Talk<'_> {
    /// Runs `step` on the root, and gives every parent its result. It is a barrier too.
    fn root_says(&self, step: impl FnOnce() -> Result<Vec<u8>, String>) -> Result<Vec<u8>> {
        let Self { parents, caller, call, root } = *self;
        let said = if parents.rank() == root { step() } else { Ok(Vec::new()) };
        let is_error = said.is_err();
        let mut bytes = said.unwrap_or_else(String::into_bytes);
        bytes.push(is_error.into());
        parents.block_on(caller.broadcast_vec(Kind::Spawn, &mut bytes, root))?;
        if bytes.pop() == Some(0) {
            return Ok(bytes);
        }
        let reason = String::from_utf8_lossy(&bytes).into_owned();
        Err(parents.comm().error(ErrorKind::Spawn { reason }, Some(call)))
    }
}
