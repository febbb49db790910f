//! The blocking collectives.

use super::arguments::Division::{Counts, Even};
use super::arguments::{Buffer, check_same_length};
use super::operator::sealed::Resolved;
use super::{Communicator, Operator};
use crate::backend::{Collective, ReduceBuffers};
use crate::reduce::{Dtype, Op, Plain, Writable, bytes_of};
use crate::types::{ErrorKind, Fingerprint, Kind, Result};

/// Reductions. By default they follow [`Order::Tree`](crate::Order::Tree), so their bits depend on
/// the inputs alone.
impl Communicator {
    /// Replaces `data` on every rank with the element-wise reduction of all ranks' `data`.
    #[track_caller]
    pub fn all_reduce<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        let (fingerprint, reducer) = op.resolve(self.caller(), self.size()).in_place(
            Kind::AllReduce,
            data,
            self.settings.order,
        );
        let mut data = Writable::new(data);
        let work = reducer.map(|reducer| Collective::Reduce {
            data: data.bytes().into(),
            reducer,
            root: None,
        });
        self.comm().run_blocking(fingerprint, self.caller().terms(), work)
    }

    /// [`all_reduce`](Self::all_reduce) for a tensor whose element type is known only at run time.
    /// `bytes` need not be aligned. Ranks may mix the two forms.
    #[track_caller]
    pub fn all_reduce_bytes(&self, bytes: &mut [u8], dtype: Dtype, op: Op) -> Result<()> {
        let resolved = self.caller().built_in(dtype, op, self.size());
        let (fingerprint, reducer) = resolved.in_place(Kind::AllReduce, bytes, self.settings.order);
        let work =
            reducer.map(|reducer| Collective::Reduce { data: bytes.into(), reducer, root: None });
        self.comm().run_blocking(fingerprint, self.caller().terms(), work)
    }

    /// Replaces `data` on `root` with the reduction of all ranks' `data`. The others' stays as it is.
    #[track_caller]
    pub fn reduce<T: Plain>(
        &self,
        data: &mut [T],
        op: impl Operator<T>,
        root: usize,
    ) -> Result<()> {
        self.block_on(self.caller().reduce(Kind::Reduce, None, data, &op, Some(root)))
    }

    /// Reduces all ranks' `input`, and gives each rank its part of the result, in rank order.
    /// `input` is `size()` times as long as `output`.
    #[track_caller]
    pub fn reduce_scatter<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        self.block_on(self.caller().reduce_scatter(input, Even, output, &op))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in which rank `r` gets `counts[r]` elements.
    #[track_caller]
    pub fn reduce_scatter_v<T: Plain>(
        &self,
        input: &[T],
        counts: &[usize],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        self.block_on(self.caller().reduce_scatter(input, Counts(counts), output, &op))
    }

    /// Replaces `data` with the reduction over ranks 0 to this one. A mean is over those ranks.
    #[track_caller]
    pub fn scan<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        self.block_on(self.caller().scan(None, data, &op, true))
    }

    /// Replaces `data` with the reduction over the ranks below this one. Rank 0's stays as it is.
    #[track_caller]
    pub fn exclusive_scan<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        self.block_on(self.caller().scan(None, data, &op, false))
    }

    /// Replaces `right` with the element-wise reduction of `left` and `right`, with the bits that a
    /// reduction over two ranks would give. It involves no other rank.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let mut total = [10, 20];
    /// world.reduce_local(&[1, 2], &mut total, dist_comm::Op::Sum)?;
    /// assert_eq!(total, [11, 22]);
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the lengths differ, or the operator is not defined for the elements.
    pub fn reduce_local<T: Plain>(
        &self,
        left: &[T],
        right: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        let Resolved { element, reducer, .. } = op.resolve(self.caller(), 2);
        let operands = [
            Buffer::new("left operand", left, element),
            Buffer::new("right operand", right, element),
        ];
        let checked = operands.into_iter().try_for_each(Buffer::check_whole).and_then(|()| {
            match operands.map(|operand| operand.count) {
                [left, right] if left == right => reducer,
                [left, right] => Err(format!(
                    "the left operand has {left} elements, but the right one has {right}"
                )),
            }
        });
        let reducer = checked.map_err(ErrorKind::InvalidArgument)?;
        reducer.combine_into_right(bytes_of(left), Writable::new(right).bytes());
        Ok(())
    }

    /// Whether `flag` is true on any rank.
    #[track_caller]
    pub fn any(&self, flag: bool) -> Result<bool> {
        let mut flag = [flag];
        self.block_on(self.caller().reduce(Kind::Any, None, &mut flag, &Op::Max, None))
            .map(|()| flag[0])
    }

    /// Whether `flag` is true on every rank.
    #[track_caller]
    pub fn all(&self, flag: bool) -> Result<bool> {
        let mut flag = [flag];
        self.block_on(self.caller().reduce(Kind::All, None, &mut flag, &Op::Min, None))
            .map(|()| flag[0])
    }
}

