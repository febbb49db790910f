//! A datatype's *typemap*: where its primitives lie, and in which order they travel.
//!
//! It keeps the shape in which it was built, so a vector of a million blocks is as small as one of two.

use std::sync::Arc;

use distworld::Dtype;

use super::signature::{Element, Signature};

/// Gives a datatype's typemap. Other crates cannot name this trait, and so cannot make datatypes.
pub trait AsTypemap {
    #[doc(hidden)]
    fn typemap(&self) -> &Typemap;
}

/// Offsets are in bytes, from an element's address.
#[derive(Clone, Debug, PartialEq)]
pub struct Typemap {
    /// How many bytes travel.
    pub(crate) size: usize,
    /// The offset of the first of them.
    pub(crate) start: isize,
    /// MPI's lower bound, and the distance from one element to the next.
    lower: isize,
    pub(crate) extent: isize,
    /// The bytes that an element touches, which bounds that were set by hand may not cover.
    touched: (isize, isize),
    alignment: usize,
    pub(crate) element: Element,
    signature: Signature,
    /// `None` if its bytes are one run.
    blocks: Option<Arc<[Blocks]>>,
}

/// `count` blocks, `stride` apart, each of `len` consecutive elements.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Blocks {
    pub offset: isize,
    pub count: usize,
    pub stride: isize,
    pub len: usize,
    pub of: Typemap,
}

impl Blocks {
    pub(super) fn one(offset: isize, len: usize, of: &Typemap) -> Self {
        Self { offset, count: 1, stride: 0, len, of: of.clone() }
    }

    /// The least and the greatest offset of an element. `None` if they overflow.
    fn span(&self) -> Option<(isize, isize)> {
        let last = |count: usize, step: isize| isize::try_from(count - 1).ok()?.checked_mul(step);
        let (block, element) = (last(self.count, self.stride)?, last(self.len, self.of.extent)?);
        let end = |pick: fn(isize, isize) -> isize| {
            self.offset.checked_add(pick(block, 0))?.checked_add(pick(element, 0))
        };
        Some((end(isize::min)?, end(isize::max)?))
    }

    fn is_one_run(&self) -> bool {
        self.of.is_contiguous(self.len)
            && (self.count == 1 || self.stride == (self.len * self.of.size) as isize)
    }
}

impl Typemap {
    pub(super) const fn primitive(dtype: Dtype) -> Self {
        let size = dtype.size();
        let alignment =
            if matches!(dtype, Dtype::ComplexF32 | Dtype::ComplexF64) { size / 2 } else { size };
        Self {
            size,
            start: 0,
            lower: 0,
            extent: size as isize,
            touched: (0, size as isize),
            alignment,
            element: Element::of(dtype),
            signature: Signature::of(dtype),
            blocks: None,
        }
    }

    #[track_caller]
    pub(super) fn new(blocks: Vec<Blocks>) -> Self {
        Self::try_new(blocks).expect("this datatype is larger than any memory")
    }

    fn try_new(mut blocks: Vec<Blocks>) -> Option<Self> {
        // A rank with nothing to give a variable-count collective must still name the others' element.
        let listed = blocks.first().map_or(Element::BYTE, |first| first.of.element);
        blocks.retain(|it| it.count > 0 && it.len > 0 && it.of.size > 0);
        let start =
            blocks.first().map_or(Some(0), |first| first.offset.checked_add(first.of.start))?;
        let (mut size, mut signature, mut alignment, mut is_one_run) =
            (0isize, Signature::EMPTY, 1, true);
        let (mut bounds, mut touched) = (None, None);
        for it in &blocks {
            let (Typemap { lower, extent, .. }, (least, greatest)) = (&it.of, it.span()?);
            let widen = |known: Option<(isize, isize)>, (low, high): (isize, isize)| {
                let (low, high) = (least.checked_add(low)?, greatest.checked_add(high)?);
                Some(known.map_or((low, high), |known| (low.min(known.0), high.max(known.1))))
            };
            bounds = Some(widen(bounds, (*lower, lower + extent))?);
            touched = Some(widen(touched, it.of.touched)?);
            let elements = it.count.checked_mul(it.len)?;
            let bytes = isize::try_from(elements.checked_mul(it.of.size)?).ok()?;
            is_one_run &=
                it.is_one_run() && Some(it.offset + it.of.start) == start.checked_add(size);
            size = size.checked_add(bytes)?;
            signature = signature.then(it.of.signature.repeat(elements as u64));
            alignment = alignment.max(it.of.alignment);
        }
        let (lower, upper) = bounds.unwrap_or_default();
        // MPI pads an extent as a C compiler pads a struct.
        let extent = upper.abs_diff(lower).checked_next_multiple_of(alignment)?.try_into().ok()?;
        lower.checked_add(extent)?;
        Some(Self {
            size: size as usize,
            start,
            lower,
            extent,
            touched: touched.unwrap_or_default(),
            alignment,
            element: if size == 0 { listed } else { signature.element() },
            signature,
            blocks: (!is_one_run).then(|| blocks.into()),
        })
    }

    /// The same, with elements that lie as the values of a Rust type of `size` bytes do.
    pub(super) fn resized(self, size: usize) -> Self {
        Self { lower: 0, extent: size as isize, ..self }
    }

