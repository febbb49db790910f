//! Views typed slices as the bytes that are sent and received.

use std::any::TypeId;

use bytemuck::checked::CheckedBitPattern;
use bytemuck::{NoUninit, Zeroable};

/// A type that can travel as its bytes: any [`bytemuck::Pod`] type, and also `bool` and `char`.
///
/// Derive `Pod` and `Zeroable` on a `#[repr(C)]` struct to send it.
pub trait Plain: NoUninit + CheckedBitPattern + Zeroable + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Zeroable + Send + Sync> Plain for T {}

#[inline]
pub(crate) fn bytes_of<T: Plain>(data: &[T]) -> &[u8] {
    bytemuck::must_cast_slice(data)
}

/// A slice whose bytes may be overwritten with anything. A failed call can leave bytes that are no
/// valid `T`, such as 7 in a `bool`, so dropping this zeroes such elements. That costs nothing for
/// a `Pod` type.
pub(crate) struct Writable<'a, T: Plain>(&'a mut [T]);

impl<'a, T: Plain> Writable<'a, T> {
    #[inline]
    pub(crate) fn new(data: &'a mut [T]) -> Self {
        Self(data)
    }

    #[inline]
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `T` has no padding, and nothing reads the elements as `T` until `drop` has checked
        // them. This crate never leaks a `Writable` without also leaking the slice.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), size_of_val(self.0)) }
    }

    /// Whether `T` is `Pod`.
    #[inline(always)]
    pub(crate) fn accepts_any_bytes() -> bool {
        TypeId::of::<T>() == TypeId::of::<T::Bits>()
    }

    /// Zeroes the elements that are no valid `T`.
    ///
    /// # Safety
    /// The `len` elements at `start` must be initialized, and the caller's to write.
    #[inline]
    pub(crate) unsafe fn validate(start: *mut T, len: usize) {
        // The optimiser would remove the loop, but a debug build would not.
        if Self::accepts_any_bytes() {
            return;
        }
        for element in (0..len).map(|index| start.wrapping_add(index)) {
            // SAFETY: `element` is in range, and `Bits` is `T`'s layout with any bytes allowed.
            if !T::is_valid_bit_pattern(unsafe { &*element.cast::<T::Bits>() }) {
                // SAFETY: `element` is in range.
                unsafe { element.write(T::zeroed()) };
            }
        }
    }
}

impl<T: Plain> Drop for Writable<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the slice is borrowed exclusively.
        unsafe { Self::validate(self.0.as_mut_ptr(), self.0.len()) };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn invalid_elements_never_reach_the_user() {
        let mut flags = [true; 3];
        super::Writable::new(&mut flags).bytes().copy_from_slice(&[1, 7, 0]);
        assert_eq!(super::bytes_of(&flags), [1, 0, 0]);
    }
}
