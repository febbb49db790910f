//! Collectives and messages between ranks, over shared memory and TCP.
//!
//! A [`Communicator`] forms over any [`dist_rdzv::Exchange`]. Reductions have the same bits on every
//! transport and layout, and a call that cannot finish returns an error that names the rank at fault.
//!
//! ```
//! use dist_comm::dist_rdzv::{MemoryStore, StoreExchange};
//! use dist_comm::{Communicator, Op, Options};
//!
//! let store = MemoryStore::new();
//! std::thread::scope(|threads| {
//!     for rank in 0..3 {
//!         let mut exchange = StoreExchange::new(store.clone(), rank, 3);
//!         threads.spawn(move || {
//!             let world = Communicator::join(&mut exchange, Options::default()).unwrap();
//!             let mut values = [world.rank() as f32; 4];
//!             world.all_reduce(&mut values, Op::Sum).unwrap();
//!             assert_eq!(values, [3.0; 4]);
//!         });
//!     }
//! });
//! ```
//!
//! The feature `serde` adds collectives on serde values, `cuda` and `nccl` fill [`device`], and `rdma`
//! adds experimental RDMA links.

mod api;
mod backend;
mod call;
mod control;
pub mod device;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod group;
mod id;
mod link;
mod mlx_ring;
mod options;
mod plain;
mod process;
mod progress;
mod rdma;
mod recent;
mod reduce;
mod shards;
mod sys;

#[doc(hidden)]
pub use api::spawning;
pub use api::{
    ANY_SOURCE, ANY_TAG, Communicator, InterCommunicator, Mesh, Nonblocking, Operator,
    OutputBuffer, Request, Root, ShardReducer, SharedBuffer, SourceFilter, StepAgreement,
    TagFilter, Transport,
};
pub use backend::{check_backend, is_available};
pub use control::whereabouts;
pub use error::{Error, ErrorKind, Party, Peer, Result};
pub use group::Status;
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use options::{Fault, Options, Order};
pub use plain::Plain;
#[doc(hidden)]
pub use rdma::probe as probe_rdma;
pub use reduce::{Dtype, Element, Op, vector_level};
pub use shards::{Samples, Shards};
pub use {dist_env, dist_rdzv};

/// Ignores poison. No user code runs under our locks, and closing must work while unwinding.
#[inline]
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Tells the user on stderr, in one write. Unlike `eprintln!`, it never panics on a closed stream.
fn notify(text: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("distworld: {text}\n").as_bytes());
}
