//! The nonblocking collectives.

use super::{Nonblocking, OutputBuffer};
#[cfg(doc)]
use crate::api::Communicator;
use crate::api::arguments::Division::{Counts, Even};
use crate::api::{Operator, Pattern, Request};
use crate::reduce::Plain;
use crate::types::Kind;

impl<'env> Nonblocking<'env> {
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
        start!(self, data, |caller| caller.reduce(Kind::AllReduce, None, data.as_mut(), &op, None))
    }

    /// Starts [`Communicator::reduce`].
    #[track_caller]
    pub fn reduce<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
        root: usize,
    ) -> Request<B> {
        start!(self, data, |caller| caller.reduce(
            Kind::Reduce,
            None,
            data.as_mut(),
            &op,
            Some(root)
        ))
    }

    /// Starts [`Communicator::scan`].
    #[track_caller]
    pub fn scan<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, data, |caller| caller.scan(None, data.as_mut(), &op, true))
    }

    /// Starts [`Communicator::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<B> {
        start!(self, data, |caller| caller.scan(None, data.as_mut(), &op, false))
    }

    /// Starts [`Communicator::all_reduce_into`].
    #[track_caller]
    pub fn all_reduce_into<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.reduce(
            Kind::AllReduce,
            Some(input.as_ref()),
            output.as_mut(),
            &op,
            None
        ))
    }

    /// Starts [`Communicator::reduce_into`].
    #[track_caller]
    pub fn reduce_into<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        op: impl Operator<T> + Send + 'env,
        root: usize,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.reduce(
            Kind::Reduce,
            Some(input.as_ref()),
            output.as_mut(),
            &op,
            Some(root)
        ))
    }

    /// Starts [`Communicator::scan_into`].
    #[track_caller]
    pub fn scan_into<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.scan(
            Some(input.as_ref()),
            output.as_mut(),
            &op,
            true
        ))
    }

    /// Starts [`Communicator::exclusive_scan_into`].
    #[track_caller]
    pub fn exclusive_scan_into<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        op: impl Operator<T> + Send + 'env,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        start!(self, (input, output), |caller| caller.scan(
            Some(input.as_ref()),
            output.as_mut(),
            &op,
            false
        ))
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
            Even,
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
            Counts(&counts),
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
            Even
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
            Counts(&counts)
        ))
    }

    /// Starts [`Communicator::all_gather_in_place`].
    #[track_caller]
    pub fn all_gather_in_place<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut data: B,
        counts: &[usize],
    ) -> Request<B> {
        let counts = counts.to_vec();
        start!(self, data, |caller| caller.all_gather_in_place(data.as_mut(), &counts))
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
            Even,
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
            Counts(&counts),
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
            Even,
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
            Counts(&counts),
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
            [Even; 2]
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
            [Counts(&sends), Counts(&receives)]
        ))
    }

    /// Starts [`Communicator::exchange`].
    #[track_caller]
    pub fn exchange<T: Plain, A, B>(
        &self,
        input: A,
        mut output: B,
        pattern: &Pattern,
    ) -> Request<(A, B)>
    where
        A: AsRef<[T]> + Send + 'env,
        B: OutputBuffer<T> + Send + 'env,
    {
        let pattern = pattern.clone();
        start!(self, (input, output), |caller| caller.exchange(
            input.as_ref(),
            output.as_mut(),
            &pattern
        ))
    }
}
