//! Data parallelism for any of candle's optimizers.

use std::ops::Range;

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_nn::VarMap;
use dist_train::checkpoint::Checkpoint;
use dist_train::{GradientReducer, Model, Progress};
use distworld::{Comm, Shards};

use crate::error::{Error, Result};
use crate::on_device::DeviceSums;
use crate::storage;
use crate::variables::Variables;

/// Gives every rank the mean of the gradients of all ranks' losses, so that their optimizers make the
/// same update.
///
/// A variable that only some ranks used counts as zero on the others. One that none used has no gradient,
/// as on one process. A variable that changes in the forward pass, as a batch norm's running mean does,
/// stays each rank's own. A `Var` that is not in the `VarMap` gets no gradient.
///
/// It belongs to one world, so make another after a shrink.
#[derive(Debug)]
#[doc(alias = "DDP")]
pub struct DataParallel {
    world: Comm,
    variables: Variables,
    reducer: GradientReducer,
    /// Takes the place of `reducer` where gradients can be reduced on their GPU.
    on_device: Option<DeviceSums>,
    max_norm: Option<f64>,
    norm: Option<f64>,
}

impl DataParallel {
    /// Gives every rank the weights of rank 0. The model must be complete by now. Collective.
    ///
    /// # Errors
    /// On all ranks, one that names a variable whose type or shape differs, or that some rank lacks.
    #[track_caller]
    pub fn new(world: &Comm, varmap: &VarMap) -> Result<Self> {
        let variables = Variables::new(world, varmap)?;
        let reducer = GradientReducer::new(world, variables.parameters())?;
        let are_on_gpu = variables.vars.iter().all(|var| var.device().is_cuda());
        let on_device = world.all(cfg!(feature = "cuda") && are_on_gpu)?.then(DeviceSums::default);
        Ok(Self { world: world.clone(), variables, reducer, on_device, max_norm: None, norm: None })
    }

    /// Makes each loss that of a logical shard, so that the mean has the same bits on any number of
    /// ranks. In every step a rank then gives one loss for each of its [`shards`](Self::shards), in order.
    #[must_use]
    pub fn with_shards(self, shards: Shards) -> Self {
        Self { reducer: self.reducer.with_shards(shards), on_device: None, ..self }
    }

    /// Scales each step's mean gradients down until their joint norm is at most this.
    #[must_use]
    #[doc(alias = "clip_grad_norm")]
    pub fn with_max_norm(self, max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }

    /// Drops the gradients of the variables with these names, so that they neither travel nor change.
    #[must_use]
    pub fn freeze(mut self, is_frozen: impl Fn(&str) -> bool) -> Self {
        self.variables.freeze(is_frozen);
        self
    }

    /// The logical shards of this rank. Without [`with_shards`](Self::with_shards) that is only the one
    /// with this rank's number.
    pub fn shards(&self) -> Range<usize> {
        self.reducer.shards()
    }

    /// [`accumulate`](Self::accumulate), and then [`reduce`](Self::reduce). Collective.
    #[track_caller]
    pub fn backward(&mut self, loss: &Tensor) -> Result<GradStore> {
        self.accumulate(loss)?;
        self.reduce()?.ok_or_else(|| Error::invalid("the ranks count no loss in this step"))
    }

