//! Trains a burn model on several processes.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::optim::AdamConfig;
//! use burn::tensor::{Device, Distribution, Tensor};
//!
//! let (world, device) = (distworld::init()?, Device::flex().autodiff());
//! let (mut model, mut optimizer) = (LinearConfig::new(4, 1).init(&device), AdamConfig::new().init());
//! let mut parallel = dist_burn::DataParallel::new(&world, &mut model)?;
//!
//! let own_samples = Tensor::<2>::random([8, 4], Distribution::Default, &device);
//! let loss = model.forward(own_samples).square().mean();
//! let gradients = parallel.backward(&model, &loss)?;
//! model = optimizer.step(0.01, model, gradients);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`DataParallel`] is for a loop of your own. With the default feature `train`, `DataParallelStrategy`
//! does the same for burn's `Learner`. Gradients are reduced in the host's memory, so those of a GPU are
//! copied there and back.

#![forbid(unsafe_code)]

#[cfg(feature = "train")]
mod learner;
mod module;
mod optimizer;
mod parallel;

pub use dist_train::checkpoint::Checkpoint;
pub use dist_train::{Batch, Batches, Error, LastBatch, Progress, Result};
#[cfg(feature = "train")]
pub use learner::DataParallelStrategy;
pub use parallel::DataParallel;
#[doc(no_inline)]
pub use {dist_train, distworld};
