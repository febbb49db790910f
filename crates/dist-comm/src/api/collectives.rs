//! The blocking collectives.

use super::operator::sealed::Resolved;
use super::{Communicator, Operator};
use crate::backend::Collective;
use crate::reduce::{Dtype, Op, Plain, Writable};
use crate::types::{Fingerprint, Kind, Result};

/// Reductions. By default they follow [`Order::Tree`](crate::Order::Tree), so their bits depend on
/// the inputs alone.
impl Communicator {
    /// Replaces `data` on every rank with the element-wise reduction of all ranks' `data`.
    #[track_caller]
    pub fn all_reduce<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        let Resolved { op, reducer } = op.resolve(self.caller(), self.size());
        let fingerprint =
            Fingerprint::of::<T>(Kind::AllReduce).count(data.len()).op(op, self.settings.order);
        let mut data = Writable::new(data);
        let work =
            reducer.map(|reducer| Collective::Reduce { data: data.bytes(), reducer, root: None });
        self.comm().run_blocking(fingerprint, self.caller().terms(), work)
    }

    /// [`all_reduce`](Self::all_reduce) for a tensor whose element type is known only at run time.
    /// `bytes` need not be aligned. Ranks may mix the two forms.
    #[track_caller]
    pub fn all_reduce_bytes(&self, bytes: &mut [u8], dtype: Dtype, op: Op) -> Result<()> {
        let Resolved { op, mut reducer } = self.caller().built_in(dtype, op, self.size());
        let fingerprint = Fingerprint::new(Kind::AllReduce).element(dtype.into());
        let fingerprint = fingerprint.count(bytes.len() / dtype.size()).op(op, self.settings.order);
        if !bytes.len().is_multiple_of(dtype.size()) {
            reducer = Err(format!("{} bytes are no whole number of {dtype} elements", bytes.len()));
        }
        let work = reducer.map(|reducer| Collective::Reduce { data: bytes, reducer, root: None });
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
        self.block_on(self.caller().reduce(Kind::Reduce, data, &op, Some(root)))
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
        self.block_on(self.caller().reduce_scatter(input, None, output, &op))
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
        self.block_on(self.caller().reduce_scatter(input, Some(counts), output, &op))
    }

    /// Replaces `data` with the reduction over ranks 0 to this one. A mean is over those ranks.
    #[track_caller]
    pub fn scan<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        self.block_on(self.caller().scan(data, &op, true))
    }

    /// Replaces `data` with the reduction over the ranks below this one. Rank 0's stays as it is.
    #[track_caller]
    pub fn exclusive_scan<T: Plain>(&self, data: &mut [T], op: impl Operator<T>) -> Result<()> {
        self.block_on(self.caller().scan(data, &op, false))
    }

    /// Whether `flag` is true on any rank.
    #[track_caller]
    pub fn any(&self, flag: bool) -> Result<bool> {
        let mut flag = [flag];
        self.block_on(self.caller().reduce(Kind::Any, &mut flag, &Op::Max, None)).map(|()| flag[0])
    }

    /// Whether `flag` is true on every rank.
    #[track_caller]
    pub fn all(&self, flag: bool) -> Result<bool> {
        let mut flag = [flag];
        self.block_on(self.caller().reduce(Kind::All, &mut flag, &Op::Min, None)).map(|()| flag[0])
    }
}

/// Collectives that only move data. Parts lie one after another, in rank order.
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
        self.block_on(self.caller().broadcast_vec(Kind::BroadcastVec, data, root))
    }

    /// Gives every rank all ranks' `input`. `output` is `size()` times as long.
    #[track_caller]
    pub fn all_gather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.block_on(self.caller().all_gather(input, output, None))
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` gives `counts[r]` elements.
    #[track_caller]
    pub fn all_gather_v<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.block_on(self.caller().all_gather(input, output, Some(counts)))
    }

    /// Gives `root` all ranks' `input`. Only the root's `output` is used.
    #[track_caller]
    pub fn gather<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.block_on(self.caller().gather(input, output, None, root))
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
        self.block_on(self.caller().gather(input, output, Some(counts), root))
    }

    /// Gives each rank its part of `root`'s `input`. Only the root's `input` is used.
    #[track_caller]
    pub fn scatter<T: Plain>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.block_on(self.caller().scatter(input, None, output, root))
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
        self.block_on(self.caller().scatter(input, Some(counts), output, root))
    }

    /// Sends part `r` of `input` to rank `r`, and puts what rank `r` sends in part `r` of `output`.
    #[track_caller]
    pub fn all_to_all<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.block_on(self.caller().all_to_all(input, output, None))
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
        self.block_on(self.caller().all_to_all(input, output, Some([input_counts, output_counts])))
    }
}
