//! NCCL, loaded at run time. Knows nothing of the host communicator or of deadlines.

mod abi;
mod handle;
mod library;
mod operation;

pub(super) use handle::{Handle, Progress};
pub(super) use library::{Failure, Library, UniqueId, Version};
pub(crate) use operation::{Operation, Reduction, Transfer};
