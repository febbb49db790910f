//! The nonblocking form of every call. A call either owns its buffers, or borrows them inside a scope
//! that waits for it. So leaking its request cannot leave a pointer to freed memory.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::communicator::Handle;
use super::request::{Background, ScopeTasks};
use super::scope::ScopeState;
use super::settings::Settings;
use super::{Communicator, Request, SharedBuffer};
use crate::link::ScopeId;
use crate::types::Result;

/// Starts calls that progress while the caller computes. Each takes its buffers, and its [`Request`]
/// gives them back. Otherwise they are the [`Communicator`]'s calls of the same names, and match them.
///
/// A buffer is anything that lends a slice and lives for `'env`: a `Vec` always, and a borrowed slice
/// inside a [`scope`](Communicator::scope).
pub struct Nonblocking<'env> {
    communicator: Communicator,
    pub(super) scope: Option<ScopeState>,
    invariant: PhantomData<fn(&'env ()) -> &'env ()>,
}

/// What a nonblocking call writes to: a `Vec`, a boxed slice, a [`SharedBuffer`], a mutable reference
/// to anything that lends a slice, or a type of your own.
///
/// An array is not accepted, since a forgotten `&mut` would have the call fill a copy:
///
/// ```compile_fail,E0277
/// # let world = dist_comm::Communicator::alone();
/// let sum = [1.0];
/// world.scope(|scope| Ok(drop(scope.all_reduce(sum, dist_comm::Op::Sum))));
/// ```
pub trait OutputBuffer<T>: AsMut<[T]> {}

impl<T> OutputBuffer<T> for Vec<T> {}
impl<T> OutputBuffer<T> for Box<[T]> {}
impl<T> OutputBuffer<T> for SharedBuffer<T> {}
impl<T, B: AsMut<[T]> + ?Sized> OutputBuffer<T> for &mut B {}

impl std::fmt::Debug for Nonblocking<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Nonblocking").field(&self.communicator).finish()
    }
}

/// Nonblocking calls.
impl Communicator {
    /// Starts calls on buffers that they own.
    ///
    /// ```
    /// # use dist_comm::Op;
    /// # let world = dist_comm::Communicator::alone();
    /// let request = world.nonblocking().all_reduce(vec![1.0f32; 1024], Op::Mean);
    /// // ... compute the next layer's gradient ...
    /// let gradient = request.wait()?;
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[inline]
    pub fn nonblocking(&self) -> Nonblocking<'static> {
        // SAFETY: the lifetime is `'static`.
        unsafe { Nonblocking::new(self.clone(), None) }
    }
}

/// Starts `$call` on a `Caller` named `$caller`. The request gives `$result`.
macro_rules! start {
    ($self:ident, $result:expr, |$caller:ident| $call:expr) => {
        $self.start(move |background| async move {
            let $caller = background.caller();
            $call.await?;
            Ok($result)
        })
    };
}

mod collectives;
mod lists;
mod messages;

impl<'env> Nonblocking<'env> {
    /// # Safety
    /// Either `'env` is `'static`, or the calls of `scope` are all over before it ends.
    #[inline]
    pub(super) unsafe fn new(communicator: Communicator, scope: Option<ScopeState>) -> Self {
        Self { communicator, scope, invariant: PhantomData }
    }

    /// Starts a collective.
    #[track_caller]
    fn start<R: Send + 'env, F>(
        &self,
        operation: impl FnOnce(Background) -> F + Send + 'env,
    ) -> Request<R>
    where
        F: Future<Output = Result<R>> + Send + 'env,
    {
        // SAFETY: the operation lives for `'env`, and the caller of `new` has promised that
        // the task is done by then.
        unsafe { Request::start(self, self.settings().site(), true, None, operation) }
    }

    /// Starts a task that takes no place among the collectives. A receive has a flag to `cancel` it.
    #[cold]
    #[track_caller]
    pub(super) fn start_unordered<R: Send + 'env, F>(
        &self,
        cancel: Option<Arc<AtomicBool>>,
        operation: impl FnOnce(Background) -> F + Send + 'env,
    ) -> Request<R>
    where
        F: Future<Output = Result<R>> + Send + 'env,
    {
        // SAFETY: as in `start`.
        unsafe { Request::start(self, self.settings().site(), false, cancel, operation) }
    }

    #[inline]
    pub(super) fn handle(&self) -> &Arc<Handle> {
        self.communicator.handle()
    }

    pub(super) fn settings(&self) -> Settings {
        self.communicator.settings
    }

    #[inline]
    pub(super) fn scope_id(&self) -> Option<&ScopeId> {
        self.scope.as_ref().map(|scope| &scope.id)
    }

    /// A forked child gets none, since its calls are over at once, and the scope may be its parent's.
    pub(super) fn scope_tasks(&self) -> Option<&Arc<ScopeTasks>> {
        let scope = self.scope.as_ref().filter(|_| !self.communicator.is_inherited());
        scope.map(|scope| scope.tasks.get_or_init(Arc::default))
    }
}
