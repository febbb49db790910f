//! Data parallelism for a training loop of the user's.

use std::ops::Range;

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;
use dist_train::checkpoint::Checkpoint;
use dist_train::{Error, GradientReducer, Model, Progress, Result};
use distworld::{Comm, Shards};

use crate::module::{Weights, give_gradients, take_gradients};
use crate::optimizer::{Loader, Share};

/// Gives every rank the mean of the gradients of all ranks' losses, so that their optimizers make the
/// same update.
///
/// A parameter that only some ranks used counts as zero on the others. One that none used, or that is
/// frozen, has no gradient. A running statistic, as a batch norm has, stays each rank's own.
///
/// Its calls take the model as it is after the last update. It belongs to one world, so make another after
/// a shrink.
#[derive(Debug)]
#[doc(alias = "DDP")]
pub struct DataParallel {
    world: Comm,
    reducer: GradientReducer,
    max_norm: Option<f64>,
    norm: Option<f64>,
}

impl DataParallel {
    /// Gives every rank's model the weights of rank 0. Collective.
    ///
    /// # Errors
    /// On all ranks, one that names a parameter whose type or shape differs, or that some rank lacks.
    #[track_caller]
    pub fn new(world: &Comm, model: &mut impl Module) -> Result<Self> {
        let mut weights = Weights::of(model)?;
        dist_train::broadcast_weights(world, &mut weights.model, 0)?;
        weights.write_to(model);
        let reducer = GradientReducer::new(world, weights.model.parameters())?;
        Ok(Self { world: world.clone(), reducer, max_norm: None, norm: None })
    }

    /// Makes each loss that of a logical shard, so that the mean has the same bits on any number of
    /// ranks. In every step a rank then gives one loss for each of its [`shards`](Self::shards), in order.
    #[must_use]
    pub fn with_shards(self, shards: Shards) -> Self {
        Self { reducer: self.reducer.with_shards(shards), ..self }
    }

    /// Scales each step's mean gradients down until their joint norm is at most this. burn's own clipping
    /// takes one tensor at a time, and works as on one process.
    #[must_use]
    pub fn with_max_norm(self, max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }

    /// The logical shards of this rank. Without [`with_shards`](Self::with_shards) that is only the one
    /// with this rank's number.
    pub fn shards(&self) -> Range<usize> {
        self.reducer.shards()
    }

    /// Runs the backward pass, [accumulates](Self::accumulate) its gradients, and [reduces](Self::reduce)
    /// them. Collective.
    #[track_caller]
    pub fn backward<const D: usize>(
        &mut self,
        model: &impl Module,
        loss: &Tensor<D>,
    ) -> Result<GradientsParams> {
        self.accumulate(model, GradientsParams::from_grads(loss.backward(), model))?;
        let none = || Error::InvalidArgument("the ranks count no loss in this step".into());
        self.reduce(model)?.ok_or_else(none)
    }

    /// Keeps the gradients of one of this step's losses. It involves no other rank, and ranks need not have
    /// as many.
    pub fn accumulate(&mut self, model: &impl Module, gradients: GradientsParams) -> Result<()> {
        self.reducer.accumulate(take_gradients(model, gradients)?)
    }

    /// Ends a step, and gives the mean of the gradients of all losses that any rank gave in it. Collective.
    ///
    /// It gives `None` on all ranks once none has had a loss. So a rank whose data ends early keeps up with
    /// the others by updating its model until then, which every rank must then do.
    #[track_caller]
    #[doc(alias = "join")]
    pub fn reduce(&mut self, model: &impl Module) -> Result<Option<GradientsParams>> {
        let Some(mut means) = self.reducer.all_reduce()? else { return Ok(None) };
        self.norm = self.max_norm.map(|max| dist_train::clip_norm(&mut means, max)).transpose()?;
        give_gradients(model, means).map(Some)
    }

    /// The norm that the last step's gradients had before [clipping](Self::with_max_norm), if that is on.
    pub fn norm(&self) -> Option<f64> {
        self.norm
    }

    /// See [`dist_train::weights_hash`]. Collective.
    #[track_caller]
    pub fn weights_hash(&self, model: &impl Module) -> Result<String> {
        dist_train::weights_hash(&self.world, &mut Weights::of(model)?.model)
    }

    /// Saves the weights and the optimizer's state, as [`Checkpoint::save`] says. Collective.
    #[track_caller]
    pub fn save(
        &self,
        checkpoint: &mut Checkpoint,
        model: &impl Module,
        optimizer: &ModuleOptimizer,
        progress: Progress,
    ) -> Result<()> {
        let mut weights = Weights::of(model)?;
        let state = Share::new(&self.world, &weights, optimizer.to_record(), None)?;
        checkpoint.save(&self.world, &mut weights.model, &state, progress)
    }

    /// Loads them, as [`Checkpoint::load`] says. An error changes neither. Collective.
    #[track_caller]
    pub fn load(
        &self,
        checkpoint: &mut Checkpoint,
        model: &mut impl Module,
        optimizer: &mut ModuleOptimizer,
    ) -> Result<Option<Progress>> {
        let (mut weights, mut loaded) = (Weights::of(model)?, None);
        let mut state = Loader::new(&weights, |record, _| {
            Ok(loaded.insert(optimizer.clone().load_record(record)).to_record().len())
        });
        let progress = checkpoint.load(&self.world, &mut weights.model, &mut state)?;
        if let Some(loaded) = loaded {
            weights.write_to(model);
            *optimizer = loaded;
        }
        Ok(progress)
    }
}
