//! Making new communicators from an old one. Each way comes down to a split: one small collective,
//! after which every rank forms its part by itself.

mod mesh;
mod subgroup;

pub use mesh::Mesh;

use bytemuck::{Pod, Zeroable};

use super::Communicator;
use super::caller::Caller;
use crate::runtime::{CommState, Lineage};
use crate::types::{Call, ContextId, Derived, Fingerprint, Kind, Result};

/// New communicators. These calls are collective. What they make has its own calls and messages, and
/// fails only for its own ranks.
impl Communicator {
    /// Groups the ranks that pass the same `colour`, ordered by `key` and then by rank. A rank that
    /// passes `None` gets none.
    #[track_caller]
    pub fn split(&self, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        let split = self.plan_split(self.caller(), Fingerprint::new(Kind::Split), colour, key)?;
        colour.map(|_| self.form_child(split)).transpose()
    }

    /// The same ranks in the same order, for another thread or a library to use.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        self.form_child(self.plan_duplicate()?)
    }

    #[track_caller]
    pub(crate) fn plan_duplicate(&self) -> Result<Split> {
        self.plan_split(self.caller(), Fingerprint::new(Kind::Duplicate), Some(0), 0)
    }

    /// The ranks of this host, in their present order.
    #[track_caller]
    pub fn split_by_host(&self) -> Result<Self> {
        let (fingerprint, colour) =
            (Fingerprint::new(Kind::SplitByHost), self.local_ranks().next());
        self.form_child(self.plan_split(self.caller(), fingerprint, colour, 0)?)
    }

    /// Gathers every rank's colour and key, and finds this rank's part.
    pub(super) fn plan_split(
        &self,
        caller: Caller<'_>,
        fingerprint: Fingerprint,
        colour: Option<usize>,
        key: usize,
    ) -> Result<Split> {
        let (comm, lineage) = (self.comm(), Lineage::Splits);
        let (number, open) = comm.begin_child(lineage);
        let own = Choice::new(colour, key, open);
        let context = comm.group.context.derive(Derived::Split(own.colour), number);
        let (child, mut all) = (colour.map(|_| context), vec![own; self.size()]);
        let gathered = self.block_on(caller.all_gather_as(fingerprint, &[own], &mut all, None));
        if let (Err(error), Some(child)) = (&gathered, child) {
            comm.withdraw(child, error.kind());
        }
        gathered?;
        comm.end_child(lineage, number, all.iter().fold(0, |open, it| open | it.open), child);
        let is_alike = |it: &Choice| (it.has_colour, it.colour) == (own.has_colour, own.colour);
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| is_alike(&all[rank])).collect();
        ranks.sort_by_key(|&rank| all[rank].key);
        Ok(Split { context, ranks, call: Call { fingerprint, seq: 0, site: caller.site } })
    }

    /// The child is returned even if it has failed already. Other ranks may have theirs, and can then
    /// shrink it together with this one.
    pub(super) fn form_child(&self, Split { ranks, context, .. }: Split) -> Result<Self> {
        let comm = self.comm();
        let membership =
            self.membership().inspect_err(|error| comm.withdraw(context, error.kind()))?;
        let child = CommState::form_locally(&comm.process, comm.group.select(context, &ranks));
        let mut child = Self::new(child, membership);
        child.settings.order = self.settings.order;
        Ok(child)
    }
}

/// What a rank tells the others in a split. It fits in the cache line that a round in shared memory
/// moves anyway.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Choice {
    has_colour: u64,
    colour: u64,
    key: u64,
    /// Which of the earlier children it has open.
    open: u64,
}

impl Choice {
    fn new(colour: Option<usize>, key: usize, open: u64) -> Self {
        let (has_colour, colour) = (colour.is_some().into(), colour.unwrap_or(0) as u64);
        Self { has_colour, colour, key: key as u64, open }
    }
}

/// This rank's part of a split.
pub(crate) struct Split {
    /// The ranks that chose its colour, in their new order.
    pub ranks: Vec<usize>,
    context: ContextId,
    pub call: Call,
}
