//! Applies an operator of the user's that works in place, on elements that are each a run of values.
//!
//! The function gets aligned slices. An element is copied to scratch on the heap only if it is not
//! aligned, or if the function would overwrite an operand that is not the target.

use std::{ptr, slice};

use bytemuck::Pod;

use super::kernel::Operands;
use super::{Target, left_subtree};

/// Reduces `count` elements of `len` values each. It allocates at most `2 + log2(operands)` elements.
///
/// # Safety
/// As for [`Reducer::reduce`](super::Reducer::reduce).
pub(super) unsafe fn reduce_runs<T: Pod>(
    function: &impl Fn(&mut [T], &[T]),
    len: usize,
    is_ascending: bool,
    count: usize,
    operands: usize,
    operand: Operands,
    target: Target,
) {
    let (size, mut scratch) = (len * size_of::<T>(), Vec::new());
    let is_in_place = operands == 2
        && target.copy.is_null()
        && operand(0).ptr == target.ptr
        && operand(1).ptr != target.ptr
        && target.ptr.cast::<T>().is_aligned();
    for offset in (0..count).map(|index| index * size) {
        // SAFETY: the element is in range. The target is written only once no slice of an operand that
        // it overlaps is in use.
        let leaf = |which| unsafe { slice::from_raw_parts(operand(which).ptr.add(offset), size) };
        let element = Element { function, leaf: &leaf, len, is_ascending };
        if is_in_place {
            // SAFETY: the element is in range, aligned and apart from the right operand, and any bytes
            // are a valid `T`.
            let left = unsafe { slice::from_raw_parts_mut(target.ptr.add(offset).cast(), len) };
            element.combine_with_leaf(left, 1, &mut scratch);
            continue;
        }
        let value = element.reduce(0, operands, &mut scratch);
        for place in [target.ptr, target.copy].into_iter().filter(|place| !place.is_null()) {
            // SAFETY: the element is in range, and `value` is scratch.
            unsafe { ptr::copy_nonoverlapping(value.as_ptr().cast(), place.add(offset), size) };
        }
        scratch.push(value);
    }
}

/// One element of every operand. The methods take their buffers from `spare`, and leave them there.
struct Element<'a, F> {
    function: &'a F,
    leaf: &'a dyn Fn(usize) -> &'a [u8],
    len: usize,
    is_ascending: bool,
}

impl<F> Element<'_, F> {
    /// The reduction of `leaves` operands from `first` on.
    fn reduce<T: Pod>(&self, first: usize, leaves: usize, spare: &mut Vec<Vec<T>>) -> Vec<T>
    where
        F: Fn(&mut [T], &[T]),
    {
        // On up to three operands the tree is the ascending fold.
        if self.is_ascending || leaves <= 3 {
            let mut value = self.copy_of_leaf(first, spare);
            (first + 1..first + leaves)
                .for_each(|it| self.combine_with_leaf(&mut value, it, spare));
            return value;
        }
        let on_left = left_subtree(leaves);
        let mut left = self.reduce(first, on_left, spare);
        let right = self.reduce(first + on_left, leaves - on_left, spare);
        (self.function)(&mut left, &right);
        spare.push(right);
        left
    }

    fn combine_with_leaf<T: Pod>(&self, left: &mut [T], leaf: usize, spare: &mut Vec<Vec<T>>)
    where
        F: Fn(&mut [T], &[T]),
    {
        if let Ok(right) = bytemuck::try_cast_slice((self.leaf)(leaf)) {
            return (self.function)(left, right);
        }
        let right = self.copy_of_leaf(leaf, spare);
        (self.function)(left, &right);
        spare.push(right);
    }

    fn copy_of_leaf<T: Pod>(&self, leaf: usize, spare: &mut Vec<Vec<T>>) -> Vec<T> {
        let mut copy = spare.pop().unwrap_or_else(|| bytemuck::zeroed_vec(self.len));
        bytemuck::cast_slice_mut(&mut copy).copy_from_slice((self.leaf)(leaf));
        copy
    }
}

#[cfg(test)]
mod tests {
    use crate::reduce::{Reducer, UserOp};

    #[test]
    fn operands_may_have_any_alignment() {
        let append = |left: &mut [u64], right: &[u64]| {
            left.iter_mut().zip(right).for_each(|(left, right)| *left = *left * 10 + right)
        };
        let reducer = Reducer::User(UserOp::on_slices(2, &append));
        for [left_offset, right_offset] in [[0, 0], [0, 1], [1, 0], [3, 5]] {
            let mut memory = [[0u64; 5]; 2];
            let [left, right] = memory.each_mut().map(bytemuck::bytes_of_mut);
            let (left, right) = (&mut left[left_offset..][..32], &mut right[right_offset..][..32]);
            left.copy_from_slice(bytemuck::bytes_of(&[1u64, 2, 3, 4]));
            right.copy_from_slice(bytemuck::bytes_of(&[5u64, 6, 7, 8]));
            reducer.combine(left, right);
            assert_eq!(left, bytemuck::bytes_of(&[15u64, 26, 37, 48]));
            reducer.combine_into_right(left, right);
            assert_eq!(right, bytemuck::bytes_of(&[155u64, 266, 377, 488]));
        }
    }
}
