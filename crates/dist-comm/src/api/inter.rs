//! Two groups that talk to each other: parents, and the children that they spawned.
//!
//! Underneath is one communicator of both sides, parents first. Only this file, and the way in which
//! errors name ranks, knows that it has two sides.

use std::fmt;
use std::ops::Range;

use super::{Communicator, Operator, SourceFilter, TagFilter};
use crate::backend::{Collective, Compound};
use crate::reduce::{Plain, Writable};
use crate::transport::TransportKind as Transport;
use crate::types::{ErrorKind, Fingerprint, Kind, NULL_PEER, Result, Status};

/// The other ranks of a root's side receive its broadcast too, and discard it. It goes in pieces of this
/// many bytes, so that they need no buffer of its whole length.
const BROADCAST_PIECE: usize = 4 << 20;

/// A local group and a remote one. Clones are cheap, and are the same intercommunicator.
///
/// A `dest` or `source` is a rank of the remote side, and errors call those "remote rank N".
/// Collectives need every rank of both sides. For all else, [`merge`](Self::merge) the sides.
#[derive(Clone)]
pub struct InterCommunicator {
    both: Communicator,
}

/// The rank that sends in a broadcast between two sides. Its own side names it as `Local`, and the
/// other as `Remote`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Root {
    /// A rank of this side.
    Local(usize),
    /// A rank of the other side.
    Remote(usize),
}

impl InterCommunicator {
    pub(super) fn new(both: Communicator) -> Self {
        Self { both }
    }

    /// This process's number on its own side.
    pub fn rank(&self) -> usize {
        self.both.rank() - self.local().start
    }

    /// The number of ranks on this side.
    pub fn size(&self) -> usize {
        self.local().len()
    }

    /// The number of ranks on the other side.
    pub fn remote_size(&self) -> usize {
        self.remote().len()
    }

    /// What carries the data of the two sides.
    pub fn transport(&self) -> Transport {
        self.both.transport()
    }

    /// See [`Communicator::health`].
    pub fn health(&self) -> Result<()> {
        self.both.health()
    }

    /// See [`Communicator::send`].
    #[track_caller]
    pub fn send<T: Plain>(&self, data: &[T], dest: usize, tag: u32) -> Result<()> {
        self.both.send(data, self.address(Kind::Send, dest)?, tag)
    }

    /// See [`Communicator::recv`].
    #[track_caller]
    pub fn recv<T: Plain>(
        &self,
        buffer: &mut [T],
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        Ok(self.status(self.both.recv(buffer, self.source(Kind::Recv, source.into())?, tag)?))
    }

    /// See [`Communicator::recv_vec`].
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<(Vec<T>, Status)> {
        let (data, status) = self.both.recv_vec(self.source(Kind::Recv, source.into())?, tag)?;
        Ok((data, self.status(status)))
    }

    /// See [`Communicator::probe`].
    #[track_caller]
    pub fn probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Status> {
        Ok(self.status(self.both.probe(self.source(Kind::Probe, source.into())?, tag)?))
    }

    /// See [`Communicator::try_probe`].
    #[track_caller]
    pub fn try_probe(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Option<Status>> {
        let status = self.both.try_probe(self.source(Kind::Probe, source.into())?, tag)?;
        Ok(status.map(|status| self.status(status)))
    }

    /// Returns once every rank of both sides has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.both.barrier()
    }

    /// Copies `root`'s `data` to every rank of the other side. The other ranks of the root's side take
    /// part too, but their `data` is not used, and may be empty.
    #[track_caller]
    pub fn broadcast<T: Plain>(&self, data: &mut [T], root: Root) -> Result<()> {
        let (both, caller) = (&self.both, self.both.caller());
        let (side, name, number) = match root {
            Root::Local(number) => (self.local(), "local", number),
            Root::Remote(number) => (self.remote(), "remote", number),
        };
        let Some(root) = side.clone().nth(number) else {
            let reason = format!("there is no {name} rank {number} on a side of {}", side.len());
            return Err(caller.refuse(Fingerprint::of::<T>(Kind::Broadcast), reason));
        };
        let run = |fingerprint: Fingerprint, data: &mut [u8]| {
            let work = Ok(Collective::Broadcast { data, root });
            both.block_on(caller.run(fingerprint.root(root), work))
        };
        let mut roots_count = data.len();
        run(Fingerprint::of::<T>(Kind::Broadcast), bytemuck::bytes_of_mut(&mut roots_count))?;
        let is_bystander = both.rank() != root && side.contains(&both.rank());
        let count = if is_bystander { roots_count } else { data.len() };
        let (len, mut data, mut dropped) =
            (count.saturating_mul(size_of::<T>()), Writable::new(data), Vec::new());
        for start in (0..len.max(1)).step_by(BROADCAST_PIECE) {
            let piece = start..len.min(start + BROADCAST_PIECE);
            let place = if is_bystander {
                dropped.resize(piece.len(), 0);
                &mut dropped[..]
            } else {
                &mut data.bytes()[piece]
            };
            run(Fingerprint::of::<T>(Kind::Broadcast).count(count), place)?;
        }
        Ok(())
    }

