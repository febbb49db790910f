//! Stores through which the processes of a job find each other.
//!
//! There are two traits. An [`Exchange`] gathers one small value from every rank, which is all that
//! joining needs. A [`Store`] is a full key-value map, in memory, in a
//! folder or behind a TCP port; [`StoreExchange`] makes an exchange of any store. [`join()`] picks
//! the right one for whatever launcher started this process.
//!
//! ```no_run
//! use std::time::{Duration, Instant};
//! use dist_rdzv::dist_env::{Contract, Vars};
//!
//! let contract = Contract::detect(&Vars::from_process())?.ok_or("no launcher started this")?;
//! let deadline = Instant::now() + Duration::from_secs(60);
//! let mut exchange = dist_rdzv::join(&contract, None, deadline, |warning| eprintln!("{warning}"))?;
//!
//! // Hands rank 0's token to everybody.
//! let mine: &[u8] = if exchange.rank() == 0 { b"token" } else { b"" };
//! assert_eq!(exchange.all_gather(mine, deadline)?[0], b"token");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod conformance;
mod deadline;
mod deadline_socket;
mod descriptors;
mod encryption;
mod error;
mod exchange;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
#[doc(hidden)]
pub mod guest;
mod interfaces;
mod join;
mod pmi;
mod pmix;
mod random;
mod relay;
mod reserved;
mod service;
mod stores;

pub use dist_env;
pub use error::{Error, Result, Warning};
pub use exchange::{Exchange, MAX_EXCHANGE_LEN, StoreExchange};
pub use join::{join, join_with};
pub use stores::tcp::{Access, TcpServer, TcpStore};
pub use stores::{FileStore, MAX_KEY_LEN, MAX_VALUE_LEN, MemoryStore, PrefixStore, Store};
#[doc(hidden)]
pub use {pmix::probe_pmix, stores::tcp::declare_exited};

/// Helpers for the other crates, which listen and dial as a store and its clients do. No part of the
/// stable API.
#[doc(hidden)]
pub mod dial {
    pub use crate::deadline::Backoff;
    pub use crate::descriptors::reserve_descriptors;
    pub use crate::encryption::{Encryptable, Role, is_altered, require_key};
    pub use crate::interfaces::Interfaces;
    pub use crate::relay::{Linger, Relay};
    pub use crate::stores::tcp::dial::{handshake_request, open, resolve};
    pub use crate::stores::tcp::loopback::check_loopback;
}
