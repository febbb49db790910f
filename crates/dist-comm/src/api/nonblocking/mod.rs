//! The nonblocking form of every call. A call either owns its buffers, or borrows them inside a scope
//! that waits for it. So leaking its request cannot leave a pointer to freed memory.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::caller::Caller;
use super::scope::ScopeState;
use super::settings::Settings;
use super::{Communicator, Request, SharedBuffer, SourceFilter, TagFilter};
use crate::reduce::Plain;
use crate::runtime::CommState;
use crate::types::{Kind, Result, Site, Status};

/// Starts calls that progress while the caller computes. Each takes its buffers, and its [`Request`]
/// gives them back. Otherwise they are the [`Communicator`]'s calls of the same names, and match them.
///
/// A buffer is anything that lends a slice and lives for `'env`: a `Vec` always, and a borrowed slice
/// inside a [`scope`](Communicator::scope).
pub struct Nonblocking<'env> {
    communicator: Communicator,
    scope: Option<Arc<ScopeState>>,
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
    pub fn nonblocking(&self) -> Nonblocking<'static> {
        // SAFETY: the lifetime is `'static`.
        unsafe { Nonblocking::new(self, None) }
    }
}

/// What a task owns of its call.
struct Background {
    comm: Arc<CommState>,
    settings: Settings,
    site: Site,
    cancel: Arc<AtomicBool>,
}

impl Background {
    fn caller(&self) -> Caller<'_> {
        let Self { comm, settings, site, cancel } = self;
        Caller { comm, settings, site, cancel: Some(cancel) }
    }
}

/// Starts `$call` on a `Caller` named `$caller`. The request gives `$result`.
macro_rules! start {
    ($self:ident, $result:expr, |$caller:ident| $call:expr) => {
        $self.start(true, |background| async move {
            let $caller = background.caller();
            $call.await?;
            Ok($result)
        })
    };
}

mod collectives;

impl<'env> Nonblocking<'env> {
    /// # Safety
    /// Either `'env` is `'static`, or the tasks of `scope` are all done before it ends.
    pub(super) unsafe fn new(communicator: &Communicator, scope: Option<Arc<ScopeState>>) -> Self {
        Self { communicator: communicator.clone(), scope, invariant: PhantomData }
    }

    #[track_caller]
    fn start<R: Send + 'env, F>(
        &self,
        must_complete: bool,
        operation: impl FnOnce(Background) -> F,
    ) -> Request<R>
    where
        F: Future<Output = Result<R>> + Send + 'env,
    {
        let (communicator, cancel) = (&self.communicator, Arc::default());
        let (comm, settings, site) =
            (Arc::clone(communicator.comm()), communicator.settings, Location::caller());
        let operation = operation(Background { comm, settings, site, cancel: Arc::clone(&cancel) });
        // SAFETY: the operation lives for `'env`, and the caller of `new` has promised that
        // the task is done by then.
        unsafe {
            Request::start(communicator, must_complete, self.scope.clone(), cancel, operation)
        }
    }

    /// Starts [`Communicator::send`].
    #[track_caller]
    pub fn send<T: Plain, A: AsRef<[T]> + Send + 'env>(
        &self,
        data: A,
        dest: usize,
        tag: u32,
    ) -> Request<A> {
        start!(self, data, |caller| caller.comm.send(
            data.as_ref(),
            dest,
            tag,
            caller.call(Kind::Send)
        ))
    }

    /// Starts [`Communicator::recv`].
    #[track_caller]
    pub fn recv<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut buffer: B,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Request<(B, Status)> {
        let (source, tag) = (source.into(), tag.into());
        self.start(false, |background| async move {
            let caller = background.caller();
            let (spec, call) = (caller.recv_spec(source, tag), caller.call(Kind::Recv));
            let status = caller.comm.recv(buffer.as_mut(), spec, call).await?;
            Ok((buffer, status))
        })
    }

    /// Starts [`Communicator::recv_vec`].
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Request<(Vec<T>, Status)> {
        let (source, tag) = (source.into(), tag.into());
        self.start(false, |background| async move {
            let caller = background.caller();
            caller.comm.recv_vec(caller.recv_spec(source, tag), caller.call(Kind::Recv)).await
        })
    }
}
