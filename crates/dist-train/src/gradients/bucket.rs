//! Buckets: the gradients that travel in one collective.
//!
//! A long gradient is a bucket by itself, and is reduced where it lies. Short ones of one type are copied
//! into a shared buffer, since a collective for each would cost more than the copies.

use std::ops::Range;

use dist_comm::{Communicator, Dtype, Op, Result};

use crate::model::Parameter;
use crate::values::{Values, wide};

/// The bytes from which a gradient is a bucket by itself.
const LONG: usize = 128 << 10;
/// The bytes at which a bucket of short gradients is closed.
const FULL: usize = 1 << 20;

pub(crate) struct Bucket {
    /// A handle on which bytes stand for elements of `dtype`.
    pub world: Communicator,
    pub dtype: Dtype,
    /// Each parameter's index, and its elements' place in the bucket.
    pub members: Vec<(usize, Range<usize>)>,
    /// A buffer of the bucket's length, kept for the next use.
    pub spare: Option<Values>,
}

/// The buckets in the order in which they travel. A backward pass ends with the first layer, so that is
/// from the last parameter to the first.
pub(super) fn plan(world: &Communicator, parameters: &[Parameter]) -> Vec<Bucket> {
    let (mut closed, mut open) = (Vec::new(), Vec::<Bucket>::new());
    let has_gradient = |it: &Parameter| wide(it.dtype).is_some() && it.tied_to.is_none();
    for (index, parameter) in parameters.iter().enumerate().rev().filter(|it| has_gradient(it.1)) {
        let (dtype, is_long) = (parameter.dtype, parameter.bytes() >= LONG);
        let mut bucket = match open.iter().position(|bucket| bucket.dtype == dtype && !is_long) {
            Some(found) => open.remove(found),
            None => Bucket { world: world.with_dtype(dtype), dtype, members: vec![], spare: None },
        };
        bucket.members.push((index, bucket.len()..bucket.len() + parameter.count()));
        let is_closed = is_long || bucket.len() * dtype.size() >= FULL;
        if is_closed { &mut closed } else { &mut open }.push(bucket);
    }
    closed.extend(open);
    closed
}

impl Bucket {
    /// In elements.
    pub(crate) fn len(&self) -> usize {
        self.members.last().map_or(0, |(_, place)| place.end)
    }

    pub(crate) fn bytes(&self, elements: &Range<usize>) -> Range<usize> {
        elements.start * self.dtype.size()..elements.end * self.dtype.size()
    }

    /// Whether `flags`, which has one for each parameter, is set for any member.
    pub(crate) fn has_any(&self, flags: &[bool]) -> bool {
        self.members.iter().any(|(index, _)| flags[*index])
    }

    /// The elements of which `rank` keeps the result, in a reduce-scatter.
    pub(crate) fn part(&self, rank: usize) -> Range<usize> {
        let boundary =
            |rank| (self.len() as u128 * rank as u128 / self.world.size() as u128) as usize;
        boundary(rank)..boundary(rank + 1)
    }

    pub(crate) fn counts(&self) -> Vec<usize> {
        (0..self.world.size()).map(|rank| self.part(rank).len()).collect()
    }

    /// A buffer of the bucket's length, with any contents.
    pub(crate) fn buffer(&mut self) -> Values {
        self.spare.take().unwrap_or_else(|| Values::zeros(self.dtype, self.len()))
    }

    /// The members' gradients in one buffer, with zeros for those that are missing.
    pub(super) fn pack(&mut self, gradients: &mut [Option<Values>]) -> Values {
        for (index, _) in &self.members {
            gradients[*index].iter_mut().for_each(|sum| sum.convert(self.dtype));
        }
        if let [(index, _)] = self.members[..] {
            return gradients[index]
                .take()
                .unwrap_or_else(|| Values::zeros(self.dtype, self.len()));
        }
        let mut buffer = self.buffer();
        for (index, place) in &self.members {
            let place = &mut buffer.as_mut()[self.bytes(place)];
            match &gradients[*index] {
                Some(gradient) => place.copy_from_slice(gradient.as_ref()),
                None => place.fill(0),
            }
        }
        buffer
    }

    /// The mean over the ranks of what [`pack`](Self::pack) gives. Collective.
    #[track_caller]
    pub(super) fn all_reduce(&mut self, gradients: &mut [Option<Values>]) -> Result<Values> {
        let mut mean = self.pack(gradients);
        self.world.all_reduce(mean.as_mut(), Op::Mean).map(|()| mean)
    }

    /// The reverse of `pack`, for the members that `is_used` flags.
    pub(super) fn unpack(&mut self, buffer: Values, is_used: &[bool], into: &mut [Option<Values>]) {
        if let [(index, _)] = self.members[..] {
            into[index] = is_used[index].then_some(buffer);
            return;
        }
        for (index, place) in self.members.iter().filter(|(index, _)| is_used[*index]) {
            let gradient =
                into[*index].get_or_insert_with(|| Values::zeros(self.dtype, place.len()));
            gradient.as_mut().copy_from_slice(&buffer.as_ref()[self.bytes(place)]);
        }
        self.spare = Some(buffer);
    }

    /// Takes back a buffer from [`pack`](Self::pack) whose contents are needed no more.
    pub(super) fn recycle(&mut self, buffer: Values) {
        self.spare = Some(buffer).filter(|_| self.members.len() > 1);
    }
}
