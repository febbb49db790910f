//! Our results and our bytes on the wire, against those of the systems that we work beside.

mod mlx_ring;
mod mpi_collectives;
mod tcp_store;
