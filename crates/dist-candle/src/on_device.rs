//! The mean of gradients that stay on their device, with one all-reduce for each variable.

use candle_core::{DType, Tensor, Var};
use distworld::{Comm, Op};

use crate::collectives::Collectives;
use crate::error::{Error, Result};

/// One step's gradients on this rank.
#[derive(Debug, Default)]
pub(crate) struct DeviceSums {
    passes: u64,
    sums: Vec<Option<Tensor>>,
}

impl DeviceSums {
    pub(crate) fn accumulate(&mut self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        self.sums.resize(gradients.len(), None);
        for (sum, gradient) in self.sums.iter_mut().zip(gradients) {
            let Some(gradient) = gradient.map(|gradient| gradient.detach()) else { continue };
            *sum = Some(match sum.take() {
                Some(sum) => {
                    let wide = if sum.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
                    (sum.to_dtype(wide)? + gradient.to_dtype(wide)?)?
                }
                None => gradient.contiguous()?,
            });
        }
        self.passes += 1;
        Ok(())
    }

    /// `None` if no rank has made a pass. Collective.
    pub(crate) fn reduce(
        mut self,
        world: &Comm,
        vars: &[Var],
    ) -> Result<Option<Vec<Option<Tensor>>>> {
        self.sums.resize(vars.len(), None);
        let mut users: Vec<_> = self.sums.iter().map(|sum| u64::from(sum.is_some())).collect();
        users.push(self.passes);
        world.all_reduce(&mut users, Op::Sum)?;
        let Some(passes @ 1..) = users.pop() else { return Ok(None) };
        let factor = world.size() as f64 / passes as f64;
        for ((sum, var), _) in self.sums.iter_mut().zip(vars).zip(users).filter(|it| it.1 > 0) {
            let mean =
                sum.take().map_or_else(|| var.zeros_like(), |sum| sum.to_dtype(var.dtype()))?;
            mean.all_reduce_in_place(world, Op::Mean)?;
            *sum = Some(if factor == 1.0 { mean } else { (mean * factor)? });
        }
        Ok(Some(self.sums))
    }

    /// As `dist_train::clip_norm`, but with the device's own order of summing.
    pub(crate) fn clip(means: &mut [Option<Tensor>], max_norm: f64) -> Result<f64> {
        if max_norm.is_nan() || max_norm <= 0.0 {
            return Err(Error::invalid(format!(
                "the greatest norm must be above zero, not {max_norm}"
            )));
        }
        let squares =
            |mean: &Tensor| mean.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar::<f64>();
        let norm = means.iter().flatten().map(squares).sum::<candle_core::Result<f64>>()?.sqrt();
        if !norm.is_finite() {
            return Err(dist_train::Error::NotFinite.into());
        }
        for mean in means.iter_mut().flatten().filter(|_| norm > max_norm) {
            *mean = (&*mean * (max_norm / norm))?;
        }
        Ok(norm)
    }
}
