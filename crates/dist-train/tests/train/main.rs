//! The crate through its public API. Ranks are threads, except where they are killed.

mod adamw;
mod batches;
mod checkpoint;
mod gradients;
mod model;
mod norm;
mod toy;
