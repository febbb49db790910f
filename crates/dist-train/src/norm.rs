//! The Euclidean norm of many tensors, and clipping by it.

use std::fmt;

use dist_comm::Communicator;

use crate::error::{Error, Result, require};
use crate::values::{Float, Values, each_type};

/// The bits of an f64's fraction.
const FRACTION: u32 = 52;
/// The exponent field of infinity and NaN.
const NOT_FINITE: usize = 0x7ff;

/// A sum of squares with no rounding in the sum. So its [`norm`](Self::norm) has the same bits however
/// the values were ordered, cut into pieces or divided among ranks.
///
/// ```
/// # use dist_train::{SquareSum, Values};
/// # let world = dist_comm::Communicator::alone();
/// let mut sum = SquareSum::default();
/// sum.add(&Values::F32(vec![3.0, 4.0])); // This rank's part of the gradients.
/// sum.all_reduce(&world)?;
/// assert_eq!(sum.norm(), 5.0);
/// # Ok::<(), dist_train::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct SquareSum {
    /// For each exponent of an f64, the integer sum of the significands of the squares that have it.
    bins: Box<[u128; NOT_FINITE + 1]>,
}

impl Default for SquareSum {
    fn default() -> Self {
        Self { bins: Box::new([0; _]) }
    }
}

impl SquareSum {
    /// Adds the square of each value. Only the square of an f64 is rounded.
    pub fn add(&mut self, values: &Values) {
        each_type!(values, values => self.add_slice(values))
    }

    fn add_slice<T: Float>(&mut self, values: &[T]) {
        for value in values {
            let value: f64 = num_traits::AsPrimitive::as_(*value);
            let bits = (value * value).to_bits();
            let significand = bits & ((1 << FRACTION) - 1) | 1 << FRACTION;
            self.bins[(bits >> FRACTION) as usize & NOT_FINITE] += u128::from(significand);
        }
    }

    /// Makes this the sum of all ranks' sums. Collective.
    #[track_caller]
    pub fn all_reduce(&mut self, world: &Communicator) -> Result<()> {
        Ok(world.all_reduce(&mut self.bins[..], u128::saturating_add)?)
    }

    /// The square root of the sum. It is infinite if any value was infinite or NaN.
    pub fn norm(&self) -> f64 {
        // Bin 0 has zeros, and squares that are too small for a normal f64.
        let filled = self.bins.iter().enumerate().skip(1).filter(|(_, sum)| **sum > 0);
        let value = |(exponent, sum): (usize, &u128)| {
            *sum as f64 / (1u64 << FRACTION) as f64 * f64::from_bits((exponent as u64) << FRACTION)
        };
        filled.map(value).fold(0.0, |sum, value| sum + value).sqrt()
    }
}

impl fmt::Debug for SquareSum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SquareSum").field("norm", &self.norm()).finish()
    }
}

/// Scales gradients down until their joint norm is at most `max_norm`, and returns the norm that they
/// had. It involves no other rank, since each has all of an all-reduce's result.
///
/// # Errors
/// [`Error::NotFinite`], or if `max_norm` is not above zero.
#[doc(alias = "clip_grad_norm")]
pub fn clip_norm(gradients: &mut [Option<Values>], max_norm: f64) -> Result<f64> {
    let mut sum = SquareSum::default();
    gradients.iter().flatten().for_each(|values| sum.add(values));
    clip_by(&sum, gradients, max_norm)
}

/// The same, for some of the gradients whose squares are in `sum`.
pub(crate) fn clip_by(sum: &SquareSum, part: &mut [Option<Values>], max_norm: f64) -> Result<f64> {
    require!(max_norm > 0.0, "the greatest norm must be above zero, not {max_norm}");
    let norm = Some(sum.norm()).filter(|norm| norm.is_finite()).ok_or(Error::NotFinite)?;
    if norm > max_norm {
        part.iter_mut().flatten().for_each(|values| values.scale(max_norm / norm));
    }
    Ok(norm)
}
