//! [`dist_mpi`] under the name `mpi`, so that `[patch.crates-io]` can put it in the place of rsmpi.
//!
//! It is an independent implementation of rsmpi's interface, and no part of that project. It is never
//! published.

pub use dist_mpi::*;
