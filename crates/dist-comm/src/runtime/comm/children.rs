//! What a communicator knows of the *children* that are made from it.
//!
//! A *lineage* is a series of calls that the same ranks make in the same order, so that they can number
//! the children alike with no message. In each call the ranks also tell each other which of the
//! lineage's last children they still have open. One that nobody has open needs no entry in the bounded
//! record of closed communicators.

use super::CommState;
use crate::control::{Command, Event};
use crate::link::Closing;
use crate::types::{Cause, ContextId, ErrorKind};
use crate::util::{IdMap, lock};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lineage {
    /// The calls that all ranks make: splits, duplicates, meshes and merges.
    Splits,
    /// The subgroups whose members and tag have this digest.
    Subgroups(u64),
}

pub(super) type Children = IdMap<Lineage, Series>;

#[derive(Default)]
pub(super) struct Series {
    calls: u64,
    /// This rank's children that some rank may have open, each with the number of its call.
    recent: Vec<(u64, ContextId)>,
}

/// The bit that stands for child `number` in the masks of call `now`; 0 if that child is too old.
fn bit(number: u64, now: u64) -> u64 {
    let age = now.wrapping_sub(number);
    if age < u64::BITS.into() { 1 << age } else { 0 }
}

impl CommState {
    /// Gives the number of a lineage's next call, and a mask of its children that are open on this rank.
    pub(crate) fn begin_child(&self, lineage: Lineage) -> (u64, u64) {
        let mut children = lock(&self.children);
        let series = children.entry(lineage).or_default();
        let (now, comms) = (series.calls, lock(&self.process.comms));
        series.calls += 1;
        let open = series.recent.iter().filter(|(_, context)| comms.contains_key(context));
        (now, open.fold(0, |mask, &(number, _)| mask | bit(number, now)))
    }

    /// For each lineage of subgroups, its digest and how many calls it has had. `None` beyond `most`.
    pub(super) fn meetings(&self, most: usize) -> Option<Vec<(u64, u64)>> {
        // `end_child` waits for the links while it has this lock.
        let children = self.children.try_lock().ok().filter(|children| children.len() <= most)?;
        let count = |(lineage, series): (&Lineage, &Series)| match *lineage {
            Lineage::Splits => None,
            Lineage::Subgroups(key) => Some((key, series.calls)),
        };
        Some(children.iter().filter_map(count).collect())
    }

    /// Ends call `now`, which gives this rank `child`. `open` is the union of all the ranks' masks.
    pub(crate) fn end_child(
        &self,
        lineage: Lineage,
        now: u64,
        open: u64,
        child: Option<ContextId>,
    ) {
        let mut children = lock(&self.children);
        let recent = &mut children.entry(lineage).or_default().recent;
        recent.retain(|&(number, context)| {
            let bit = bit(number, now);
            if bit & !open != 0 {
                lock(&self.process.control.closed).remove(&context);
                self.process.links.lock().retire(context);
            }
            bit & open != 0
        });
        recent.extend(child.map(|context| (now, context)));
    }

    /// This rank will never form `child`, because the call that makes it failed here with `error`. That
    /// call may have succeeded on other ranks, which would wait for this one, and may be sending to it.
    #[cold]
    pub(crate) fn withdraw(&self, child: ContextId, error: &ErrorKind) {
        let cause = Cause::withdrawal(&self.group, error);
        self.process.control.send(Command::Gossip(Event::Failed(child, cause)));
        self.process.with_links(|links| links.close(child, Closing::AfterFailure));
    }
}
