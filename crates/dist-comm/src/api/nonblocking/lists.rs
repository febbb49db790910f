//! The collectives whose parts lie in a list of separate buffers, one for each rank.

use super::{Nonblocking, OutputBuffer};
#[cfg(doc)]
use crate::api::Communicator;
use crate::api::arguments::{Buffer, Checked, Division};
use crate::api::caller::Caller;
use crate::api::describe::fingerprint_of_counts;
use crate::api::operator::sealed::Resolved;
use crate::api::{Operator, Request};
use crate::backend::{Collective, Input, Output, Parts, Slices};
use crate::reduce::{Plain, Writable, bytes_of};
use crate::types::{ElementType, Fingerprint, Kind, Result};

/// Collectives on lists. A list has a buffer for each rank, of any length, and nothing is copied to
/// bring those together.
impl<'env> Nonblocking<'env> {
    /// Fills `outputs[r]` with rank `r`'s input. With no `input`, this rank's is in its place already.
    ///
    /// It matches [`Communicator::all_gather`] if all outputs are equally long, and otherwise
    /// [`Communicator::all_gather_v`].
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let outputs = vec![vec![0; 2]; world.size()];
    /// let (_, outputs) = world.nonblocking().all_gather_list(Some([7, 8]), outputs).wait()?;
    /// assert_eq!(outputs[world.rank()], [7, 8]);
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[track_caller]
    pub fn all_gather_list<T: Plain, A, B>(
        &self,
        input: Option<A>,
        mut outputs: Vec<B>,
    ) -> Request<(Option<A>, Vec<B>)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, outputs), |caller| caller
            .all_gather_list(input.as_ref().map(A::as_ref), writable(&mut outputs)))
    }

    /// Reduces all ranks' `inputs[r]` into the `output` of rank `r`.
    ///
    /// It matches [`Communicator::reduce_scatter`] if all inputs are equally long, and otherwise
    /// [`Communicator::reduce_scatter_v`].
    #[track_caller]
    pub fn reduce_scatter_list<T: Plain, A, B>(
        &self,
        inputs: Vec<A>,
        mut output: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<(Vec<A>, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (inputs, output), |caller| caller.reduce_scatter_list(
            readable(&inputs),
            output.as_mut(),
            &op
        ))
    }

    /// Fills the root's `outputs[r]` with rank `r`'s input. Only the root's list is used. It matches
    /// [`Communicator::gather_v`].
    #[track_caller]
    pub fn gather_list<T: Plain, A, B>(
        &self,
        input: A,
        mut outputs: Vec<B>,
        root: usize,
    ) -> Request<(A, Vec<B>)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, outputs), |caller| caller.exchange_lists(
            Route::Gather(root),
            vec![input.as_ref()],
            writable(&mut outputs)
        ))
    }

    /// Fills the output of rank `r` with the root's `inputs[r]`. Only the root's list is used. It matches
    /// [`Communicator::scatter_v`].
    #[track_caller]
    pub fn scatter_list<T: Plain, A, B>(
        &self,
        inputs: Vec<A>,
        mut output: B,
        root: usize,
    ) -> Request<(Vec<A>, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (inputs, output), |caller| caller.exchange_lists(
            Route::Scatter(root),
            readable(&inputs),
            vec![Writable::new(output.as_mut())]
        ))
    }

    /// Sends `inputs[r]` to rank `r`, and fills `outputs[r]` with what that rank sends. It matches
    /// [`Communicator::all_to_all_v`].
    #[track_caller]
    pub fn all_to_all_list<T: Plain, A, B>(
        &self,
        inputs: Vec<A>,
        mut outputs: Vec<B>,
    ) -> Request<(Vec<A>, Vec<B>)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (inputs, outputs), |caller| caller.exchange_lists(
            Route::AllToAll,
            readable(&inputs),
            writable(&mut outputs)
        ))
    }
}

fn readable<T>(list: &[impl AsRef<[T]>]) -> Vec<&[T]> {
    list.iter().map(AsRef::as_ref).collect()
}

fn writable<T: Plain>(list: &mut [impl AsMut<[T]>]) -> Vec<Writable<'_, T>> {
    list.iter_mut().map(|buffer| Writable::new(buffer.as_mut())).collect()
}

/// Who sends to whom. The rooted ones have a list on one side, and a single buffer on the other.
#[derive(Clone, Copy)]
enum Route {
    Gather(usize),
    Scatter(usize),
    AllToAll,
}

