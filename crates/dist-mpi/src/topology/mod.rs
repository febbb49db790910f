//! Communicators, groups, and the processes in them.

mod cartesian;
mod communicator;
mod group;
pub(crate) mod processes;

use std::ffi::c_int;

pub(crate) use self::cartesian::Grid;
pub use self::cartesian::{CartesianCommunicator, CartesianLayout};
pub use self::communicator::{AnyCommunicator, Communicator};
pub use self::group::{Group, GroupRelation, SystemGroup, UserGroup};
use crate::environment::with_job;
use crate::handle::{AsHandle, Handle};
use crate::{check, natural};

/// This module's traits.
pub mod traits {
    pub use super::{AnyCommunicator, AsCommunicator, Communicator, Group};
}

/// A process's number in a group, from 0.
pub type Rank = c_int;
/// What orders the processes of a split.
pub type Key = c_int;

/// Belongs to a communicator.
pub trait AsCommunicator {
    /// The communicator's type.
    type Out: Communicator;

    /// The communicator.
    fn as_communicator(&self) -> &Self::Out;
}

/// A communicator of one group.
pub struct SimpleCommunicator(pub(crate) Handle);

impl SimpleCommunicator {
    /// All the processes that were started together.
    #[track_caller]
    pub fn world() -> Self {
        Self(with_job(|job| job.world.clone()))
    }

    /// This process alone.
    #[track_caller]
    pub fn self_comm() -> Self {
        Self(with_job(|job| job.alone.clone()))
    }

    /// How its processes are arranged.
    pub fn topology(&self) -> Topology {
        if self.0.grid.is_some() { Topology::Cartesian } else { Topology::Undefined }
    }

    /// The same communicator, with the type for its arrangement.
    pub fn into_topology(self) -> IntoTopology {
        match self.topology() {
            Topology::Cartesian => IntoTopology::Cartesian(CartesianCommunicator(self.0)),
            _ => IntoTopology::Undefined(self),
        }
    }
}

/// How a communicator's processes are arranged. No call makes a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// As a graph that all know.
    Graph,
    /// On a grid.
    Cartesian,
    /// As a graph of which each knows its own edges.
    DistributedGraph,
    /// In no way.
    Undefined,
}

/// A communicator with the type for its [`Topology`].
pub enum IntoTopology {
    /// It never occurs.
    Graph(GraphCommunicator),
    /// Its processes lie on a grid.
    Cartesian(CartesianCommunicator),
    /// It never occurs.
    DistributedGraph(DistributedGraphCommunicator),
    /// It has no arrangement.
    Undefined(SimpleCommunicator),
}

/// It has no calls, as in rsmpi.
#[derive(Debug)]
pub struct GraphCommunicator;

/// It has no calls, as in rsmpi.
#[derive(Debug)]
pub struct DistributedGraphCommunicator;

/// Two groups that talk to each other: parents, and the children that they spawned. A destination or a source
/// is a rank of the other side. It has no call with a root, no scan and no split.
pub struct InterCommunicator(pub(crate) Handle);

impl InterCommunicator {
    /// How many processes the other side has.
    pub fn remote_size(&self) -> Rank {
        self.target_size()
    }

    /// The other side's processes.
    #[track_caller]
    pub fn remote_group(&self) -> UserGroup {
        UserGroup(processes::of(&self.0.comm, self.0.remote.clone()))
    }

    /// One communicator of both sides. If they pass the same order, the parents come first.
    #[track_caller]
    pub fn merge(&self, merge_order: MergeOrder) -> SimpleCommunicator {
        let merged = check(self.0.comm.split(Some(0), merge_order as usize));
        SimpleCommunicator(Handle::new(merged.expect("it has a colour"), None))
    }
}

/// Where a side goes in a merge.
#[derive(Clone, Copy, Debug)]
pub enum MergeOrder {
    /// First.
    Low,
    /// Last.
    High,
}

/// Which part of a split a process joins.
#[derive(Clone, Copy, Debug)]
pub struct Color(Option<c_int>);

impl Color {
    /// None.
    pub fn undefined() -> Self {
        Self(None)
    }

    /// The part of this number, which must not be negative.
    #[track_caller]
    pub fn with_value(value: c_int) -> Self {
        natural("a colour", value);
        Self(Some(value))
    }
}

/// How two communicators compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommunicatorRelation {
    /// They are the same.
    Identical,
    /// They have the same processes in the same order.
    Congruent,
    /// They have the same processes in another order.
    Similar,
    /// They have different processes.
    Unequal,
}

/// One process of a communicator.
#[derive(Clone, Copy)]
pub struct Process<'a> {
    of: AnyProcess<'a>,
    rank: Rank,
}

impl Process<'_> {
    /// Its rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Whether it has this process's rank.
    pub fn is_self(&self) -> bool {
        self.of.rank() == self.rank
    }
}

/// Whichever process of a communicator sends first.
#[derive(Clone, Copy)]
pub struct AnyProcess<'a>(&'a Handle);

macro_rules! communicators {
    ($($type:ty),*) => {$(
        impl AsHandle for $type {
            #[inline]
            fn as_handle(&self) -> &Handle {
                std::borrow::Borrow::borrow(&self.0)
            }
        }

        impl Communicator for $type {}

        impl AsCommunicator for $type {
            type Out = Self;

            #[inline]
            fn as_communicator(&self) -> &Self {
                self
            }
        }
    )*};
}

communicators!(SimpleCommunicator, CartesianCommunicator, InterCommunicator, AnyProcess<'_>);

impl AsHandle for Process<'_> {
    #[inline]
    fn as_handle(&self) -> &Handle {
        self.of.0
    }
}

impl Communicator for Process<'_> {}

impl<'a> AsCommunicator for Process<'a> {
    type Out = AnyProcess<'a>;

    #[inline]
    fn as_communicator(&self) -> &AnyProcess<'a> {
        &self.of
    }
}
