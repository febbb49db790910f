//! Spares the receives of a scope most of the cost of dropping their requests.
//!
//! In a scope, a request is usually dropped as soon as it is made. Telling the links takes their lock, and
//! letting go of the communicator is an atomic operation, which together cost as much as posting does. So
//! the thread that runs the scope keeps the last such request here. Its next receive releases it under the
//! lock that it takes anyway, and reuses its reference to the communicator. The scope's end does the rest.
//!
//! A failure of the request reaches the communicator only once it is released, so the thread also releases
//! it before it parks.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use super::message::release;
use crate::api::communicator::Handle;
use crate::link::{RequestId, ScopeId};
use crate::progress::activity;

/// A dropped request that the links have not been told of. Its buffer needs no owner.
pub(in crate::api) type Dropped = (Arc<Handle>, RequestId);

/// The innermost scope that this thread runs.
pub(in crate::api) struct Innermost {
    /// The address of the scope's id, which only identifies it.
    scope: Cell<usize>,
    /// The address of its communicator's handle, and its number, once it has one.
    owner: Cell<(usize, u32)>,
}

thread_local! {
    static INNERMOST: Innermost = const { Innermost::new(0) };
    /// It is empty when the thread ends, and with no destructor it is cheaper to reach.
    static KEPT: ManuallyDrop<Cell<Option<Dropped>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

impl Innermost {
    const fn new(scope: usize) -> Self {
        Self { scope: Cell::new(scope), owner: Cell::new((0, 0)) }
    }

    /// This thread begins to run `scope`. Returns the scope around that one.
    #[inline]
    pub(in crate::api) fn enter(scope: &ScopeId) -> Self {
        release_kept();
        let outer = Self::new(ptr::from_ref(scope).addr());
        outer.swap();
        outer
    }

    /// Returns to the scope that `self` came from. The caller must release what this gives.
    #[inline]
    pub(in crate::api) fn leave(&self) -> Option<Dropped> {
        self.swap();
        take_kept()
    }

    #[inline]
    fn swap(&self) {
        INNERMOST.with(|it| {
            self.scope.set(it.scope.replace(self.scope.get()));
            self.owner.set(it.owner.replace(self.owner.get()));
        });
    }
}

#[inline]
fn take_kept() -> Option<Dropped> {
    KEPT.with(|kept| kept.take())
}

#[inline]
fn release_kept() {
    if let Some((handle, id)) = take_kept() {
        release::<()>(&handle, id, None, false);
    }
}

/// Precedes a receive in `scope`. The caller must release what this gives.
#[inline]
pub(super) fn take(scope: &ScopeId) -> Option<Dropped> {
    INNERMOST.with(|it| (it.scope.get() == ptr::from_ref(scope).addr()).then(take_kept)?)
}

/// Follows it. Returns the number by which [`keep`] knows the scope's requests, or 0.
#[inline]
pub(super) fn on_posted(scope: &ScopeId, handle: &Arc<Handle>) -> u16 {
    INNERMOST.with(|it| {
        if it.scope.get() == ptr::from_ref(scope).addr() {
            it.owner.set((Arc::as_ptr(handle).addr(), scope.get()));
        }
    });
    scope.get().try_into().unwrap_or(0)
}

/// Keeps a request of the scope `number`, if that is the one that this thread runs. Returns a request that
/// the caller must release itself: this one, or one that was kept before.
#[inline]
pub(super) fn keep(number: u16, request: Dropped) -> Option<Dropped> {
    if INNERMOST.with(|it| it.owner.get()) != (Arc::as_ptr(&request.0).addr(), number.into()) {
        return Some(request);
    }
    activity::defer(release_kept);
    KEPT.with(|kept| kept.replace(Some(request)))
}
