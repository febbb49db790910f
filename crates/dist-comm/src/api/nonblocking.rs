//! The nonblocking face of every call. A call owns its buffers or borrows them inside a scope, so
//! that forgetting its request is sound.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::caller::Caller;
use super::request::Scoped;
use super::{Communicator, Operator, Plain, Request, Status};
use crate::call::{Kind, Site};
use crate::error::Result;
use crate::group::Group;
use crate::lock;
use crate::options::Order;

/// Starts calls that progress while the caller computes. Each takes its buffers, and its [`Request`]
/// gives them back. Otherwise they are the [`Communicator`]'s calls of the same names, and match them.
///
/// A buffer is anything that lends a slice and lives for `'env`: a `Vec` always, and a borrowed slice
/// inside a [`scope`](Communicator::scope).
pub struct Nonblocking<'env> {
    communicator: Communicator,
    scoped: Option<Arc<Scoped>>,
    invariant: PhantomData<fn(&'env ()) -> &'env ()>,
}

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
        Nonblocking { communicator: self.clone(), scoped: None, invariant: PhantomData }
    }

    /// Starts calls on borrowed buffers, and returns when all of them are over. A panic in `work` fails
    /// the communicator, so that unwinding waits for no peer. An error from `work` cancels the receives
    /// that no message has matched, since their senders may be waiting for what it left undone.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let (right, left) = ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size());
    /// let (edge, mut halo) = ([1.0f64; 8], [0.0f64; 8]);
    /// world.scope(|scope| {
    ///     scope.recv(&mut halo, left, 0);
    ///     scope.send(&edge, right, 0);
    ///     // ... update the interior ...
    ///     Ok(())
    /// })?;
    /// # assert_eq!(halo, edge);
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// That of `work`, or else that of a call whose request was dropped.
    pub fn scope<'env, R>(&self, work: impl FnOnce(&Nonblocking<'env>) -> Result<R>) -> Result<R> {
        let scoped = Arc::new(Scoped::default());
        let scope = Nonblocking {
            communicator: self.clone(),
            scoped: Some(Arc::clone(&scoped)),
            invariant: PhantomData,
        };
        let result = {
            let _wait = WaitForAll(self, &scoped);
            work(&scope).inspect_err(|_| {
                let tasks = lock(&scoped.tasks);
                tasks.iter().for_each(|(_, cancel)| cancel.store(true, Ordering::Relaxed));
            })
        };
        let unclaimed = lock(&scoped.unclaimed).take();
        result.and_then(|value| unclaimed.map_or(Ok(value), Err))
    }
}

/// Ends a scope, however it is left.
struct WaitForAll<'a>(&'a Communicator, &'a Scoped);

impl Drop for WaitForAll<'_> {
    fn drop(&mut self) {
        let mut tasks = std::mem::take(&mut *lock(&self.1.tasks));
        tasks.retain(|(task, _)| !task.is_done());
        if std::thread::panicking() && !tasks.is_empty() {
            self.0.group().fail_by_panic();
        }
        tasks.iter().for_each(|(task, _)| self.0.block_on(task.finish()));
    }
}

/// What a task owns of its call.
struct Background {
    group: Arc<Group>,
    order: Order,
    site: Site,
    is_cancelled: Arc<AtomicBool>,
}

impl Background {
    fn caller(&self) -> Caller<'_> {
        Caller {
            group: &self.group,
            order: self.order,
            site: self.site,
            background: Some(&self.is_cancelled),
        }
    }
}

/// Starts `$call` on a `Caller` named `$caller`. The request gives `$result`.
macro_rules! start {
    ($self:ident, |$caller:ident| $call:expr, $result:expr) => {
        $self.start(true, |background| async move {
            let $caller = background.caller();
            $call.await?;
            Ok($result)
        })
    };
}