    /// Runs the backward pass of one of this step's losses, and keeps its gradients. It involves no other
    /// rank, and ranks need not have as many.
    #[doc(alias = "no_sync")]
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        self.accumulate_fresh(loss.backward()?)
    }

    /// The adapter's own part of `accumulate`, for the benchmark. It empties the tensors.
    #[doc(hidden)]
    pub fn accumulate_fresh(&mut self, store: GradStore) -> Result<()> {
        match &mut self.on_device {
            Some(sums) => sums.accumulate(self.variables.gradients(store)?),
            None => Ok(self.reducer.accumulate(self.variables.values(store)?)?),
        }
    }

    /// Ends a step, and gives the mean of the gradients of all losses that any rank gave in it. Collective.
    ///
    /// It gives `None` on all ranks once none has had a loss. So a rank whose data ends early keeps up with
    /// the others by `while let Some(grads) = parallel.reduce()? { optimizer.step(&grads)? }`, which every
    /// rank must then run.
    #[track_caller]
    #[doc(alias = "join")]
    pub fn reduce(&mut self) -> Result<Option<GradStore>> {
        let vars = &self.variables.vars;
        let means = if let Some(sums) = &mut self.on_device {
            let Some(mut means) = std::mem::take(sums).reduce(&self.world, vars)? else {
                return Ok(None);
            };
            self.norm = self.max_norm.map(|max| DeviceSums::clip(&mut means, max)).transpose()?;
            means
        } else {
            let Some(mut means) = self.reducer.all_reduce()? else { return Ok(None) };
            self.norm =
                self.max_norm.map(|max| dist_train::clip_norm(&mut means, max)).transpose()?;
            let tensor = |(mean, var): (Option<_>, _)| mean.map(|it| storage::from_values(it, var));
            let means = means.into_iter().zip(vars.iter().map(|var| var.as_tensor())).map(tensor);
            means.map(Option::transpose).collect::<Result<_>>()?
        };
        let mut store = GradStore::default();
        for (var, mean) in vars.iter().zip(means) {
            mean.map(|mean| store.insert(var, mean));
        }
        Ok(Some(store))
    }

    /// The norm that the last step's gradients had before [clipping](Self::with_max_norm), if that is on.
    pub fn norm(&self) -> Option<f64> {
        self.norm
    }

    /// See [`dist_train::weights_hash`]. Collective.
    #[track_caller]
    pub fn weights_hash(&mut self) -> Result<String> {
        Ok(dist_train::weights_hash(&self.world, &mut self.variables)?)
    }

    /// Saves the weights, as [`Checkpoint::save`] says. candle's optimizers keep their state to themselves,
    /// so only with `SGD` does a run go on exactly; [`ShardedAdamW`](crate::ShardedAdamW) saves its own.
    #[track_caller]
    pub fn save(&mut self, checkpoint: &mut Checkpoint, progress: Progress) -> Result<()> {
        Ok(checkpoint.save(&self.world, &mut self.variables, &(), progress)?)
    }

    /// Loads the weights, as [`Checkpoint::load`] says.
    #[track_caller]
    pub fn load(&mut self, checkpoint: &mut Checkpoint) -> Result<Option<Progress>> {
        Ok(checkpoint.load(&self.world, &mut self.variables, &mut ())?)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};
    use candle_nn::Init;

    use super::*;

    /// The GPU's route makes only tensor calls, so it can run on the CPU.
    #[test]
    fn the_route_for_gpus_gives_what_the_hosts_does() {
        distworld::testing::threads(3, |world| {
            let [host, device] = [None, Some(DeviceSums::default())].map(|on_device| {
                let varmap = VarMap::new();
                let var = |name| varmap.get(3, name, Init::Const(2.0), DType::F32, &Device::Cpu);
                let vars = ["common", "rare", "unused"].map(|name| var(name).unwrap());
                let parallel = DataParallel::new(&world, &varmap).unwrap().with_max_norm(1.0);
                let mut parallel = DataParallel { on_device, ..parallel };
                for pass in 0..world.rank() {
                    let loss = (vars[0].sqr().unwrap() + (&vars[pass] * 3.0).unwrap()).unwrap();
                    parallel.accumulate(&loss.sum_all().unwrap()).unwrap();
                }
                let store = parallel.reduce().unwrap().unwrap();
                assert!(store.get(&vars[2]).is_none() && parallel.reduce().unwrap().is_none());
                let first = |at: usize| store.get(&vars[at]).unwrap().to_vec1::<f32>().unwrap()[0];
                [f64::from(first(0)), f64::from(first(1)), parallel.norm().unwrap()]
            });
            // The means are 6 and 1 in each of 3 elements.
            let norm = 111f64.sqrt();
            for (found, expected) in
                host.iter().chain(&device).zip([6.0 / norm, 1.0 / norm, norm].repeat(2))
            {
                assert!((found - expected).abs() < 1e-5, "{host:?} and {device:?}");
            }
        });
    }
}
