//! Contracts from real launchers' environments, and from hand-made ones.

mod captures;
mod lists;
mod rdma;
mod typed;
