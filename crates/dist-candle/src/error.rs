//! What can go wrong.

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It converts to candle's error, so `?` works in a function that returns that.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A collective failed, perhaps since a rank was lost. The others can then shrink their world.
    #[error(transparent)]
    Comm(#[from] distworld::Error),
    /// The ranks' models differ, a checkpoint is refused, or a call is wrong.
    #[error(transparent)]
    Train(dist_train::Error),
    /// candle failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl Error {
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Train(dist_train::Error::InvalidArgument(reason.into()))
    }
}

impl From<dist_train::Error> for Error {
    fn from(error: dist_train::Error) -> Self {
        match error {
            dist_train::Error::Comm(error) => Self::Comm(error),
            other => Self::Train(other),
        }
    }
}

impl From<Error> for dist_train::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Comm(error) => Self::Comm(error),
            Error::Train(error) => error,
            Error::Candle(error) => Self::Framework(error.into()),
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
