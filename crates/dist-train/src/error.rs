//! What can go wrong.

use std::path::PathBuf;

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A collective failed, perhaps since a rank was lost.
    #[error(transparent)]
    Comm(#[from] dist_comm::Error),
    /// Two ranks have different models. Every rank gets the same error.
    #[error("the ranks' models differ: `{name}` is {theirs} on rank {rank}, but {first} on rank 0")]
    #[non_exhaustive]
    ModelsDiffer {
        /// The first parameter that differs.
        name: String,
        /// The lowest rank that differs from rank 0.
        rank: usize,
        /// What the parameter is there.
        theirs: String,
        /// What it is on rank 0.
        first: String,
    },
    /// A checkpoint cannot be read or written. Every rank gets the same error.
    #[error("{}: {reason} (found by rank {rank})", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
        /// The lowest rank that found a fault.
        rank: usize,
    },
    /// Gradients cannot be clipped, since some are infinite or NaN. Nothing was changed, so a program may
    /// skip the step.
    #[error("the gradients have no finite norm: one of them is infinite or NaN")]
    NotFinite,
    /// The call itself is wrong.
    #[error("invalid argument: {0}")]
    InvalidArgument(String),
    /// An error of the framework's, from a [`Model`](crate::Model).
    #[error(transparent)]
    Framework(Box<dyn std::error::Error + Send + Sync>),
}

/// Returns [`Error::InvalidArgument`] unless a condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::InvalidArgument(format!($($reason)+)));
        }
    };
}
pub(crate) use require;