impl Caller<'_> {
    async fn all_gather_list<T: Plain>(
        self,
        input: Option<&[T]>,
        mut outputs: Vec<Writable<'_, T>>,
    ) -> Result<()> {
        let element = self.settings.element::<T>();
        let outputs = Vec::from_iter(outputs.iter_mut().map(Writable::bytes));
        let fingerprint = fingerprint_of([Kind::AllGather, Kind::AllGatherV], &outputs, element);
        let work = self.list("outputs", outputs, element).and_then(|(output, parts)| {
            let own = input.map(bytes_of);
            own.map_or(Ok(()), |own| self.check_own("input", own, &parts, element))?;
            Ok(Collective::AllGather { input: own.unwrap_or_default(), output, parts })
        });
        self.run(fingerprint, work).await
    }

    async fn reduce_scatter_list<T: Plain>(
        self,
        inputs: Vec<&[T]>,
        output: &mut [T],
        op: &impl Operator<T>,
    ) -> Result<()> {
        let Resolved { op, element, reducer } = op.resolve(self, self.size());
        let inputs = Vec::from_iter(inputs.into_iter().map(bytes_of));
        let kinds = [Kind::ReduceScatter, Kind::ReduceScatterV];
        let fingerprint = fingerprint_of(kinds, &inputs, element).op(op, self.settings.order);
        let mut output = Writable::new(output);
        let output = output.bytes();
        let work = self.list("inputs", inputs, element).and_then(|(input, parts)| {
            self.check_own("output", output, &parts, element)?;
            Ok(Collective::ReduceScatter { input, output, parts, reducer: reducer? })
        });
        self.run(fingerprint, work).await
    }

    async fn exchange_lists<T: Plain>(
        self,
        route: Route,
        inputs: Vec<&[T]>,
        mut outputs: Vec<Writable<'_, T>>,
    ) -> Result<()> {
        let element = self.settings.element::<T>();
        let (kind, [to, from]) = match route {
            Route::Gather(root) => (Kind::GatherV, [Some(root), None]),
            Route::Scatter(root) => (Kind::ScatterV, [None, Some(root)]),
            Route::AllToAll => (Kind::AllToAllV, [None, None]),
        };
        let root = to.or(from);
        let work = root.map_or(Ok(()), |root| self.check_root(root)).and_then(|()| {
            let inputs = Vec::from_iter(inputs.into_iter().map(bytes_of));
            let outputs = Vec::from_iter(outputs.iter_mut().map(Writable::bytes));
            let has_list = root.is_none_or(|root| root == self.rank());
            let (input, sends): (Input, _) = self.side("inputs", inputs, to, has_list, element)?;
            let (output, receives): (Output, _) =
                self.side("outputs", outputs, from, has_list, element)?;
            Ok(Collective::Exchange { input, sends, output, receives, longest: None })
        });
        self.run(Fingerprint::new(kind).element(element).root(root), work).await
    }

    /// One side of an exchange. With an `only_peer`, it is a single buffer for that rank.
    fn side<S: Bytes>(
        &self,
        name: &'static str,
        mut buffers: Vec<S>,
        only_peer: Option<usize>,
        has_list: bool,
        element: ElementType,
    ) -> Checked<(Slices<S>, Parts)> {
        match only_peer {
            Some(rank) => {
                let buffer = buffers.pop().unwrap_or_default();
                Buffer::new("buffer", &buffer, element).check_whole()?;
                let len = buffer.len();
                Ok((Slices::One(buffer), Parts::Only { rank, len }))
            }
            None if has_list => self.list(name, buffers, element),
            None => Ok((Slices::One(S::default()), Parts::NONE)),
        }
    }

    fn list<S: Bytes>(
        &self,
        name: &'static str,
        buffers: Vec<S>,
        element: ElementType,
    ) -> Checked<(Slices<S>, Parts)> {
        if buffers.len() != self.size() {
            return Err(format!("there are {} {name}, but {} ranks", buffers.len(), self.size()));
        }
        buffers.iter().try_for_each(|it| Buffer::new("buffer", it, element).check_whole())?;
        Ok(Slices::list(buffers.into_iter(), element.size))
    }

    fn check_own(
        &self,
        name: &'static str,
        own: &[u8],
        parts: &Parts,
        element: ElementType,
    ) -> Checked<()> {
        let (own, len) = (Buffer::new(name, own, element), parts.of(self.rank()).len());
        own.check_whole()?;
        own.check_count(len.checked_div(element.size).unwrap_or(own.count))
    }
}

trait Bytes: std::ops::Deref<Target = [u8]> + Default {}

impl Bytes for &[u8] {}
impl Bytes for &mut [u8] {}

fn fingerprint_of(kinds: [Kind; 2], list: &[impl Bytes], element: ElementType) -> Fingerprint {
    let count = |bytes: &[u8]| bytes.len().checked_div(element.size).unwrap_or(0);
    let counts = Vec::from_iter(list.iter().map(|it| count(it)));
    match counts[..] {
        [each, ..] if counts.iter().all(|&count| count == each) => {
            Fingerprint::new(kinds[0]).count(each).element(element)
        }
        _ => {
            let none = Buffer::new::<u8>("list", &[], element);
            fingerprint_of_counts(kinds, none, Division::Counts(&counts))
        }
    }
}
