//! The reduction over logical shards.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::api::arguments::{Buffer, Checked, Division};
use crate::api::operator::sealed::Resolved;
use crate::api::{Communicator, Operator, Shards};
use crate::backend::{Collective, Compound, Forest, Slices, Values, subtrees};
use crate::reduce::{Op, Order, Plain, Reducer, Writable, bytes_of};
use crate::types::{ErrorKind, Fingerprint, Kind, Result};

/// Reduces one value per logical shard by the pairwise tree on shard index, so that the result has
/// the same bits on any number of ranks.
///
/// It reduces this rank's shards as they come, in at most `2 log2(shards) + 1` buffers, and only those
/// partial results travel. It serves any number of reductions, one after another.
///
/// ```
/// # use dist_comm::{Communicator, Op, Shards};
/// # let world = Communicator::alone();
/// let mut reducer = world.shard_reducer(Shards::new(8)?, Op::Mean);
/// for shard in reducer.shards() {
///     reducer.add(&[shard as f32; 100])?;
/// }
/// let mut mean = [0.0; 100];
/// reducer.all_reduce(&mut mean)?;
/// assert_eq!(mean, [3.5; 100]);
/// # Ok::<(), dist_comm::Error>(())
/// ```
pub struct ShardReducer<T, O = Op> {
    communicator: Communicator,
    shards: Shards,
    op: O,
    /// The number of elements in each value of this reduction, once there is one.
    len: Option<usize>,
    /// The subtrees that are reduced so far, from left to right.
    partials: Vec<(Range<usize>, Vec<u8>)>,
    spare: Vec<Vec<u8>>,
    element: PhantomData<fn(T)>,
}

impl Communicator {
    /// Prepares reductions over `shards`. It makes no collective call, so after a
    /// [`shrink`](Self::shrink) or a merge each rank simply asks the new communicator for another.
    ///
    /// Shards always follow the tree. On a handle with [`Order::Ascending`], a reduction whose result
    /// could depend on the order is refused.
    pub fn shard_reducer<T: Plain, O: Operator<T>>(
        &self,
        shards: Shards,
        op: O,
    ) -> ShardReducer<T, O> {
        let order =
            if self.settings.order == Order::Any { Order::Tree } else { self.settings.order };
        let (communicator, (len, partials, spare, element)) =
            (self.with_order(order), Default::default());
        ShardReducer { communicator, shards, op, len, partials, spare, element }
    }
}

impl<T: Plain, O: Operator<T>> ShardReducer<T, O> {
    /// The shards of this rank. Each needs one [`add`](Self::add), in this order.
    pub fn shards(&self) -> Range<usize> {
        self.shards.of_rank(self.communicator.rank(), self.communicator.size())
    }

    /// Takes the value of this rank's next shard. It involves no other rank.
    ///
    /// # Errors
    /// If every shard has its value, or this one has another length than the first.
    pub fn add(&mut self, value: &[T]) -> Result<()> {
        let (own, shard) = (self.shards(), self.next_shard());
        let Resolved { element, reducer, .. } =
            Self::resolve(&self.op, &self.communicator, self.shards);
        let buffer = Buffer::new("value", value, element);
        let reducer = if shard == own.end {
            Err(format!("this rank's shards, {own:?}, have all been added"))
        } else {
            self.check_len("value", buffer).and(reducer)
        };
        let reducer = reducer.map_err(ErrorKind::InvalidArgument)?;
        self.len = Some(buffer.count);

        // The subtrees that are whole now begin as before, and the last ends with this shard.
        let whole: Vec<_> = subtrees(self.shards.count(), own.start..shard + 1).collect();
        let value = bytes_of(value);
        if whole.len() > self.partials.len() {
            let mut buffer = self.spare.pop().unwrap_or_default();
            buffer.resize(value.len() / reducer.raw_size() * reducer.partial_size(), 0);
            reducer.widen(value, false, &mut buffer);
            self.partials.push((shard..shard + 1, buffer));
            return Ok(());
        }
        let (mut leaves, mut right) = self.partials.pop().expect("at least one subtree is whole");
        reducer.accumulate(&mut right, value, false);
        for (left_leaves, mut left) in self.partials.drain(whole.len() - 1..).rev() {
            reducer.accumulate(&mut left, &right, true);
            self.spare.push(std::mem::replace(&mut right, left));
            leaves = left_leaves;
        }
        self.partials.push((leaves.start..shard + 1, right));
        Ok(())
    }

    /// Gives every rank the reduction over all shards; a mean divides by their number. Collective.
    /// Whatever the outcome, the next [`add`](Self::add) begins a new reduction.
    #[track_caller]
    pub fn all_reduce(&mut self, output: &mut [T]) -> Result<()> {
        self.reduce(None, output)
    }

