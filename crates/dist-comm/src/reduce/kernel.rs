//! Reduces any number of arrays, element by element, by the pairwise tree or in ascending order.
//!
//! Up to two operands (four, for float sums) take a single pass. More are reduced a *tile* at a
//! time: a tile is a short buffer on the stack for one subtree's partial results. Tiles stay in the
//! first-level cache, so each operand is still read from memory once, and the target written once.
//! Never allocates.

use std::mem::MaybeUninit;
use std::ptr;

use dist_rdzv::guest::in_default_float_mode;

use super::level::Supported;
use super::table::{PassFn, Table};
use super::{Dtype, Op};

/// One operator on one element type, compiled for this machine's best instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    table: &'static Table,
    /// What a final result is multiplied by: 1 for all but a mean.
    scale: f64,
    raw_size: u8,
    partial_size: u8,
}

/// An input array.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub ptr: *const u8,
    /// Whether it holds partial results rather than raw elements.
    pub partial: bool,
}

/// The output array.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub ptr: *mut u8,
    /// Null, or a second place that gets the same bytes in the same pass.
    pub copy: *mut u8,
    /// Whether it gets partial results, which are not yet scaled or rounded.
    pub partial: bool,
}

const CACHE_LINE: usize = 64;

/// The memory for one reduction's tiles: half of the smallest common first-level cache.
#[repr(align(64))]
struct Tiles(#[expect(dead_code, reason = "reached through pointers")] [u8; 16 << 10]);

impl Kernel {
    /// Returns `None` if `op` is not defined for `dtype`. A mean divides by `ranks`.
    #[inline(always)]
    pub(crate) fn new(dtype: Dtype, op: Op, ranks: usize) -> Option<Kernel> {
        Kernel::at_level(Supported::best(), dtype, op, ranks)
    }

    #[inline(always)]
    pub(super) fn at_level(level: &Supported, dtype: Dtype, op: Op, ranks: usize) -> Option<Self> {
        let table = (level.table)(dtype, op)?;
        let scale = if op == Op::Mean { in_default_float_mode(|| 1.0 / ranks as f64) } else { 1.0 };
        let raw_size = dtype.size() as u8;
        Some(Kernel { table, scale, raw_size, partial_size: raw_size << u8::from(table.widens) })
    }

    /// The bytes of a user's element.
    #[inline]
    pub(crate) fn raw_size(&self) -> usize {
        self.raw_size.into()
    }

    /// The bytes of a partial result. Half types are summed and multiplied as `f32`.
    #[inline]
    pub(crate) fn partial_size(&self) -> usize {
        self.partial_size.into()
    }

    /// Whether every order of operands gives the same bits.
    #[inline]
    pub(crate) fn order_free(&self) -> bool {
        self.table.order_free
    }

    /// Reduces `operands` arrays of `count` elements by the pairwise tree, with the lower index on
    /// the left. Raw and partial operands may be mixed.
    ///
    /// # Safety
    /// There is at least one operand, and `operand` gives the same answer for an
    /// index each time. Every pointer but a null `target.copy` is valid for `count`
    /// elements of its width, at any alignment. `target.ptr` and `target.copy` may
    /// each equal an operand of the same width, and overlap nothing otherwise.
    #[inline]
    pub(crate) unsafe fn reduce(
        &self,
        count: usize,
        operands: usize,
        operand: impl Fn(usize) -> Operand,
        target: Target,
    ) {
        if operands == 2 {
            let (left, right) = (operand(0), operand(1));
            if self.is_wide(left) == self.is_wide(right) {
                // SAFETY: both have one width, and the caller guarantees the rest.
                return unsafe { self.reduce_two(count, left, right, target) };
            }
        }
        // SAFETY: the caller's promise, unchanged.
        unsafe { self.reduce_any(count, operands, &operand, target) }
    }

    /// # Safety
    /// As [`Kernel::reduce`], with operands of one width.
    #[inline]
    unsafe fn reduce_two(&self, count: usize, left: Operand, right: Operand, target: Target) {
        let passes = self.table.two[usize::from(left.partial)];
        // SAFETY: these passes take two inputs of `left`'s width.
        unsafe { self.run(passes, &[left.ptr, right.ptr], count, left.partial, target) }
    }

    /// # Safety
    /// As [`Kernel::reduce`].
    unsafe fn reduce_any(&self, count: usize, operands: usize, operand: Operands, target: Target) {
        assert!(operands > 0, "a reduction needs an operand");
        // SAFETY: the caller's promise, unchanged.
        unsafe {
            if !self.reduce_fused(count, 0, operands, operand, target) {
                self.reduce_tiled(count, operands, operand, target, false);
            }
        }
    }

    /// [`reduce`](Self::reduce) by the fold `((0+1)+2)+3` rather than the tree.
    ///
    /// # Safety
    /// As [`Kernel::reduce`], with two or more operands.
    pub(super) unsafe fn reduce_ascending(
        &self,
        count: usize,
        operands: usize,
        operand: Operands,
        target: Target,
    ) {
        // SAFETY: the caller's promise, unchanged.
        unsafe { self.reduce_tiled(count, operands, operand, target, true) }
    }

    /// Reduces operands `first..first + len` if a single pass can, and returns whether it did.
    ///
    /// # Safety
    /// As [`Kernel::reduce`].
    #[inline]
    unsafe fn reduce_fused(
        &self,
        count: usize,
        first: usize,
        len: usize,
        operand: Operands,
        target: Target,
    ) -> bool {
        match (len, &self.table.more) {
            (1, _) => {
                let only = operand(first);
                let passes = self.table.one[usize::from(only.partial)];
                // SAFETY: these passes take one input of that width.
                unsafe { self.run(passes, &[only.ptr], count, only.partial, target) };
                true
            }
            (3 | 4, Some(more)) => {
                let mut inputs = [ptr::null(); 4];
                for (index, input) in inputs[..len].iter_mut().enumerate() {
                    let next = operand(first + index);
                    if self.is_wide(next) {
                        return false;
                    }
                    *input = next.ptr;
                }
                // SAFETY: these passes take `len` inputs of the raw width.
                unsafe { self.run(more[len - 3], &inputs, count, false, target) };
                true
            }
            _ => false,
        }
    }

    /// # Safety
    /// As [`Kernel::reduce`], with two or more operands.
    #[inline(never)]
    unsafe fn reduce_tiled(
        &self,
        count: usize,
        operands: usize,
        operand: Operands,
        target: Target,
        is_ascending: bool,
    ) {
        let mut scratch = MaybeUninit::<Tiles>::uninit();
        // Descending into a right subtree keeps one more tile in use, for the left one's result,
        // and at least halves the number of operands.
        let tiles = operands.ilog2() as usize + 1;
        let tile_bytes = size_of::<Tiles>() / tiles / CACHE_LINE * CACHE_LINE;
        let tile_len = tile_bytes / self.partial_size();
        let mut at = 0;
        while at < count {
            let shifted = |index| {
                let Operand { ptr, partial } = operand(index);
                Operand { ptr: ptr.wrapping_add(at * self.width(partial)), partial }
            };
            let offset = at * self.width(target.partial);
            let copy =
                if target.copy.is_null() { target.copy } else { target.copy.wrapping_add(offset) };
            let target = Target { ptr: target.ptr.wrapping_add(offset), copy, ..target };
            let count = tile_len.min(count - at);
            let tree = TileTree { kernel: self, operand: &shifted, count, tile_bytes };
            let tiles = scratch.as_mut_ptr().cast();
            // SAFETY: the shifted pointers have `count` elements left, and the scratch
            // has `1 + log2(operands)` tiles of at least that many partial results.
            unsafe {
                match is_ascending {
                    true => tree.fold(operands, tiles, target),
                    false => tree.join(0, operands, tiles, target),
                }
            }
            at += count;
        }
    }

    /// # Safety
    /// `passes` take these inputs, whose width `partial` gives; else as [`Kernel::reduce`].
    #[inline]
    unsafe fn run(
        &self,
        passes: [PassFn; 2],
        inputs: &[*const u8],
        count: usize,
        partial: bool,
        target: Target,
    ) {
        let pass = passes[usize::from(target.partial)];
        let bytes = count * self.width(partial);
        // SAFETY: the table came from a supported level, and the caller guarantees the rest.
        unsafe { pass(inputs.as_ptr(), target.ptr, target.copy, bytes, self.scale) }
    }

    #[inline]
    fn width(&self, partial: bool) -> usize {
        if partial { self.partial_size() } else { self.raw_size() }
    }

    /// Whether `operand`'s elements are wider than raw ones.
    #[inline]
    fn is_wide(&self, operand: Operand) -> bool {
        self.table.widens & operand.partial
    }
}

pub(super) type Operands<'a> = &'a dyn Fn(usize) -> Operand;

/// Evaluates a reduction over one tile's length of every operand.
///
/// Its methods are safe to call when the operands and the target are as
/// [`Kernel::reduce`] asks, and `tiles` starts `1 + log2(len)` free tiles. The
/// target may be the first of those.
struct TileTree<'a> {
    kernel: &'a Kernel,
    operand: Operands<'a>,
    count: usize,
    tile_bytes: usize,
}

