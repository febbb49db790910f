//! RDMA over libibverbs, which is loaded at run time.
//!
//! Decides which pairs of processes use it, and turns a connection that has proved itself into
//! rails. The stream over those is a wire like any other, so nothing above the links knows of it.

mod abi;
mod connect;
mod connectivity;
mod fabric;
mod library;
mod port;
mod queue;
mod rail;
mod stream;

use crate::types::Connectivity;
pub(crate) use connect::pair;
pub(crate) use connectivity::{
    is_cabled_ring, links_any, replaces_shared_memory, settle, uses_rdma,
};
pub(crate) use fabric::Fabric;
pub use fabric::probe;
pub(crate) use rail::Rail;
pub(crate) use stream::Rdma;
