//! Tests that need another system or root. `cargo xtask interop` provides those and runs this.
//!
//! A topic is a module. Each peer has one case that always runs; the rest are marked
//! `#[ignore = "--full"]`. The local Slurm is started only for tests with `slurm` in their names.

mod cut_off;
mod elastic;
mod generate;
mod gpu;
mod hosts;
mod huge;
mod mlx;
mod mlx_ring;
mod mpi;
mod mpi_collectives;
mod nextest;
mod peers;
mod slurm;
mod soft_roce;
mod supervisor;
mod supervisor_hosts;
mod tcp_store;
mod torchrun;
mod verbs_header;