/// Reductions that leave their input as it is. Each matches the call that works in place, and gives the
/// same bits. `output` is as long as `input`; on a rank that gets no result it is not used.
impl Communicator {
    /// [`all_reduce`](Self::all_reduce) from `input` to `output`.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let (mine, mut total) = ([1.5, 2.5], [0.0; 2]);
    /// world.all_reduce_into(&mine, &mut total, dist_comm::Op::Sum)?;
    /// # assert_eq!(total, mine);
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[track_caller]
    pub fn all_reduce_into<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        let resolved = op.resolve(self.caller(), self.size());
        let (fingerprint, reducer) = resolved.in_place(Kind::AllReduce, input, self.settings.order);
        let reducer = check_same_length(input, output).and(reducer);
        let mut output = Writable::new(output);
        let data = ReduceBuffers::new(Some(bytes_of(input)), output.bytes());
        let work = reducer.map(|reducer| Collective::Reduce { data, reducer, root: None });
        self.comm().run_blocking(fingerprint, self.caller().terms(), work)
    }

    /// [`reduce`](Self::reduce) from `input` to `output`.
    #[track_caller]
    pub fn reduce_into<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
        root: usize,
    ) -> Result<()> {
        self.block_on(self.caller().reduce(Kind::Reduce, Some(input), output, &op, Some(root)))
    }

    /// [`scan`](Self::scan) from `input` to `output`.
    #[track_caller]
    pub fn scan_into<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        self.block_on(self.caller().scan(Some(input), output, &op, true))
    }

    /// [`exclusive_scan`](Self::exclusive_scan) from `input` to `output`.
    #[track_caller]
    pub fn exclusive_scan_into<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        self.block_on(self.caller().scan(Some(input), output, &op, false))
    }
}

/// Collectives that only move data. Parts lie one after another, in rank order; for other
/// places see [`exchange`](Self::exchange).
impl Communicator {
    /// Returns once every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let fingerprint = Fingerprint::new(Kind::Barrier);
        self.comm().run_blocking(fingerprint, self.caller().terms(), Ok(Collective::Barrier))
    }

    /// Copies `root`'s `data` to every rank.
    #[track_caller]
    pub fn broadcast<T: Plain>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.block_on(self.caller().broadcast(data, root))
    }

    /// [`broadcast`](Self::broadcast) when only `root` knows the length. The others' `data` is replaced.
    #[track_caller]
    pub fn broadcast_vec<T: Plain>(&self, data: &mut Vec<T>, root: usize) -> Result<()> {
        let element = self.settings.element::<T>();
        self.block_on(self.caller().broadcast_vec_of(element, Kind::BroadcastVec, data, root))
    }

    /// Gives every rank all ranks' `input`. `output` is `size()` times as long.
    #[track_caller]
    pub fn all_gather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.block_on(self.caller().all_gather(input, output, Even))
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` gives `counts[r]` elements.
    #[track_caller]
    pub fn all_gather_v<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.block_on(self.caller().all_gather(input, output, Counts(counts)))
    }

    /// [`all_gather_v`](Self::all_gather_v) in which each rank's part is in its place in `data` already.
    /// Other ranks may make either call.
    #[doc(alias = "MPI_IN_PLACE")]
    #[track_caller]
    pub fn all_gather_in_place<T: Plain>(&self, data: &mut [T], counts: &[usize]) -> Result<()> {
        self.block_on(self.caller().all_gather_in_place(data, counts))
    }

    /// Gives `root` all ranks' `input`. Only the root's `output` is used.
    #[track_caller]
    pub fn gather<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.block_on(self.caller().gather(input, output, Even, root))
    }

    /// [`gather`](Self::gather) in which rank `r` gives `counts[r]` elements. Only the root's `counts` are used.
    #[track_caller]
    pub fn gather_v<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.block_on(self.caller().gather(input, output, Counts(counts), root))
    }

    /// Gives each rank its part of `root`'s `input`. Only the root's `input` is used.
    #[track_caller]
    pub fn scatter<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.block_on(self.caller().scatter(input, Even, output, root))
    }

    /// [`scatter`](Self::scatter) in which rank `r` gets `counts[r]` elements. Only the root's `counts` are used.
    #[track_caller]
    pub fn scatter_v<T: Plain>(
        &self,
        input: &[T],
        counts: &[usize],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        self.block_on(self.caller().scatter(input, Counts(counts), output, root))
    }

    /// Sends part `r` of `input` to rank `r`, and puts what rank `r` sends in part `r` of `output`.
    #[track_caller]
    pub fn all_to_all<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.block_on(self.caller().all_to_all(input, output, [Even; 2]))
    }

    /// [`all_to_all`](Self::all_to_all) with parts of any lengths. A count that differs between a
    /// sender and its receiver is a mismatch.
    #[track_caller]
    pub fn all_to_all_v<T: Plain>(
        &self,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        self.block_on(self.caller().all_to_all(
            input,
            output,
            [input_counts, output_counts].map(Counts),
        ))
    }
}