impl TileTree<'_> {
    /// Reduces `len` operands from `first` on, two or more, into `target` by way of their two
    /// subtrees.
    unsafe fn join(&self, first: usize, len: usize, tiles: *mut u8, target: Target) {
        let left_len = super::left_subtree(len);
        let next_tiles = tiles.wrapping_add(self.tile_bytes);
        // SAFETY: the left subtree's result takes the first tile, and the right
        // subtree, which has at most half the operands, gets all the others.
        unsafe {
            let left = self.subtree(first, left_len, tiles);
            let right = self.subtree(first + left_len, len - left_len, next_tiles);
            self.combine(left, right, tiles, target);
        }
    }

    /// Reduces the first `len` operands, two or more, into `target` from left to right.
    unsafe fn fold(&self, len: usize, tiles: *mut u8, target: Target) {
        let running = Target { ptr: tiles, copy: ptr::null_mut(), partial: true };
        let mut left = (self.operand)(0);
        for index in 1..len {
            let into = if index + 1 == len { target } else { running };
            // SAFETY: the running result is in the first tile, and no operand is in the second.
            unsafe { self.combine(left, (self.operand)(index), tiles, into) };
            left = Operand { ptr: tiles, partial: true };
        }
    }

    /// Reduces two values of any width. If `left` is in a tile it is the first, and `right` the second.
    unsafe fn combine(
        &self,
        mut left: Operand,
        mut right: Operand,
        tiles: *mut u8,
        target: Target,
    ) {
        let next_tiles = tiles.wrapping_add(self.tile_bytes);
        // SAFETY: a value that needs widening is raw, so it lies outside the tiles, and its tile is free.
        unsafe {
            match (self.kernel.is_wide(left), self.kernel.is_wide(right)) {
                (false, true) => left = self.widen(left, tiles),
                (true, false) => right = self.widen(right, next_tiles),
                _ => {}
            }
            self.kernel.reduce_two(self.count, left, right, target);
        }
    }

    /// The value of a subtree: a single operand where it lies, or else a result in the first tile.
    unsafe fn subtree(&self, first: usize, len: usize, tiles: *mut u8) -> Operand {
        if len == 1 {
            return (self.operand)(first);
        }
        let target = Target { ptr: tiles, copy: ptr::null_mut(), partial: true };
        // SAFETY: the first tile is free, and holds `count` partial results.
        unsafe {
            if !self.kernel.reduce_fused(self.count, first, len, self.operand, target) {
                self.join(first, len, tiles, target);
            }
        }
        Operand { ptr: tiles, partial: true }
    }

    /// Converts a raw operand to partial results, in the first tile.
    unsafe fn widen(&self, raw: Operand, tiles: *mut u8) -> Operand {
        let target = Target { ptr: tiles, copy: ptr::null_mut(), partial: true };
        // SAFETY: a raw operand lies outside the tiles, so the first is still free.
        unsafe { self.kernel.run(self.kernel.table.one[0], &[raw.ptr], self.count, false, target) };
        Operand { ptr: tiles, partial: true }
    }
}
