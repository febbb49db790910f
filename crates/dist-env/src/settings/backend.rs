//! The names of the transports.

use std::fmt;
use std::str::FromStr;

use crate::error::ParseError;

/// The transport that a world is asked to use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The best one for each pair of ranks.
    #[default]
    Any,
    /// Shared memory only.
    Shm,
    /// TCP only, even within a host. Also spelled `ring`.
    Tcp,
    /// The wire format of MLX's ring.
    MlxRing,
    /// RDMA verbs. Also spelled `jaccl`.
    Rdma,
    /// NCCL, for device buffers.
    Nccl,
}

impl Backend {
    /// Every backend.
    pub const ALL: &[Self] =
        &[Self::Any, Self::Shm, Self::Tcp, Self::MlxRing, Self::Rdma, Self::Nccl];

    /// The name that `DIST_BACKEND` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Any => "any",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::MlxRing => "mlx-ring",
            Self::Rdma => "rdma",
            Self::Nccl => "nccl",
        }
    }
}

impl FromStr for Backend {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "any" => Ok(Self::Any),
            "shm" => Ok(Self::Shm),
            "tcp" | "ring" => Ok(Self::Tcp),
            "mlx-ring" | "mlx_ring" => Ok(Self::MlxRing),
            "rdma" | "jaccl" => Ok(Self::Rdma),
            "nccl" => Ok(Self::Nccl),
            _ => Err(ParseError::new(
                "expected any, shm, tcp (or ring), mlx-ring, rdma (or jaccl) or nccl",
            )),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
