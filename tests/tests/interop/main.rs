//! Tests that need another system or root. `cargo xtask interop` provides those and runs this.
//!
//! A topic is a module. Each peer has one case that always runs; the rest are marked
//! `#[ignore = "--full"]`. The local Slurm is started only for tests with `slurm` in their names.

mod encryption;
mod generate;
mod gpu;
mod hosts;
mod huge;
mod launchers;
mod nextest;
mod oracles;
mod peers;
mod rdma;
mod rsmpi;
mod torch;
mod training;
