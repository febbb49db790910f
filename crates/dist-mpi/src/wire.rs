//! A buffer as the bytes that travel: the primitives of its datatype, in order and with no gaps.
//!
//! Where they lie so in memory already, the call uses that memory. Otherwise it is *staged*: an input is
//! packed into a copy first, and an output is unpacked from one afterwards.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use distworld::OutputBuffer;

use crate::datatype::signature::Element;
use crate::datatype::traits::*;
use crate::datatype::typemap::{AsTypemap, Typemap};
use crate::datatype::views::check_parts;
use crate::{Count, natural};

/// The bytes of a buffer that is borrowed for `'a`. Those of an input are never written.
pub(crate) struct Bytes<'a> {
    start: NonNull<u8>,
    len: usize,
    staging: Option<Box<Staging<'a>>>,
    borrow: PhantomData<&'a mut [u8]>,
}

struct Staging<'a> {
    /// `start` points into it.
    packed: Vec<u8>,
    /// Takes an output's bytes to where they belong.
    deliver: Option<Deliver<'a>>,
}

type Deliver<'a> = Box<dyn FnOnce(&[u8]) + 'a>;

// SAFETY: other threads only read and write the bytes. `deliver` is run and dropped by the thread that made
// the call, or by one that its request was sent to, and holds only pointers, datatypes and `Sync` functions.
unsafe impl Send for Bytes<'_> {}

/// A buffer's bytes, and what they hold.
pub(crate) struct Typed<'a> {
    pub bytes: Bytes<'a>,
    pub element: Element,
}

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
    Both,
}

impl AsRef<[u8]> for Bytes<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: they are the staging's, or a borrowed buffer's with no padding among them.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl AsMut<[u8]> for Bytes<'_> {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and only an output is given to a call to write. The sender's elements are of the
        // same primitives, or the call fails before it writes, so a `bool` gets no invalid value.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl OutputBuffer<u8> for Bytes<'_> {}

impl<'a> Bytes<'a> {
    pub(crate) const NONE: Self =
        Self { start: NonNull::dangling(), len: 0, staging: None, borrow: PhantomData };