    /// Whether so many consecutive elements lie in memory as they travel.
    #[inline]
    pub(crate) fn is_contiguous(&self, count: usize) -> bool {
        count == 0
            || self.blocks.is_none()
                && (count == 1 || self.extent == self.size as isize || self.size == 0)
    }

    pub(crate) fn nth(&self, base: *mut u8, index: usize) -> *mut u8 {
        base.wrapping_offset(index as isize * self.extent)
    }

    /// How many bytes so many elements reach before the first one's address, and after it.
    pub(crate) fn reach(&self, count: usize) -> (usize, usize) {
        let end = self.touched.1.max(self.extent) + count.saturating_sub(1) as isize * self.extent;
        (self.touched.0.min(0).unsigned_abs(), end.max(0) as usize)
    }

    /// Visits the runs of bytes of `count` elements, in the order in which they travel.
    fn runs(&self, base: *mut u8, count: usize, visit: &mut impl FnMut(*mut u8, usize)) {
        if self.is_contiguous(count) {
            return visit(base.wrapping_offset(self.start), count * self.size);
        }
        for element in (0..count).map(|index| self.nth(base, index)) {
            let Some(all) = &self.blocks else {
                visit(element.wrapping_offset(self.start), self.size);
                continue;
            };
            for Blocks { offset, count, stride, len, of } in all.iter() {
                let blocks = (0..*count as isize)
                    .map(|index| element.wrapping_offset(offset + index * stride));
                if of.is_contiguous(*len) {
                    blocks.for_each(|block| visit(block.wrapping_offset(of.start), len * of.size));
                } else {
                    blocks.for_each(|block| of.runs(block, *len, visit));
                }
            }
        }
    }

    /// Fills `packed`, which is as long as `count` elements are.
    ///
    /// # Safety
    /// `count` elements lie at `base`, and may be read.
    pub(crate) unsafe fn pack(&self, base: *mut u8, count: usize, mut packed: &mut [u8]) {
        self.runs(base, count, &mut |run, len| {
            let place = packed.split_off_mut(..len).expect("it is as long as the elements");
            // SAFETY: the run is in one of the elements, and `packed` is borrowed apart from them.
            unsafe { copy(run, place.as_mut_ptr(), len) };
        });
    }

    /// Writes as much of `count` elements as `packed` has.
    ///
    /// # Safety
    /// `count` elements lie at `base`, and may be written. `packed` has the same primitives.
    pub(crate) unsafe fn unpack(&self, mut packed: &[u8], base: *mut u8, count: usize) {
        let count = count.min(packed.len().div_ceil(self.size.max(1)));
        self.runs(base, count, &mut |run, len| {
            let bytes;
            (bytes, packed) = packed.split_at(len.min(packed.len()));
            // SAFETY: as in `pack`.
            unsafe { copy(bytes.as_ptr(), run, bytes.len()) };
        });
    }
}

/// Most runs are one primitive, for which a call of `memcpy` costs several times the move.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            4 => from.copy_to_nonoverlapping(to, 4),
            8 => from.copy_to_nonoverlapping(to, 8),
            _ => from.copy_to_nonoverlapping(to, len),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A typemap, with the offset of each of its bytes as the standard's definition lists them.
    fn typemaps() -> impl Strategy<Value = (Typemap, Vec<isize>)> {
        let leaf =
            prop::sample::select(&[Dtype::U8, Dtype::I16, Dtype::F32][..]).prop_map(|dtype| {
                (Typemap::primitive(dtype), Vec::from_iter(0..dtype.size() as isize))
            });
        leaf.prop_recursive(3, 12, 3, |inner| {
            let blocks = (-8isize..16, 0usize..3, -12isize..12, 0usize..3, inner);
            prop::collection::vec(blocks, 0..3).prop_map(|all| {
                let (mut list, mut bytes) = (Vec::new(), Vec::new());
                for (offset, count, stride, len, (of, inner)) in all {
                    for (block, index) in (0..count).flat_map(|it| (0..len).map(move |at| (it, at)))
                    {
                        let element = offset + block as isize * stride + index as isize * of.extent;
                        bytes.extend(inner.iter().map(|byte: &isize| element + byte));
                    }
                    list.push(Blocks { offset, count, stride, len, of });
                }
                (Typemap::new(list), bytes)
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_runs_are_the_bytes_that_the_definition_lists((typemap, bytes) in typemaps(), count in 0usize..3) {
            let elements = (0..count as isize).map(|index| index * typemap.extent);
            let expected = Vec::from_iter(elements.flat_map(|at| bytes.iter().map(move |byte| at + byte)));
            let mut found = Vec::new();
            typemap.runs(std::ptr::null_mut(), count, &mut |run, len| {
                found.extend((0..len as isize).map(|byte| run.addr() as isize + byte))
            });
            prop_assert_eq!(&found, &expected);
            prop_assert_eq!(typemap.size, bytes.len());
            let (before, after) = typemap.reach(count);
            prop_assert!(found.iter().all(|byte| (-(before as isize)..after as isize).contains(byte)));
        }
    }
}
