//! Turns one Rust program into a world of cooperating processes.
//!
//! ```
//! use distworld::{Comm, Op};
//!
//! fn main() -> distworld::Result<()> {
//!     let world: Comm = distworld::init()?;
//!     let mut grads = vec![world.rank() as f32; 1024];
//!     world.all_reduce(&mut grads, Op::Sum)?;
//!     Ok(())
//! }
//! ```
//!
//! | Call | Under a launcher | With none |
//! |---|---|---|
//! | [`init`] | joins its world | a world of one |
//! | [`init_backend`] | joins its world, over a chosen [`Backend`] | an error if strict, or else a world of one |
//! | [`init_with`] | ignores it | joins the listed hosts |
//! | [`attach`] | joins its world | an error |
//! | [`bootstrap`], [`launch`] | joins its world | starts the configured ranks, and supervises them |
//!
//! The launchers are `distworld run`, torchrun, Open MPI's and MPICH's `mpiexec`, `srun` and
//! `mlx.launch`. With `DIST_JOIN` set, all but `init_with` join [a running job](Comm::grow). The collectives are the methods of [`Communicator`], which a [`Comm`]
//! dereferences to. [`testing`] runs a world inside an ordinary `#[test]`.
//!
//! | Feature | What it adds |
//! |---|---|
//! | `serde` | `broadcast_value` and `all_gather_value`, on any serde value |
//! | `nccl` | Collectives on GPU buffers: `Comm::device_comm`, and the rest of [`device`] |
//! | `cuda` | The part of [`device`] that needs no NCCL |
//! | `rdma` | [`Backend::Rdma`], which is experimental |

#![forbid(unsafe_code)]

mod comm;
mod elastic;
mod groups;
mod inter;
mod logs;
mod start;
pub mod testing;

pub use comm::{Comm, Mesh};
#[doc(no_inline)]
pub use dist_comm::device;
pub use dist_comm::{
    ANY_SOURCE, ANY_TAG, AnyRequest, Communicator, Complex, Dtype, Element, Error, ErrorKind,
    InterCommunicator, Message, NULL_PEER, Nonblocking, Op, Operator, Order, OutputBuffer, Party,
    Peer, Plain, Request, Result, Root, Samples, ShardReducer, Shards, SharedBuffer, SourceFilter,
    Status, StepAgreement, TagFilter, Transport, bf16, check_backend, f16, is_available, wait_some,
};
pub use dist_comm::{Located, Pattern, SliceOp};
pub use dist_env::{
    Backend, Endpoint, Error as EnvironmentError, Key, Launcher, ParseError, Rendezvous,
};
#[doc(no_inline)]
pub use dist_rdzv as rendezvous;
pub use dist_rdzv::Error as RendezvousError;
pub use dist_spawn::{Bind, Children, Config, Devices, Error as LaunchError, RankExit, Report};
pub use elastic::{Elastic, ElasticState, Replicated, WorldChange};
pub use inter::InterComm;
#[doc(hidden)]
pub use logs::start_logs;
pub use start::{
    Role, attach, bootstrap, default_group, init, init_backend, init_through, init_with, launch,
};
