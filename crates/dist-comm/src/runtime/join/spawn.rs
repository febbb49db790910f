//! What parents and the children that they spawn tell each other, to become members of one job.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::record::{self, OTHER_BUILD};
use crate::control::{Command, JoinParameters};
use crate::runtime::ProcessState;
use crate::types::{Derived, ErrorKind, Group, Member, Result};

/// From the parents' root to the children.
#[derive(Serialize, Deserialize)]
pub(crate) struct SpawnInfo {
    pub(super) parameters: JoinParameters,
    pub(super) members: Vec<Arc<Member>>,
    root: usize,
}

/// From the children to every parent.
#[derive(Serialize, Deserialize)]
pub(crate) struct SpawnReply {
    heartbeat: Duration,
    members: Vec<Arc<Member>>,
}

impl SpawnInfo {
    /// On the root, which has a control thread.
    pub(crate) fn encode(process: &ProcessState, parents: &Group) -> Vec<u8> {
        let (parameters, members) = (parameters(process).clone(), parents.members.clone());
        record::encode(&Self { parameters, members, root: parents.rank })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(bytes, "parents", |this: &Self| this.members.get(this.root).map(|_| &this.members))
    }

    /// The parent on whose host the children run.
    pub(super) fn root(&self) -> &Member {
        &self.members[self.root]
    }

    /// On a child: adds the parents, and returns the group of both sides.
    pub(crate) fn add_parents(self, process: &ProcessState, children: &Group) -> Group {
        let rank = self.members.len() + children.rank;
        add_side(process, rank, [&self.members, &children.members], self.parameters.heartbeat)
    }
}

impl SpawnReply {
    pub(crate) fn encode(process: &ProcessState, children: &Group) -> Vec<u8> {
        let (heartbeat, members) = (parameters(process).heartbeat, children.members.clone());
        record::encode(&Self { heartbeat, members })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(bytes, "children", |this: &Self| this.members.first().map(|_| &this.members))
    }

    /// On a parent: adds the children, and returns the group of both sides.
    pub(crate) fn add_children(self, process: &ProcessState, parents: &Group) -> Group {
        add_side(process, parents.rank, [&parents.members, &self.members], self.heartbeat)
    }
}

fn parameters(process: &ProcessState) -> &JoinParameters {
    process.control.parameters().expect("both sides of a spawn have a control thread")
}

/// `members` gives the record's members, if its other fields fit them.
fn decode<T: DeserializeOwned>(
    bytes: &[u8],
    from: &str,
    members: impl Fn(&T) -> Option<&Vec<Arc<Member>>>,
) -> Result<T> {
    let can_be_dialled = |value: &T| {
        members(value).is_some_and(|all| all.iter().all(|member| !member.addresses.is_empty()))
    };
    let refusal = || ErrorKind::Spawn { reason: format!("the {from} have {OTHER_BUILD}") }.into();
    record::decode(bytes).filter(can_be_dialled).ok_or_else(refusal)
}

/// Has the control thread watch the other side too. `sides` has the parents and the children.
fn add_side(
    process: &ProcessState,
    rank: usize,
    sides: [&[Arc<Member>]; 2],
    heartbeat: Duration,
) -> Group {
    let context = sides[1][0].id.world_context().derive(Derived::WithParents, 0);
    let mut both = Group::new(context, rank, sides.concat());
    both.first_side_size = Some(sides[0].len());
    let (ring, new) = (both.members.clone(), both.remote());
    process.control.send(Command::AddPeers {
        ring,
        own_index: rank,
        new,
        heartbeat,
        is_on_trial: false,
    });
    both
}