    /// Like [`all_reduce`](Self::all_reduce), but the result is divided into consecutive parts, of which
    /// rank `r` gets the one with `counts[r]` elements. Their bits do not depend on the counts either.
    #[track_caller]
    pub fn reduce_scatter(&mut self, counts: &[usize], output: &mut [T]) -> Result<()> {
        self.reduce(Some(counts), output)
    }

    #[track_caller]
    fn reduce(&mut self, counts: Option<&[usize]>, output: &mut [T]) -> Result<()> {
        let (world, count) = (&self.communicator, self.shards.count());
        let Resolved { op, element, reducer } = Self::resolve(&self.op, world, self.shards);
        let buffer = Buffer::new("output", output, element);
        let fingerprint = match counts {
            None => Fingerprint::new(Kind::AllReduceShards).count(buffer.count),
            Some(counts) => Fingerprint::new(Kind::ReduceScatterShards).digest(bytes_of(counts)),
        };
        let parts = match (self.next_shard(), counts) {
            (shard, _) if shard < self.shards().end => {
                Err(format!("shard {shard} has not been added"))
            }
            (_, None) => self.check_len("output", buffer).map(|()| None),
            (_, Some(counts)) => {
                // A rank that holds no shard knows the length of a value only from the counts.
                let total = || counts.iter().copied().fold(0, usize::saturating_add);
                Buffer::of_count("value", self.len.unwrap_or_else(total), element)
                    .and_then(|value| {
                        world.caller().divide(value, Division::Counts(counts), buffer)
                    })
                    .map(Some)
            }
        };
        let buffers: Vec<_> = self.partials.iter().map(|(_, buffer)| &buffer[..]).collect();
        let mut output = Writable::new(output);
        let (output, size) = (output.bytes(), world.size());
        let is_a_subtree_each = count.is_multiple_of(size) && (count / size).is_power_of_two();
        let work = parts.and_then(|parts| Ok((parts, reducer?))).map(|(parts, reducer)| {
            if is_a_subtree_each && size > 1 && reducer.partial_size() == reducer.raw_size() {
                // Each rank holds one whole subtree of equal size, so the rest of the tree is the tree over
                // the ranks, which an ordinary reduction follows.
                let input = buffers[0];
                if let Some(parts) = parts {
                    return Collective::ReduceScatter {
                        input: Slices::One(input),
                        output,
                        parts,
                        reducer,
                    };
                }
                output.copy_from_slice(input);
                return Collective::Reduce { data: output.into(), reducer, root: None };
            }
            let forest = Forest::new(count, (0..size).map(|rank| self.shards.of_rank(rank, size)));
            let values = Values { buffers: &buffers, are_partial: true };
            let work = Compound::Subtrees { forest, values, parts, output, reducer };
            Collective::Compound(Box::new(work))
        });
        let fingerprint = fingerprint.element(element).shards(count).op(op, Order::Tree);
        let result = world.block_on(world.caller().run(fingerprint, work));
        self.len = None;
        self.spare.extend(self.partials.drain(..).map(|(_, buffer)| buffer));
        result
    }

    fn resolve<'a>(op: &'a O, communicator: &Communicator, shards: Shards) -> Resolved<'a> {
        let mut resolved = op.resolve(communicator.caller(), shards.count());
        if resolved.reducer.as_ref().is_ok_and(Reducer::is_ascending) {
            let reason = "logical shards are reduced by the tree, and have no ascending order";
            resolved.reducer = Err(reason.to_owned());
        }
        resolved
    }

    fn next_shard(&self) -> usize {
        self.partials.last().map_or(self.shards().start, |(leaves, _)| leaves.end)
    }

    fn check_len(&self, name: &str, buffer: Buffer) -> Checked<()> {
        buffer.check_whole()?;
        let len = buffer.count;
        match self.len.filter(|&first| first != len) {
            Some(first) => Err(format!(
                "the {name} has {len} elements, but the first shard's value had {first}"
            )),
            None => Ok(()),
        }
    }
}

impl<T, O> fmt::Debug for ShardReducer<T, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardReducer")
            .field("communicator", &self.communicator)
            .field("shards", &self.shards)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_grows_with_the_logarithm_of_the_shards() {
        let mut reducer = Communicator::alone().shard_reducer(Shards::new(5000).unwrap(), Op::Sum);
        reducer.shards().for_each(|_| reducer.add(&[1u32]).unwrap());
        let mut sum = [0];
        reducer.all_reduce(&mut sum).unwrap();
        assert_eq!((sum, reducer.spare.len()), ([5000], 12));
    }
}
