//! Trains a candle model on several processes.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
//!
//! let world = distworld::init()?;
//! let varmap = VarMap::new();
//! let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
//! let mut optimizer = AdamW::new_lr(varmap.all_vars(), 0.01)?;
//! let mut parallel = dist_candle::DataParallel::new(&world, &varmap)?;
//!
//! let own_samples = Tensor::randn(0f32, 1.0, (8, 4), &Device::Cpu)?;
//! let loss = model.forward(&own_samples)?.sqr()?.mean_all()?;
//! optimizer.step(&parallel.backward(&loss)?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Item | Job |
//! |---|---|
//! | [`DataParallel`] | Averages gradients over the ranks, for any of candle's optimizers |
//! | [`ShardedAdamW`] | Does that and the update, with the optimizer's state divided among the ranks |
//! | [`Collectives`] | Collectives on any `Tensor` |
//!
//! With the feature `cuda`, [`DataParallel`] and [`Collectives`] move CUDA tensors with NCCL. That code
//! has never run on a GPU. Otherwise a tensor that is not on the CPU is copied there and back.

#![forbid(unsafe_code)]

mod adamw;
mod collectives;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod on_device;
mod parallel;
mod storage;
mod variables;

pub use adamw::ShardedAdamW;
pub use collectives::Collectives;
pub use dist_train::checkpoint::Checkpoint;
pub use dist_train::{Batch, Batches, LastBatch, Progress};
pub use error::{Error, Result};
pub use parallel::DataParallel;
#[doc(no_inline)]
pub use {dist_train, distworld};