impl<'env> Nonblocking<'env> {
    #[track_caller]
    fn start<R: Send + 'env, F>(
        &self,
        is_owed: bool,
        operation: impl FnOnce(Background) -> F,
    ) -> Request<R>
    where
        F: Future<Output = Result<R>> + Send + 'env,
    {
        let (communicator, is_cancelled) = (&self.communicator, Arc::default());
        let (group, order, site) =
            (Arc::clone(communicator.group()), communicator.order, Location::caller());
        let operation =
            operation(Background { group, order, site, is_cancelled: Arc::clone(&is_cancelled) });
        // SAFETY: either `'env` is `'static`, or this is a scope, which waits for its tasks before `'env` ends.
        unsafe {
            Request::start(communicator, is_owed, self.scoped.clone(), is_cancelled, operation)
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
        start!(self, |caller| caller.send(data.as_ref(), dest, tag), data)
    }

    /// Starts [`Communicator::recv`].
    #[track_caller]
    pub fn recv<T: Plain, B: AsMut<[T]> + Send + 'env>(
        &self,
        mut buffer: B,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Request<(B, Status)> {
        let (source, tag) = (source.into(), tag.into());
        self.start(false, |background| async move {
            let status = background.caller().recv(buffer.as_mut(), source, tag).await?;
            Ok((buffer, status))
        })
    }

    /// Starts [`Communicator::recv_vec`].
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Request<(Vec<T>, Status)> {
        let (source, tag) = (source.into(), tag.into());
        self.start(
            false,
            |background| async move { background.caller().recv_vec(source, tag).await },
        )
    }

    /// Starts [`Communicator::barrier`].
    #[track_caller]
    pub fn barrier(&self) -> Request<()> {
        start!(self, |caller| caller.barrier(), ())
    }

    /// Starts [`Communicator::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Plain, B: AsMut<[T]> + Send + 'env>(
        &self,
        mut data: B,
        root: usize,
    ) -> Request<B> {
        start!(self, |caller| caller.broadcast(Kind::Broadcast, data.as_mut(), root), data)
    }

    /// Starts [`Communicator::all_reduce`].
    #[track_caller]
    pub fn all_reduce<T: Plain, B: AsMut<[T]> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, |caller| caller.reduce(Kind::AllReduce, data.as_mut(), &op, None), data)
    }

    /// Starts [`Communicator::reduce`].
    #[track_caller]
    pub fn reduce<T: Plain, B: AsMut<[T]> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
        root: usize,
    ) -> Request<B> {
        start!(self, |caller| caller.reduce(Kind::Reduce, data.as_mut(), &op, Some(root)), data)
    }

    /// Starts [`Communicator::scan`].
    #[track_caller]
    pub fn scan<T: Plain, B: AsMut<[T]> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, |caller| caller.scan(data.as_mut(), &op, true), data)
    }

    /// Starts [`Communicator::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan<T: Plain, B: AsMut<[T]> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, |caller| caller.scan(data.as_mut(), &op, false), data)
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
        B: AsMut<[T]> + Send + 'env,
    {
        start!(
            self,
            |caller| caller.reduce_scatter(input.as_ref(), None, output.as_mut(), &op),
            (input, output)
        )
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
        B: AsMut<[T]> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(
            self,
            |caller| caller.reduce_scatter(input.as_ref(), Some(&counts), output.as_mut(), &op),
            (input, output)
        )
    }

    /// Starts [`Communicator::all_gather`].
    #[track_caller]
    pub fn all_gather<T: Plain, A, B>(&self, input: A, mut output: B) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: AsMut<[T]> + Send + 'env,
    {
        start!(
            self,
            |caller| caller.all_gather(input.as_ref(), output.as_mut(), None),
            (input, output)
        )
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
        B: AsMut<[T]> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(
            self,
            |caller| caller.all_gather(input.as_ref(), output.as_mut(), Some(&counts)),
            (input, output)
        )
    }

    /// Starts [`Communicator::gather`].
    #[track_caller]
    pub fn gather<T: Plain, A, B>(&self, input: A, mut output: B, root: usize) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: AsMut<[T]> + Send + 'env,
    {
        start!(
            self,
            |caller| caller.gather(input.as_ref(), output.as_mut(), None, root),
            (input, output)
        )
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
        B: AsMut<[T]> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(
            self,
            |caller| caller.gather(input.as_ref(), output.as_mut(), Some(&counts), root),
            (input, output)
        )
    }

    /// Starts [`Communicator::scatter`].
    #[track_caller]
    pub fn scatter<T: Plain, A, B>(&self, input: A, mut output: B, root: usize) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: AsMut<[T]> + Send + 'env,
    {
        start!(
            self,
            |caller| caller.scatter(input.as_ref(), None, output.as_mut(), root),
            (input, output)
        )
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
        B: AsMut<[T]> + Send + 'env,
    {
        let counts = counts.to_vec();
        start!(
            self,
            |caller| caller.scatter(input.as_ref(), Some(&counts), output.as_mut(), root),
            (input, output)
        )
    }

    /// Starts [`Communicator::all_to_all`].
    #[track_caller]
    pub fn all_to_all<T: Plain, A, B>(&self, input: A, mut output: B) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: AsMut<[T]> + Send + 'env,
    {
        start!(
            self,
            |caller| caller.all_to_all(input.as_ref(), output.as_mut(), None),
            (input, output)
        )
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
        B: AsMut<[T]> + Send + 'env,
    {
        let (sends, receives) = (input_counts.to_vec(), output_counts.to_vec());
        start!(
            self,
            |caller| caller.all_to_all(input.as_ref(), output.as_mut(), Some([&sends, &receives])),
            (input, output)
        )
    }
}