    /// Replaces `data` on every rank with the reduction of the *other* side's `data`, by the pairwise
    /// tree on that side's ranks.
    #[track_caller]
    pub fn all_reduce<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        let (both, caller) = (&self.both, self.both.caller());
        let [first, second] = both.group().sides().map(|side| op.resolve(caller, side.len()));
        let (fingerprint, first) = first.in_place(Kind::AllReduce, data, both.settings.order);
        let mut data = Writable::new(data);
        let (data, reducers) = (data.bytes(), first.and_then(|first| Ok([first, second.reducer?])));
        let work = reducers
            .map(|reducers| Collective::Compound(Box::new(Compound::Across { data, reducers })));
        both.block_on(caller.run(fingerprint, work))
    }

    /// One communicator of both sides, each in its own order. The side that passes `true` is ranked
    /// last; if both pass the same, the children are. This intercommunicator stays usable.
    #[track_caller]
    pub fn merge(&self, is_last: bool) -> Result<Communicator> {
        let (both, fingerprint) = (&self.both, Fingerprint::new(Kind::Merge));
        let split = both.plan_split(both.caller(), fingerprint, Some(0), is_last.into())?;
        // The ranks are sorted by their flags, which keeps a side together only if its ranks agree.
        let side = |rank: &usize| self.local().contains(rank);
        if split.ranks.chunk_by(|left, right| side(left) == side(right)).count() > 2 {
            let reason = "the ranks of one side passed different flags to merge".to_owned();
            return Err(both.comm().error(ErrorKind::InvalidArgument(reason), Some(split.call)));
        }
        both.form_child(split)
    }

    /// Waits until both sides have called it, and closes the intercommunicator. From then on a failure
    /// of one side is nothing to the other, unless they have merged. It is closed after an error too.
    #[track_caller]
    pub fn disconnect(&self) -> Result<()> {
        let (both, fingerprint) = (&self.both, Fingerprint::new(Kind::Disconnect));
        let caller = both.caller();
        let barrier = || both.block_on(caller.run(fingerprint, Ok(Collective::Barrier)));
        // No rank leaves the second barrier before all have left the first. So a rank that crashes right
        // after this call can fail only a peer's second barrier, whose result is ignored.
        let result = barrier().inspect(|()| drop(barrier()));
        both.close();
        result
    }

    /// Whether it has been disconnected.
    pub fn is_disconnected(&self) -> bool {
        self.both.is_closed()
    }

    fn local(&self) -> Range<usize> {
        self.both.group().local()
    }

    fn remote(&self) -> Range<usize> {
        self.both.group().remote()
    }

    #[track_caller]
    fn address(&self, kind: Kind, rank: usize) -> Result<usize> {
        let call = self.both.caller().call(kind);
        self.remote().nth(rank).or((rank == NULL_PEER).then_some(rank)).ok_or_else(|| {
            let reason =
                format!("there is no remote rank {rank} on a side of {}", self.remote_size());
            self.both.comm().error(ErrorKind::InvalidArgument(reason), Some(call))
        })
    }

    #[track_caller]
    fn source(&self, kind: Kind, source: SourceFilter) -> Result<SourceFilter> {
        let Some(rank) = source.0 else { return Ok(source) };
        self.address(kind, rank).map(SourceFilter::from)
    }

    fn status(&self, status: Status) -> Status {
        let first = if status.source == NULL_PEER { 0 } else { self.remote().start };
        Status { source: status.source.saturating_sub(first), ..status }
    }
}

impl fmt::Debug for InterCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InterCommunicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("remote_size", &self.remote_size())
            .finish()
    }
}
