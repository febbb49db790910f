//! Reads what a launcher told this process: its rank, the size of its world, and how to find the
//! other ranks.
//!
//! Environment variables go in, and a typed [`Contract`] (the launch information) comes out. Its
//! [`Meeting`] is the bootstrap method: the store or launcher service through which ranks first
//! reach each other. Nothing here opens a socket or changes the environment, and the only files
//! read are the ones that `mlx.launch` names.
//!
//! ```
//! use dist_env::{Contract, Launcher, Vars};
//!
//! // A program would start from `Vars::from_process()`.
//! let vars = Vars::from_iter([
//!     ("RANK", "1"),
//!     ("WORLD_SIZE", "4"),
//!     ("MASTER_ADDR", "node0"),
//!     ("MASTER_PORT", "29500"),
//! ]);
//! let contract = Contract::detect(&vars)?.expect("these variables describe a rank");
//! assert_eq!((contract.launcher, contract.rank, contract.world), (Launcher::Torchrun, 1, Some(4)));
//! # Ok::<(), dist_env::Error>(())
//! ```

#![forbid(unsafe_code)]

mod contract;
mod detect;
mod device;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod hosts;
mod json_file;
mod launcher;
mod launchers;
mod meeting;
mod node_list;
mod rdma;
mod settings;
mod signs;
pub mod var;
mod vars;

pub use contract::{Contract, MAX_WORLD, Warning};
pub use device::device_for;
pub use error::{Error, ParseError, Result};
pub use launcher::Launcher;
pub use launchers::is_rank_variable;
pub use meeting::{Endpoint, Meeting, Rendezvous};
pub use rdma::{Cabling, RdmaPort};
pub use settings::{Backend, JobId, Key, LogLevel, Settings, parse_timeout};
pub use vars::Vars;
#[doc(hidden)]
pub use {detect::Detection, device::visible_devices, signs::Sign};
