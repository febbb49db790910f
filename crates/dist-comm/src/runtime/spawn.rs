//! What parents and the children that they spawn tell each other, to become known to one another.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::record::{self, OTHER_BUILD};
use super::{Group, Member};
use crate::control::{Command, Secret};
use crate::types::{Derived, ErrorKind, Result};

/// From the root to the children.
#[derive(Serialize, Deserialize)]
pub(crate) struct SpawnInfo {
    pub(super) secret: Secret,
    pub(super) beat: Duration,
    pub(super) parents: Vec<Arc<Member>>,
    root: usize,
}

/// From the children to every parent.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reply {
    beat: Duration,
    children: Vec<Arc<Member>>,
}

impl SpawnInfo {
    /// `parents` is the root's roster, on a node that listens.
    pub(crate) fn new(parents: &Group) -> Self {
        let (secret, beat) = parents.process.terms();
        Self { secret, beat, parents: parents.members.clone(), root: parents.rank }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        record::encode(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(bytes, "parents", |this: &Self| this.parents.get(this.root).map(|_| &this.parents))
    }

    /// The parent on whose host the children run.
    pub(super) fn root(&self) -> &Member {
        &self.parents[self.root]
    }

    /// The roster of both sides, for a child. Its join has admitted the parents already.
    pub(crate) fn accept(self, children: &Group) -> Group {
        let rank = self.parents.len() + children.rank;
        connect(children, rank, [&self.parents, &children.members], self.beat)
    }
}

impl Reply {
    pub(crate) fn new(children: &Group) -> Self {
        let (_, beat) = children.process.terms();
        Self { beat, children: children.members.clone() }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        record::encode(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        decode(bytes, "children", |this: &Self| this.children.first().map(|_| &this.children))
    }

    /// The roster of both sides, for a parent.
    pub(crate) fn admit(self, parents: &Group) -> Group {
        connect(parents, parents.rank, [&parents.members, &self.children], self.beat)
    }
}

fn decode<T: DeserializeOwned>(
    bytes: &[u8],
    from: &str,
    members: impl Fn(&T) -> Option<&Vec<Arc<Member>>>,
) -> Result<T> {
    let can_be_called = |value: &T| {
        members(value).is_some_and(|all| all.iter().all(|member| !member.addresses.is_empty()))
    };
    let refusal = || ErrorKind::Spawn { reason: format!("the {from} have {OTHER_BUILD}") }.into();
    record::decode(bytes).filter(can_be_called).ok_or_else(refusal)
}

fn connect(own: &Group, rank: usize, sides: [&[Arc<Member>]; 2], beat: Duration) -> Group {
    let context = sides[1][0].id.world_context().derive(Derived::WithParents, 0);
    let mut both = Group::new(Arc::clone(&own.process), context, rank, sides.concat());
    both.first_side_size = Some(sides[0].len());
    let (ring, guests) = (both.members.clone(), both.remote());
    own.process.tell_control(Command::Admit { ring, own_place: rank, guests, beat });
    both
}
