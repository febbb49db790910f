//! Counts the requests of each scope, so that its end can wait for those whose handles are gone.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Failure;
use crate::types::ProcessId;

/// A scope that waits for more peers than this makes progress on all links instead.
const MOST_PEERS: usize = 8;

/// A scope's number, which it gets with its first request. Until then it is 0. It changes only under the
/// links' lock.
#[derive(Default)]
pub(crate) struct ScopeId(AtomicU32);

impl ScopeId {
    #[inline]
    pub(crate) fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

/// What a request has in place of a scope's number, if it failed in a scope that has ended since.
pub(super) const ENDED: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Scope {
    /// The requests that are not over, or whose buffer's owner is yet to be dropped.
    pub pending: usize,
    /// Whom its requests wait for, unless it `needs_all_links`.
    pub peers: Vec<ProcessId>,
    pub needs_all_links: bool,
    /// The requests that have failed, and are still in the table.
    pub failed: usize,
    /// The first failure that nobody waited for.
    pub unclaimed: Option<Box<Failure>>,
    /// The wait at its end, once that has gone to sleep; 0 before.
    pub wait: u32,
}

#[derive(Default)]
pub(super) struct Scopes {
    /// A scope's number is one more than its index. One that has ended leaves its entry for the next.
    entries: Vec<Scope>,
    vacant: Vec<u32>,
}

impl Scopes {
    /// Counts a request with `peer`, or with any rank. Returns the scope's number.
    #[inline]
    pub(super) fn enter(&mut self, id: &ScopeId, peer: Option<ProcessId>) -> u32 {
        if id.get() == 0 {
            let number = self.vacant.pop().unwrap_or_else(|| {
                self.entries.push(Scope::default());
                self.entries.len() as u32
            });
            id.0.store(number, Ordering::Relaxed);
        }
        let scope = &mut self.entries[id.get() as usize - 1];
        scope.pending += 1;
        match peer {
            Some(peer) if scope.peers.contains(&peer) => {}
            Some(peer) if scope.peers.len() < MOST_PEERS => scope.peers.push(peer),
            _ => scope.needs_all_links = true,
        }
        id.get()
    }

    #[inline]
    pub(super) fn get(&mut self, number: u32) -> Option<&mut Scope> {
        self.entries.get_mut(number.checked_sub(1)? as usize)
    }

    pub(super) fn wait_of(&self, number: u32) -> u32 {
        number.checked_sub(1).and_then(|it| self.entries.get(it as usize)).map_or(0, |it| it.wait)
    }

    #[inline]
    pub(super) fn leave(&mut self, number: u32) {
        if let Some(scope) = self.get(number) {
            scope.pending -= 1;
        }
    }

    pub(super) fn on_failed(&mut self, number: u32) {
        if let Some(scope) = self.get(number) {
            scope.failed += 1;
        }
    }

    pub(super) fn on_failure_taken(&mut self, number: u32) {
        if let Some(scope) = self.get(number) {
            scope.failed -= 1;
        }
    }

    /// Keeps a failure for the end of its scope. Returns whether there is such a scope.
    pub(super) fn report(&mut self, number: u32, failure: &Failure) -> bool {
        let keep =
            |scope: &mut Scope| _ = scope.unclaimed.get_or_insert_with(|| failure.clone().into());
        self.get(number).map(keep).is_some()
    }

    /// Ends a scope. Returns how many failed requests it leaves in the table, and its unclaimed failure.
    #[inline]
    pub(super) fn remove(&mut self, number: u32) -> (usize, Option<Box<Failure>>) {
        let scope = &mut self.entries[number as usize - 1];
        scope.peers.clear();
        (scope.needs_all_links, scope.wait) = (false, 0);
        self.vacant.push(number);
        (std::mem::take(&mut scope.failed), scope.unclaimed.take())
    }
}
