//! The RDMA transport, over libibverbs, which is loaded at run time.
//!
//! `fabric` opens this process's ports, and `connect` connects a queue pair on each port that leads to
//! a peer. A `rail` adds credits to one queue pair, and `stream` stripes the bytes over the rails.

mod abi;
mod address;
mod choice;
mod connect;
mod fabric;
mod library;
mod locked;
mod port;
mod queue;
mod rail;
mod stream;

pub(super) use connect::RdmaConnector;
pub use fabric::probe;
pub(crate) use fabric::{Fabric, Placement};