    pub(crate) fn staged(mut packed: Vec<u8>, deliver: Option<Deliver<'a>>) -> Self {
        let (start, len) =
            (NonNull::new(packed.as_mut_ptr()).expect("it is a `Vec`'s"), packed.len());
        Self {
            start,
            len,
            staging: Some(Box::new(Staging { packed, deliver })),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// The `parts` are elements of `typemap` from `base`, which allow `access` for `'a`.
    #[cold]
    unsafe fn stage(
        base: *mut u8,
        typemap: &Typemap,
        parts: Vec<Range<usize>>,
        access: Access,
    ) -> Self {
        let len = parts.iter().map(|part| part.len() * typemap.size).sum();
        let mut packed = vec![0; len];
        if access != Access::Write {
            let mut rest = &mut packed[..];
            for part in &parts {
                let place =
                    rest.split_off_mut(..part.len() * typemap.size).expect("it has room for all");
                // SAFETY: the caller's promise.
                unsafe { typemap.pack(typemap.nth(base, part.start), part.len(), place) };
            }
        }
        let typemap = typemap.clone();
        let unpack = move |mut rest: &[u8]| {
            for part in parts {
                let bytes;
                (bytes, rest) = rest.split_at(rest.len().min(part.len() * typemap.size));
                // SAFETY: the caller's promise, since this runs within `'a`.
                unsafe { typemap.unpack(bytes, typemap.nth(base, part.start), part.len()) };
            }
        };
        Self::staged(packed, (access != Access::Read).then(|| Box::new(unpack) as _))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Leaves only the first `len` bytes to the call.
    #[inline]
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// A copy that borrows nothing.
    pub(crate) fn into_vec(mut self) -> Vec<u8> {
        match self.staging.take() {
            Some(staging) => staging.packed,
            None => self.as_ref().to_vec(),
        }
    }

    /// Ends a call that has written the first `len` bytes.
    #[inline]
    pub(crate) fn deliver(self, len: usize) {
        if let Some(Staging { packed, deliver: Some(deliver) }) = self.staging.map(|it| *it) {
            deliver(&packed[..len]);
        }
    }

    #[inline]
    pub(crate) fn deliver_all(self) {
        let len = self.len;
        self.deliver(len);
    }

    /// # Safety
    /// The result must be dropped before `'a` ends.
    #[inline]
    pub(crate) unsafe fn erase_lifetime(self) -> Bytes<'static> {
        // SAFETY: only the lifetime changes, which the caller answers for.
        unsafe { std::mem::transmute(self) }
    }
}

impl<'a> Typed<'a> {
    pub(crate) const NONE: Self = Self { bytes: Bytes::NONE, element: Element::BYTE };

    #[inline]
    #[track_caller]
    pub(crate) fn input<B: Buffer + ?Sized>(buffer: &'a B) -> Self {
        let (base, count) = (buffer.pointer().cast_mut().cast(), buffer.count());
        // SAFETY: `Buffer` promises these elements, and they are borrowed.
        unsafe { Self::new(base, count, buffer.as_datatype().typemap(), Access::Read) }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn output<B: BufferMut + ?Sized>(buffer: &'a mut B) -> Self {
        Self::mutable(buffer, Access::Write)
    }

    /// An output whose values the call reads too.
    #[inline]
    #[track_caller]
    pub(crate) fn in_place<B: BufferMut + ?Sized>(buffer: &'a mut B) -> Self {
        Self::mutable(buffer, Access::Both)
    }

    #[inline]
    #[track_caller]
    fn mutable<B: BufferMut + ?Sized>(buffer: &'a mut B, access: Access) -> Self {
        let (datatype, count) = (buffer.as_datatype(), buffer.count());
        // SAFETY: `BufferMut` promises these elements, and they are borrowed exclusively.
        unsafe { Self::new(buffer.pointer_mut().cast(), count, datatype.typemap(), access) }
    }

    /// As many of its elements as divide evenly among so many `ranks`.
    #[track_caller]
    pub(crate) fn even_input<B: Buffer + ?Sized>(buffer: &'a B, ranks: usize) -> Self {
        Self::input(buffer).without_remainder(buffer.count(), ranks)
    }

    /// Likewise.
    #[track_caller]
    pub(crate) fn even_output<B: BufferMut + ?Sized>(buffer: &'a mut B, ranks: usize) -> Self {
        let count = buffer.count();
        Self::output(buffer).without_remainder(count, ranks)
    }

    fn without_remainder(mut self, count: Count, ranks: usize) -> Self {
        let count = count as usize;
        self.bytes.truncate(self.bytes.len / count.max(1) * (count - count % ranks));
        self
    }

    /// Room for `count` values that do not exist yet.
    ///
    /// # Safety
    /// That room is zeroed, and is the caller's to write for `'a`.
    #[track_caller]
    pub(crate) unsafe fn room<T: Equivalence>(start: *mut T, count: Count) -> Self {
        // SAFETY: the caller's promise, and `Equivalence` promises the datatype.
        unsafe { Self::new(start.cast(), count, T::equivalent_datatype().typemap(), Access::Write) }
    }

    /// # Safety
    /// `count` elements of `typemap` lie at `base`, and allow `access` for `'a`.
    #[inline]
    #[track_caller]
    unsafe fn new(base: *mut u8, count: Count, typemap: &Typemap, access: Access) -> Self {
        let count = natural("a buffer's count", count);
        let bytes = if typemap.is_contiguous(count) {
            let len = count * typemap.size;
            // An empty buffer's pointer may be null.
            let start =
                NonNull::new(base.wrapping_offset(typemap.start)).unwrap_or(NonNull::dangling());
            Bytes { start, len, ..Bytes::NONE }
        } else {
            // SAFETY: the caller's promise.
            unsafe { Bytes::stage(base, typemap, std::iter::once(0..count).collect(), access) }
        };
        Self { bytes, element: typemap.element }
    }
}

/// A buffer with a part for each rank.
pub(crate) struct Parts<'a> {
    pub buffer: Typed<'a>,
    /// In the elements that travel.
    pub ranges: Vec<Range<usize>>,
}

impl<'a> Parts<'a> {
    pub(crate) const NONE: Self = Self { buffer: Typed::NONE, ranges: Vec::new() };

    #[track_caller]
    pub(crate) fn input<B: PartitionedBuffer + ?Sized>(buffer: &'a B, ranks: usize) -> Self {
        let (parts, base) = (element_ranges(buffer, ranks), buffer.pointer().cast_mut().cast());
        // SAFETY: a partition's parts lie in its buffer, which is borrowed.
        unsafe { Self::new(base, buffer.as_datatype().typemap(), parts, Access::Read) }
    }

    #[track_caller]
    pub(crate) fn output<B: PartitionedBufferMut + ?Sized>(
        buffer: &'a mut B,
        ranks: usize,
    ) -> Self {
        let (parts, datatype) = (element_ranges(buffer, ranks), buffer.as_datatype());
        // SAFETY: a partition's parts lie in its buffer, which is borrowed exclusively.
        unsafe { Self::new(buffer.pointer_mut().cast(), datatype.typemap(), parts, Access::Write) }
    }

    /// # Safety
    /// As for [`Bytes::stage`], and the elements between the parts allow `access` too.
    #[track_caller]
    unsafe fn new(
        base: *mut u8,
        typemap: &Typemap,
        parts: Vec<Range<usize>>,
        access: Access,
    ) -> Self {
        let (element, end) =
            (typemap.element, parts.iter().map(|part| part.end).max().unwrap_or(0));
        let each = typemap.size / element.size();
        if typemap.is_contiguous(end) {
            let ranges = parts.iter().map(|part| part.start * each..part.end * each).collect();
            // SAFETY: the caller's promise.
            let buffer = unsafe { Typed::new(base, crate::to_count(end), typemap, access) };
            return Self { buffer, ranges };
        }
        let one_after_another = |next: &mut usize, part: &Range<usize>| {
            Some(std::mem::replace(next, *next + part.len() * each)..*next)
        };
        let ranges = parts.iter().scan(0, one_after_another).collect();
        // SAFETY: the caller's promise.
        let bytes = unsafe { Bytes::stage(base, typemap, parts, access) };
        Self { buffer: Typed { bytes, element }, ranges }
    }

    /// All of `buffer`, as the part of each of so many `ranks`.
    pub(crate) fn repeated(buffer: Typed<'a>, ranks: usize) -> Self {
        Self { ranges: vec![0..buffer.bytes.len / buffer.element.size(); ranks], buffer }
    }

    pub(crate) fn even(buffer: Typed<'a>, ranks: usize) -> Self {
        let each = buffer.bytes.len / buffer.element.size() / ranks;
        Self { ranges: (0..ranks).map(|rank| rank * each..(rank + 1) * each).collect(), buffer }
    }
}

/// MPI reads a count and a displacement for each rank, and ignores any further ones.
#[track_caller]
fn element_ranges(partition: &(impl Partitioned + ?Sized), ranks: usize) -> Vec<Range<usize>> {
    let (counts, displacements) = (partition.counts(), partition.displs());
    assert!(
        counts.len().min(displacements.len()) >= ranks,
        "a partition has {} counts and {} displacements, but there are {ranks} ranks",
        counts.len(),
        displacements.len()
    );
    // They come from code of the program's, which need not give what it gave when they were first checked.
    check_parts(partition.capacity(), &counts[..ranks], displacements);
    let range = |(&count, &start): (&Count, &Count)| match count {
        0 => 0..0,
        _ => start as usize..start as usize + count as usize,
    };
    counts[..ranks].iter().zip(displacements).map(range).collect()
}
