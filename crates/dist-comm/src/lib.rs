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
mod availability;
mod backend;
mod control;
pub mod device;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod link;
mod progress;
mod reduce;
mod runtime;
mod sys;
#[cfg(test)]
mod tests;
mod transport;
mod types;
mod util;

pub use api::{
    ANY_SOURCE, ANY_TAG, AnyRequest, Communicator, InterCommunicator, Mesh, Message, Nonblocking,
    Operator, OutputBuffer, Request, Root, Samples, ShardReducer, Shards, SharedBuffer,
    SourceFilter, StepAgreement, TagFilter, wait_some,
};
pub use api::{Pattern, SliceOp};
#[doc(hidden)]
pub use api::{grow, spawning};
pub use availability::{check_backend, is_available};
pub use control::status::{job_status, job_status_json, post_mortem};
pub use dist_env;
pub use dist_rdzv;
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use reduce::{Dtype, Element, Located, Op, Order, Plain, vector_level};
pub use transport::TransportKind as Transport;
#[doc(hidden)]
pub use transport::rdma::probe as probe_rdma;
pub use types::{Error, ErrorKind, Fault, NULL_PEER, Options, Party, Peer, Result, Status};
