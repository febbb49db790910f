//! The nonblocking form of every call. A call either owns its buffers, or borrows them inside a scope
//! that waits for it. So leaking its request cannot leave a pointer to freed memory.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::caller::Caller;
use super::scope::ScopeState;
use super::{Communicator, Operator, Request, SharedBuffer, SourceFilter, TagFilter};
use crate::reduce::{Order, Plain};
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
    order: Order,
    site: Site,
    cancel: Arc<AtomicBool>,
}

impl Background {
    fn caller(&self) -> Caller<'_> {
        let Self { comm, order, site, cancel } = self;
        Caller { comm, order: *order, site, cancel: Some(cancel) }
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
        let (comm, order, site) =
            (Arc::clone(communicator.comm()), communicator.order, Location::caller());
        let operation = operation(Background { comm, order, site, cancel: Arc::clone(&cancel) });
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

    /// Starts [`Communicator::barrier`].
    #[track_caller]
    pub fn barrier(&self) -> Request<()> {
        start!(self, (), |caller| caller.barrier())
    }

    /// Starts [`Communicator::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        root: usize,
    ) -> Request<B> {
        start!(self, data, |caller| caller.broadcast(data.as_mut(), root))
    }

    /// Starts [`Communicator::all_reduce`].
    #[track_caller]
    pub fn all_reduce<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, data, |caller| caller.reduce(Kind::AllReduce, data.as_mut(), &op, None))
    }

    /// Starts [`Communicator::reduce`].
    #[track_caller]
    pub fn reduce<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
        root: usize,
    ) -> Request<B> {
        start!(self, data, |caller| caller.reduce(Kind::Reduce, data.as_mut(), &op, Some(root)))
    }

    /// Starts [`Communicator::scan`].
    #[track_caller]
    pub fn scan<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, data, |caller| caller.scan(data.as_mut(), &op, true))
    }

    /// Starts [`Communicator::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, data, |caller| caller.scan(data.as_mut(), &op, false))
    }

    /// Starts [`Communicator::reduce_scatter`].
    #[track_caller]
    pub fn reduce_scatter<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.reduce_scatter(
            input.as_ref(),
            None,
            output.as_mut(),
            &op
        ))
    }

    /// Starts [`Communicator::reduce_scatter_v`].
    #[track_caller]
    pub fn reduce_scatter_v<T: Plain, A, B>(
        &self,
        input: A,
        counts: &[usize],
        mut output: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(self, (input, output), |caller| caller.reduce_scatter(
            input.as_ref(),
            Some(&counts),
            output.as_mut(),
            &op
        ))
    }

    /// Starts [`Communicator::all_gather`].
    #[track_caller]
    pub fn all_gather<T: Plain, A, B>(&self, input: A, mut output: B) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.all_gather(
            input.as_ref(),
            output.as_mut(),
            None
        ))
    }

    /// Starts [`Communicator::all_gather_v`].
    #[track_caller]
    pub fn all_gather_v<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        counts: &[usize],
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(self, (input, output), |caller| caller.all_gather(
            input.as_ref(),
            output.as_mut(),
            Some(&counts)
        ))
    }

    /// Starts [`Communicator::gather`].
    #[track_caller]
    pub fn gather<T: Plain, A, B>(&self, input: A, mut output: B, root: usize) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.gather(
            input.as_ref(),
            output.as_mut(),
            None,
            root
        ))
    }

    /// Starts [`Communicator::gather_v`].
    #[track_caller]
    pub fn gather_v<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        counts: &[usize],
        root: usize,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(self, (input, output), |caller| caller.gather(
            input.as_ref(),
            output.as_mut(),
            Some(&counts),
            root
        ))
    }

    /// Starts [`Communicator::scatter`].
    #[track_caller]
    pub fn scatter<T: Plain, A, B>(&self, input: A, mut output: B, root: usize) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.scatter(
            input.as_ref(),
            None,
            output.as_mut(),
            root
        ))
    }

    /// Starts [`Communicator::scatter_v`].
    #[track_caller]
    pub fn scatter_v<T: Plain, A, B>(
        &self,
        input: A,
        counts: &[usize],
        mut output: B,
        root: usize,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(self, (input, output), |caller| caller.scatter(
            input.as_ref(),
            Some(&counts),
            output.as_mut(),
            root
        ))
    }

    /// Starts [`Communicator::all_to_all`].
    #[track_caller]
    pub fn all_to_all<T: Plain, A, B>(&self, input: A, mut output: B) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.all_to_all(
            input.as_ref(),
            output.as_mut(),
            None
        ))
    }

    /// Starts [`Communicator::all_to_all_v`].
    #[track_caller]
    pub fn all_to_all_v<T: Plain, A, B>(
        &self,
        input: A,
        input_counts: &[usize],
        mut output: B,
        output_counts: &[usize],
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        let (sends, receives) = (input_counts.to_vec(), output_counts.to_vec());
        start!(self, (input, output), |caller| caller.all_to_all(
            input.as_ref(),
            output.as_mut(),
            Some([&sends, &receives])
        ))
    }
}
