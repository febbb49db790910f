//! What can be wrong with an environment. Every error names a variable.

/// The result of reading variables.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Variables that are incomplete, malformed or contradictory.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One variable is set without another that it needs.
    #[error("{name} is not set, but {because}={value:?} calls for it{}", alternative(name))]
    #[non_exhaustive]
    Missing {
        /// The variable that is absent or blank.
        name: &'static str,
        /// The variable that makes it necessary.
        because: &'static str,
        /// The value of that variable.
        value: String,
    },
    /// A value is malformed, out of range, or at odds with another.
    #[error("{name}={value:?}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The variable at fault.
        name: &'static str,
        /// Its value, shortened if it is long and hidden if it is secret.
        value: String,
        /// What is wrong with it.
        reason: String,
    },
}

/// What the user can set in place of a variable that only a launcher can.
fn alternative(name: &str) -> &'static str {
    match name {
        "PMI_FD" | "PMIX_NAMESPACE" => {
            "; without it, DIST_RENDEZVOUS must say where the ranks meet"
        }
        _ => "",
    }
}

impl Error {
    /// The variable to set or correct.
    pub fn variable(&self) -> &'static str {
        match self {
            Self::Missing { name, .. } | Self::Invalid { name, .. } => name,
        }
    }
}

/// Text that is no value of the type it was parsed as.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

impl ParseError {
    /// Public so that the other distworld crates can use this error in their own `FromStr` types.
    #[doc(hidden)]
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}
