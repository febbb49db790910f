//! The parts of data-parallel training that no framework has a say in. `dist-candle` and `dist-burn` are
//! thin layers over them, and so can be an adapter for another framework.
//!
//! | Item | Job |
//! |---|---|
//! | [`Model`], [`broadcast_weights`], [`weights_hash`] | A framework's weights, and keeping them equal on all ranks |
//! | [`GradientReducer`] | The mean of many gradients, through buckets |
//! | [`SquareSum`], [`clip_norm`] | A global norm whose bits do not depend on who holds which values |
//! | [`ShardedAdamW`] | An optimizer whose state is divided among the ranks |
//! | [`Batches`], [`Progress`] | Which samples each step takes |
//! | [`checkpoint`] | Saving on some ranks, and loading on any number |
//!
//! ```
//! use dist_comm::Dtype;
//! use dist_train::{GradientReducer, Parameter, Values};
//!
//! # let world = dist_comm::Communicator::alone();
//! let parameters = [Parameter::new("bias", Dtype::F32, [2])];
//! let mut reducer = GradientReducer::new(&world, &parameters)?;
//! reducer.accumulate(vec![Some(Values::F32(vec![1.0, 2.0]))])?;
//! reducer.accumulate(vec![Some(Values::F32(vec![3.0, 4.0]))])?;
//! assert_eq!(reducer.all_reduce()?, Some(vec![Some(Values::F32(vec![2.0, 3.0]))]));
//! # Ok::<(), dist_train::Error>(())
//! ```

#![forbid(unsafe_code)]

mod adamw;
mod batches;
pub mod checkpoint;
mod error;
mod gradients;
mod model;
mod norm;
mod values;

pub use adamw::{AdamWSettings, ShardedAdamW};
pub use batches::{Batch, Batches, LastBatch, Progress};
pub use error::{Error, Result};
pub use gradients::GradientReducer;
pub use model::{HostModel, Model, Parameter, broadcast_weights, weights_hash};
pub use norm::{SquareSum, clip_norm};
pub use values::Values;
