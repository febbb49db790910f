//! AdamW with its state divided among the ranks.

use std::ops::Range;

use candle_core::Tensor;
use candle_nn::{ParamsAdamW, VarMap};
use dist_train::checkpoint::Checkpoint;
use dist_train::{AdamWSettings, Model, Progress};
use distworld::{Comm, Shards};

#[cfg(doc)]
use crate::DataParallel;
use crate::error::Result;
use crate::variables::Variables;

/// Takes the place of both [`DataParallel`] and candle's `AdamW`, with 1/N of the latter's memory on each
/// of N ranks (ZeRO stage 1). Its state can be saved, and loaded by any number of ranks.
///
/// It computes on the CPU. [`dist_train::ShardedAdamW`] says how it treats the half types, and what a
/// failure leaves.
///
/// ```
/// # use candle_core::{DType, Device};
/// # let (world, varmap) = (distworld::init()?, candle_nn::VarMap::new());
/// # let weight = varmap.get(3, "weight", candle_nn::Init::Const(1.0), DType::F32, &Device::Cpu)?;
/// let optimizer = dist_candle::ShardedAdamW::new(&world, &varmap, Default::default())?;
/// let mut optimizer = optimizer.with_max_norm(1.0);
/// optimizer.backward_step(&weight.sqr()?.sum_all()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[doc(alias = "ZeRO")]
pub struct ShardedAdamW {
    world: Comm,
    variables: Variables,
    optimizer: dist_train::ShardedAdamW,
}

impl ShardedAdamW {
    /// As [`DataParallel::new`]. Collective.
    #[track_caller]
    pub fn new(world: &Comm, varmap: &VarMap, params: ParamsAdamW) -> Result<Self> {
        let (variables, mut settings) = (Variables::new(world, varmap)?, AdamWSettings::default());
        (settings.learning_rate, settings.weight_decay) = (params.lr, params.weight_decay);
        (settings.beta1, settings.beta2, settings.epsilon) =
            (params.beta1, params.beta2, params.eps);
        let optimizer = dist_train::ShardedAdamW::new(world, variables.parameters(), settings)?;
        Ok(Self { world: world.clone(), variables, optimizer })
    }

    /// See [`DataParallel::with_shards`].
    #[must_use]
    pub fn with_shards(self, shards: Shards) -> Self {
        Self { optimizer: self.optimizer.with_shards(shards), ..self }
    }

    /// See [`DataParallel::with_max_norm`].
    #[must_use]
    pub fn with_max_norm(mut self, max_norm: f64) -> Self {
        self.optimizer.settings.max_norm = Some(max_norm);
        self
    }

    /// See [`DataParallel::freeze`]. Frozen variables have no state.
    #[must_use]
    pub fn freeze(mut self, is_frozen: impl Fn(&str) -> bool) -> Self {
        self.variables.freeze(is_frozen);
        self
    }

    /// See [`DataParallel::shards`].
    pub fn shards(&self) -> Range<usize> {
        self.optimizer.shards()
    }

    /// The rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.optimizer.settings.learning_rate
    }

    /// All ranks must set the same.
    pub fn set_learning_rate(&mut self, rate: f64) {
        self.optimizer.settings.learning_rate = rate;
    }

    /// [`accumulate`](Self::accumulate), and then [`step`](Self::step). Collective.
    #[track_caller]
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.accumulate(loss)?;
        self.step().map(drop)
    }

    /// See [`DataParallel::accumulate`].
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        Ok(self.optimizer.accumulate(self.variables.values(loss.backward()?)?)?)
    }

    /// Updates the weights by the mean of the gradients of all losses that any rank gave in this step, and
    /// returns that mean's norm before clipping. Collective.
    ///
    /// It gives `None` on all ranks once none has had a loss, so a rank whose data ends early keeps up with
    /// the others by `while optimizer.step()?.is_some() {}`, which every rank must then run.
    #[track_caller]
    pub fn step(&mut self) -> Result<Option<f64>> {
        Ok(self.optimizer.step(&mut self.variables)?)
    }

    /// After a grow: takes the state from the optimizer that the earlier ranks had, as
    /// [`dist_train::ShardedAdamW::take_over`] says. Collective.
    #[track_caller]
    pub fn take_over(&mut self, old: Option<&Self>) -> Result<bool> {
        Ok(self.optimizer.take_over(old.map(|old| &old.optimizer))?)
    }

    /// The bytes of state that this rank holds.
    pub fn state_bytes(&self) -> usize {
        self.optimizer.state_bytes()
    }

    /// See [`dist_train::weights_hash`]. Collective.
    #[track_caller]
    pub fn weights_hash(&mut self) -> Result<String> {
        Ok(dist_train::weights_hash(&self.world, &mut self.variables)?)
    }

    /// Saves the weights and the state, as [`Checkpoint::save`] says. Collective.
    #[track_caller]
    pub fn save(&mut self, checkpoint: &mut Checkpoint, progress: Progress) -> Result<()> {
        Ok(checkpoint.save(&self.world, &mut self.variables, &self.optimizer, progress)?)
    }

    /// Loads the weights and the state, as [`Checkpoint::load`] says. Collective.
    #[track_caller]
    pub fn load(&mut self, checkpoint: &mut Checkpoint) -> Result<Option<Progress>> {
        Ok(checkpoint.load(&self.world, &mut self.variables, &mut self.optimizer)?)
    }
}
