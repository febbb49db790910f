//! A datatype's *signature*: its primitives in order, wherever they lie. MPI matches data by signature, so
//! three `i32` match a struct of three, and two structs match one that holds both.
//!
//! A signature of one primitive travels as that. A mixed one travels as bytes, with a hash that is the same
//! for any number of repetitions of it, so that only different data is a mismatch, or a message that ends
//! in the middle of a repetition.

use distworld::Dtype;

pub(crate) const PRIMITIVES: [Dtype; 13] = [
    Dtype::U8,
    Dtype::I8,
    Dtype::U16,
    Dtype::I16,
    Dtype::U32,
    Dtype::I32,
    Dtype::U64,
    Dtype::I64,
    Dtype::F32,
    Dtype::F64,
    Dtype::Bool,
    Dtype::ComplexF32,
    Dtype::ComplexF64,
];

const PRIME: u64 = (1 << 61) - 1;
const BASE: u64 = 0x0b7e_1516_28ae_d2a7;

/// What a datatype's bytes hold, as far as ranks compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    /// An index into [`PRIMITIVES`].
    Primitive(u8),
    Mixed(u32),
}

impl Element {
    pub(crate) const BYTE: Self = Self::Primitive(0);

    pub(super) const fn of(dtype: Dtype) -> Self {
        let mut index = 0;
        while PRIMITIVES[index] as u8 != dtype as u8 {
            index += 1;
        }
        Self::Primitive(index as u8)
    }

    #[inline]
    pub(crate) fn dtype(self) -> Option<Dtype> {
        match self {
            Self::Primitive(index) => Some(PRIMITIVES[usize::from(index)]),
            Self::Mixed(_) => None,
        }
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        self.dtype().map_or(1, Dtype::size)
    }
}

impl std::fmt::Display for Element {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.dtype() {
            Some(dtype) => write!(f, "{dtype}"),
            None => write!(f, "a struct of several types"),
        }
    }
}

/// A sequence of n primitives, as a number of n digits in base [`BASE`], modulo [`PRIME`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature {
    value: u64,
    /// The base to the power of n.
    scale: u64,
    /// A bit for each of the [`PRIMITIVES`] that occurs.
    primitives: u16,
}

impl Signature {
    pub(super) const EMPTY: Self = Self { value: 0, scale: 1, primitives: 0 };

    pub(super) const fn of(dtype: Dtype) -> Self {
        let Element::Primitive(index) = Element::of(dtype) else { unreachable!() };
        Self { value: index as u64 + 1, scale: BASE, primitives: 1 << index }
    }

    pub(super) fn then(self, next: Self) -> Self {
        Self {
            value: (multiply(self.value, next.scale) + next.value) % PRIME,
            scale: multiply(self.scale, next.scale),
            primitives: self.primitives | next.primitives,
        }
    }

    pub(super) fn repeat(self, times: u64) -> Self {
        power(self, times, Self::EMPTY, Self::then)
    }

    /// Repeating a number of n digits for ever gives the fraction `value / (BASE^n - 1)`, as 0.1212... is
    /// 12/99 and 1212/9999. So that fraction is the hash.
    pub(super) fn element(self) -> Element {
        match self.primitives.count_ones() {
            0 => Element::BYTE,
            1 => Element::Primitive(self.primitives.trailing_zeros() as u8),
            _ => {
                let inverse = power((self.scale + PRIME - 1) % PRIME, PRIME - 2, 1, multiply);
                Element::Mixed(multiply(self.value, inverse) as u32)
            }
        }
    }
}

fn multiply(left: u64, right: u64) -> u64 {
    // 2^61 is 1 modulo the prime, so the high part adds to the low.
    let product = u128::from(left) * u128::from(right);
    ((product as u64 & PRIME) + (product >> 61) as u64) % PRIME
}

fn power<T: Copy>(mut base: T, mut exponent: u64, one: T, times: impl Fn(T, T) -> T) -> T {
    let mut result = one;
    while exponent > 0 {
        if exponent & 1 == 1 {
            result = times(result, base);
        }
        (base, exponent) = (times(base, base), exponent >> 1);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetitions_have_one_element_and_other_sequences_another() {
        let [a, b] = [Dtype::F64, Dtype::I32].map(Signature::of);
        let pair = a.then(b);
        assert_eq!(a.repeat(7).then(Signature::EMPTY).element(), Element::of(Dtype::F64));
        assert_eq!(pair.repeat(1 << 40).element(), pair.element());
        assert_eq!(a.then(b.then(a).repeat(2)).then(b).element(), pair.element());
        for other in [b.then(a), pair.then(a), pair.then(b)] {
            assert_ne!(other.element(), pair.element());
        }
    }
}
