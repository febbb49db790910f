//! Contracts from real launchers' environments, and from hand-made ones.

mod captures;
mod files;
mod rdma;
mod typed;
