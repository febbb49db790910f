//! An ordered, nonblocking stream of bytes to one peer. A new transport is a new variant here.

pub(crate) mod rdma;
mod shm;
mod tcp;

pub(crate) use rdma::Rdma;
pub(crate) use shm::Pipe;
pub(crate) use tcp::Tcp;

/// Why a link ended, or a communicator's part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("its connection closed")]
    Closed,
    #[error("it closed the communicator")]
    Left,
    #[error("it sent {0}")]
    Protocol(&'static str),
    #[error("RDMA to it failed ({0}); see the cables, and DIST_RDMA_DEVICES")]
    Rdma(&'static str),
}

pub(crate) enum Wire {
    Tcp(Tcp),
    Pipe(Pipe),
    Rdma(Box<Rdma>),
}

impl Wire {
    /// Writes a prefix of `head` followed by `body`. Less than all means that the wire is full.
    pub(crate) fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        match self {
            Self::Tcp(tcp) => tcp.write(head, body),
            Self::Pipe(pipe) => pipe.write(head, body),
            Self::Rdma(rdma) => rdma.write(head, body),
        }
    }

    /// Fills a prefix of `into`, which is not empty; 0 means that nothing has arrived.
    pub(crate) fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        match self {
            Self::Tcp(tcp) => tcp.read(into),
            Self::Pipe(pipe) => pipe.read(into),
            Self::Rdma(rdma) => rdma.read(into),
        }
    }

    /// Whether bytes wait that would not wake a sleeper, and so must be read now.
    pub(crate) fn has_buffered(&self) -> bool {
        match self {
            Self::Tcp(tcp) => tcp.has_buffered(),
            Self::Pipe(pipe) => pipe.has_buffered(),
            Self::Rdma(rdma) => rdma.has_buffered(),
        }
    }
}
