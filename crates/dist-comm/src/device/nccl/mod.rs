//! Bindings to NCCL, which is loaded at run time. Knows nothing of the host communicator or of
//! deadlines.

mod abi;
mod comm;
mod library;
mod operation;

pub(super) use comm::{AsyncState, NcclComm};
pub(super) use library::{Failure, Library, UniqueId, Version, is_switched_on};
pub(super) use operation::{NcclReduction, Operation, Transfer};
