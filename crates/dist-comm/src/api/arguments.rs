//! Checks a collective's root, lengths and counts, and works out where its parts lie.

use std::ops::Range;

use super::caller::Caller;
use crate::backend::Parts;
use crate::types::ElementType;

/// Or why the call is refused.
pub(super) type Checked<T> = Result<T, String>;

/// How the user divides a buffer among the ranks, in elements.
#[derive(Clone, Copy)]
pub(super) enum Division<'a> {
    Even,
    /// Parts of these lengths, one after another.
    Counts(&'a [usize]),
    Ranges(&'a [Range<usize>]),
}

/// A user's buffer, measured in the call's elements. These may each span several of the slice's.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    name: &'static str,
    is_written: bool,
    pub element: ElementType,
    /// The number of whole elements.
    pub count: usize,
    bytes: usize,
}

impl Buffer {
    #[inline(always)]
    pub(super) fn new<T>(name: &'static str, slice: &[T], element: ElementType) -> Self {
        let bytes = size_of_val(slice);
        let count = if element.size == size_of::<T>() { slice.len() } else { bytes / element.size };
        Self { name, is_written: false, element, count, bytes }
    }

    /// A buffer that is known only by its number of elements.
    pub(super) fn of_count(
        name: &'static str,
        count: usize,
        element: ElementType,
    ) -> Checked<Self> {
        let bytes = count.checked_mul(element.size).ok_or("no buffer can hold so many elements")?;
        Ok(Self { name, is_written: false, element, count, bytes })
    }

    pub(super) fn input_and_output<T>(
        input: &[T],
        output: &[T],
        element: ElementType,
    ) -> [Self; 2] {
        let output = Self { is_written: true, ..Self::new("output", output, element) };
        [Self::new("input", input, element), output]
    }

    #[inline(always)]
    pub(super) fn check_whole(self) -> Checked<()> {
        if self.count * self.element.size == self.bytes {
            Ok(())
        } else {
            Err(self.ragged().into())
        }
    }

    /// Checks this rank's own part against the `count` that the division gives it.
    pub(super) fn check_count(self, count: usize) -> Checked<()> {
        if count == self.count {
            return Ok(());
        }
        let Self { name, count: own, .. } = self;
        Err(format!("the {name} has {own} elements, but this rank's count is {count}"))
    }

    /// Boxed so that it [returns in registers](crate::reduce::Reducer).
    #[cold]
    #[inline(never)]
    fn ragged(self) -> Box<str> {
        let Self { name, bytes, element, .. } = self;
        format!("the {name}'s {bytes} bytes are no whole number of {element} elements").into()
    }
}

/// Checks that `output` has room for exactly the reduction of `input`.
#[inline(always)]
pub(super) fn check_same_length<T>(input: &[T], output: &[T]) -> Checked<()> {
    #[cold]
    #[inline(never)]
    fn differ(input: usize, output: usize) -> Box<str> {
        format!("the input's length is {input}, but the output's is {output}").into()
    }
    if input.len() == output.len() { Ok(()) } else { Err(differ(input.len(), output.len()).into()) }
}

impl Division<'_> {
    pub(super) fn is_even(self) -> bool {
        matches!(self, Self::Even)
    }
}

impl Caller<'_> {
    #[inline]
    pub(super) fn check_root(&self, root: usize) -> Checked<()> {
        if root < self.size() {
            Ok(())
        } else {
            Err(format!("root {root} is no rank of a communicator of {}", self.size()))
        }
    }

    /// Divides `whole` among the ranks, given this rank's `own` part.
    pub(super) fn divide(&self, whole: Buffer, division: Division, own: Buffer) -> Checked<Parts> {
        own.check_whole()?;
        let parts = self.parts(whole, division, own.count)?;
        let count = match division {
            Division::Even => own.count,
            Division::Counts(counts) => counts[self.rank()],
            Division::Ranges(ranges) => ranges[self.rank()].len(),
        };
        own.check_count(count).map(|()| parts)
    }

    /// The parts of a buffer that only the root has, and those of the buffer that each rank has.
    pub(super) fn divide_at(
        &self,
        root: usize,
        whole: Buffer,
        division: Division,
        own: Buffer,
    ) -> Checked<(Parts, Parts)> {
        self.check_root(root)?;
        own.check_whole()?;
        let whole =
            if self.rank() == root { self.divide(whole, division, own)? } else { Parts::NONE };
        Ok((whole, Parts::Only { rank: root, len: own.bytes }))
    }

    /// `each` is the count of every part of an even division.
    pub(super) fn parts(&self, whole: Buffer, division: Division, each: usize) -> Checked<Parts> {
        whole.check_whole()?;
        match division {
            Division::Even => self.even(whole, each),
            Division::Counts(counts) => self.varying(whole, counts),
            Division::Ranges(ranges) => self.displaced(whole, ranges),
        }
    }

    fn even(&self, Buffer { name, count, element, .. }: Buffer, each: usize) -> Checked<Parts> {
        if each.checked_mul(self.size()) == Some(count) {
            Ok(Parts::Even(each * element.size))
        } else {
            Err(format!(
                "the {name} has {count} elements, but needs {each} for each of {} ranks",
                self.size()
            ))
        }
    }

    fn varying(&self, whole: Buffer, counts: &[usize]) -> Checked<Parts> {
        let Buffer { name, count, element, .. } = whole;
        self.check_one_each(counts.len(), "counts", name)?;
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if total != count as u128 {
            return Err(format!(
                "the {name} has {count} elements, but its counts add up to {total}"
            ));
        }
        Ok(Parts::of_lengths(counts.iter().map(|count| count * element.size)))
    }

    fn displaced(&self, whole: Buffer, ranges: &[Range<usize>]) -> Checked<Parts> {
        let Buffer { name, count, element, .. } = whole;
        self.check_one_each(ranges.len(), "ranges", name)?;
        let in_bytes = |(rank, range): (usize, &Range<usize>)| {
            let part = || format!("rank {rank}'s part of the {name}, {range:?},");
            if range.start == range.end {
                // MPI programs leave any displacement beside a count of zero.
                Ok(0..0)
            } else if range.start > range.end {
                Err(format!("{} ends before it starts", part()))
            } else if range.end > count {
                Err(format!("{} is out of range for its {count} elements", part()))
            } else {
                Ok(range.start * element.size..range.end * element.size)
            }
        };
        let parts = ranges.iter().enumerate().map(in_bytes).collect::<Checked<_>>()?;
        if whole.is_written
            && let Some([first, second]) = find_overlap(ranges)
        {
            return Err(format!(
                "the parts of the {name} for rank {first}, {:?}, and rank {second}, {:?}, overlap",
                ranges[first], ranges[second]
            ));
        }
        Ok(Parts::Ranges(parts))
    }

    fn check_one_each(&self, len: usize, what: &str, name: &str) -> Checked<()> {
        if len == self.size() {
            return Ok(());
        }
        Err(format!("there are {len} {what} for the {name}, but {} ranks", self.size()))
    }
}

/// The indices of two ranges that share an element.
fn find_overlap(ranges: &[Range<usize>]) -> Option<[usize; 2]> {
    let mut filled: Vec<_> = (0..ranges.len()).filter(|&it| !ranges[it].is_empty()).collect();
    filled.sort_by_key(|&it| ranges[it].start);
    let mut neighbours = filled.windows(2).map(|pair| [pair[0], pair[1]]);
    neighbours.find(|&[first, second]| ranges[first].end > ranges[second].start)
}
