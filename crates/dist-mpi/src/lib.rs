//! The interface of rsmpi 0.8, the crate `mpi`, on distworld. It needs no MPI library and no C compiler.
//!
//! This is an independent implementation, and no part of rsmpi. A program moves to it with two lines of
//! `Cargo.toml`, which also apply to its dependencies:
//!
//! ```toml
//! [patch.crates-io]
//! mpi = { git = "URL of distworld's repository" }
//! ```
//!
//! ```
//! # use dist_mpi as mpi;
//! use mpi::collective::SystemOperation;
//! use mpi::traits::*;
//!
//! let universe = mpi::initialize().unwrap();
//! let world = universe.world();
//! let mut ranks = 0;
//! world.all_reduce_into(&1, &mut ranks, SystemOperation::sum());
//! assert_eq!(ranks, world.size());
//! ```
//!
//! # Panics
//! Where a call has no `Result`, an error is a panic. Its message names the rank at fault and the caller's
//! line: for a rank that died, for calls or types that do not match, and for a deadlock.
//!
//! # What is left out
//! Raw handles and the C functions, so a program that uses them fails to compile:
//!
//! ```compile_fail,E0599
//! # use dist_mpi::traits::*;
//! dist_mpi::topology::SimpleCommunicator::world().as_raw();
//! ```
//!
//! ```compile_fail,E0425
//! unsafe { dist_mpi::ffi::MPI_Finalize() };
//! ```

pub mod attribute;
pub mod collective;
pub mod datatype;
pub mod environment;
mod handle;
pub mod point_to_point;
pub mod request;
pub mod topology;
mod wire;

use std::ffi::{NulError, c_int};

pub use environment::{
    Threading, initialize, initialize_with_threading, is_finalized, is_initialized, time,
    time_resolution,
};
pub use topology::Rank;

/// Every trait, for a glob import.
pub mod traits {
    #[cfg(feature = "derive")]
    pub use dist_mpi_derive::Equivalence;

    pub use crate::attribute::traits::*;
    pub use crate::collective::traits::*;
    pub use crate::datatype::traits::*;
    pub use crate::point_to_point::traits::*;
    pub use crate::topology::traits::*;
}

/// The one C type that a signature needs. There are no C functions.
pub mod ffi {
    /// What an [`UnsafeUserFunction`](crate::collective::UnsafeUserFunction) is given a pointer to. It says
    /// nothing of the datatype.
    #[allow(non_camel_case_types)]
    #[derive(Clone, Copy, Debug)]
    #[repr(transparent)]
    pub struct MPI_Datatype(pub(crate) usize);
}

/// What the code of `#[derive(Equivalence)]` calls.
#[doc(hidden)]
pub mod internal {
    pub use crate::datatype::fields::{Field, record};
}

/// An error code.
pub type Error = c_int;
/// A number of elements.
pub type Count = c_int;
/// What a message is marked with. It is not negative.
pub type Tag = c_int;
/// An address, or a distance in bytes.
pub type Address = isize;

/// The error of a spawn.
#[derive(Debug, thiserror::Error)]
pub enum MpiError {
    /// So many processes did not start, of so many. The cause has been printed on stderr.
    #[error("{0} of {1} processes could not be spawned")]
    Spawn(Rank, Rank),
    /// A program's name or an argument has a zero byte.
    #[error("a command has a zero byte in it")]
    StringNul(#[from] NulError),
}

/// The value, or a panic at the caller's line.
#[inline]
#[track_caller]
fn check<T>(result: distworld::Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

/// A count, a rank or a position, which must not be negative.
#[inline]
#[track_caller]
fn natural(name: &str, number: c_int) -> usize {
    match number.try_into() {
        Ok(number) => number,
        Err(_) => panic!("{name} is {number}, but cannot be negative"),
    }
}

#[inline]
#[track_caller]
fn to_count(number: usize) -> Count {
    match number.try_into() {
        Ok(count) => count,
        Err(_) => panic!("{number} is more than a `Count` can hold; use a larger datatype"),
    }
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
