//! A rank's trouble with a file, and how all ranks come to report the same.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use dist_comm::Communicator;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Fault {
    /// Unlike a path, this can be serialized even if it is no UTF-8.
    path: std::ffi::OsString,
    reason: String,
}

impl Fault {
    pub(super) fn new(path: impl Into<PathBuf>, reason: impl Display) -> Self {
        Self { path: path.into().into_os_string(), reason: reason.to_string() }
    }

    /// For `map_err`: the system or a parser would not let this rank do `action` to `path`.
    pub(super) fn cannot<E: Display>(action: &str, path: &Path) -> impl Fn(E) -> Self {
        move |cause| Self::new(path, format!("cannot {action} it: {cause}"))
    }

    pub(super) fn of(error: Error, folder: &Path) -> Self {
        match error {
            Error::Checkpoint { path, reason, .. } => Self::new(path, reason),
            other => Self::new(folder, other),
        }
    }

    pub(super) fn found_by(self, rank: usize) -> Error {
        Error::Checkpoint { path: self.path.into(), reason: self.reason, rank }
    }
}

/// This rank's value, if no rank has a fault. Collective.
#[track_caller]
pub(super) fn agree<T>(world: &Communicator, own: Result<T, Fault>) -> Result<T> {
    let (value, fault) = own.map_or_else(|fault| (None, Some(fault)), |value| (Some(value), None));
    let mut faults = world.all_gather_value(&fault)?.into_iter().enumerate();
    match faults.find_map(|(rank, fault)| Some(fault?.found_by(rank))) {
        Some(error) => Err(error),
        None => Ok(value.expect("this rank had no fault either")),
    }
}

/// Gives all ranks the outcome of what rank 0 does. Collective.
#[track_caller]
pub(super) fn on_rank_0<T: Serialize + DeserializeOwned + Default>(
    world: &Communicator,
    work: impl FnOnce() -> Result<T, Fault>,
) -> Result<T> {
    let mut outcome = if world.rank() == 0 { work() } else { Ok(T::default()) };
    world.broadcast_value(&mut outcome, 0)?;
    outcome.map_err(|fault| fault.found_by(0))
}
