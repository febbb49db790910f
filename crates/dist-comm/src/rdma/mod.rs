//! RDMA over libibverbs, which is loaded at run time.
//!
//! Decides which pairs of processes use it, and turns a connection that has proved itself into
//! rails. The stream over those is a wire like any other, so nothing above the links knows of it.

mod abi;
mod fabric;
mod library;
mod pairing;
mod port;
mod queue;
mod rail;
mod reach;

pub(crate) use fabric::Fabric;
pub use fabric::probe;
pub(crate) use pairing::pair;
pub(crate) use rail::Rail;
pub(crate) use reach::{
    Reach, is_cabled_ring, links_any, replaces_shared_memory, settle, uses_rdma,
};
