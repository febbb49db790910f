//! The buffer that holds a part for each rank: one slice, or a list with a slice for each.
//!
//! Backends index either kind by the byte ranges that [`Parts`] gives. The slices of a list get ranges
//! as if they lay in one buffer with gaps between them. An algorithm joins only parts that touch, so
//! none of its ranges spans two slices.

use std::ops::{Deref, Index, IndexMut, Range};

use super::Parts;

pub(crate) type Input<'a> = Slices<&'a [u8]>;
pub(crate) type Output<'a> = Slices<&'a mut [u8]>;

pub(crate) enum Slices<S> {
    One(S),
    /// Each with the start of its range, in ascending order. The first starts at 0.
    List(Box<[(usize, S)]>),
}

impl<S: Deref<Target = [u8]>> Slices<S> {
    /// A list, which must not be empty, and its ranges. They begin at multiples of `element_size`.
    pub(crate) fn list(slices: impl Iterator<Item = S>, element_size: usize) -> (Self, Parts) {
        let placed = slices.scan(0, |next, slice| {
            Some((std::mem::replace(next, *next + slice.len() + element_size), slice))
        });
        let list: Box<[_]> = placed.collect();
        let ranges = list.iter().map(|(start, slice)| *start..start + slice.len()).collect();
        (Self::List(list), Parts::Ranges(ranges))
    }

    /// The length in bytes, gaps included.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::One(slice) => slice.len(),
            Self::List(list) => list.last().map_or(0, |(start, slice)| start + slice.len()),
        }
    }
}

impl<S> Slices<S> {
    /// The slice that `range` starts in, and the range within it.
    #[inline]
    pub(crate) fn find(&self, range: Range<usize>) -> (&S, Range<usize>) {
        match self {
            Self::One(slice) => (slice, range),
            Self::List(list) => {
                let (index, range) = find_in(list, range);
                (&list[index].1, range)
            }
        }
    }

    /// The same ranges over other slices, which `convert` must make as long as these.
    pub(crate) fn map<'a, T>(&'a mut self, mut convert: impl FnMut(&'a mut S) -> T) -> Slices<T> {
        match self {
            Self::One(slice) => Slices::One(convert(slice)),
            Self::List(list) => {
                Slices::List(list.iter_mut().map(|(start, it)| (*start, convert(it))).collect())
            }
        }
    }
}

impl Input<'_> {
    pub(crate) fn reborrow(&mut self) -> Input<'_> {
        self.map(|slice| &**slice)
    }
}

impl Output<'_> {
    pub(crate) fn reborrow(&mut self) -> Output<'_> {
        self.map(|slice| &mut **slice)
    }
}

fn find_in<S>(list: &[(usize, S)], range: Range<usize>) -> (usize, Range<usize>) {
    let index = list.partition_point(|(start, _)| *start <= range.start) - 1;
    (index, range.start - list[index].0..range.end - list[index].0)
}

impl<S: Deref<Target = [u8]>> Index<Range<usize>> for Slices<S> {
    type Output = [u8];

    #[inline]
    fn index(&self, range: Range<usize>) -> &[u8] {
        let (slice, range) = self.find(range);
        &slice[range]
    }
}

impl IndexMut<Range<usize>> for Output<'_> {
    #[inline]
    fn index_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        match self {
            Self::One(slice) => &mut slice[range],
            Self::List(list) => {
                let (index, range) = find_in(list, range);
                &mut list[index].1[range]
            }
        }
    }
}
