//! An ordered, nonblocking stream of bytes to one peer. A new transport is a new variant here.

mod pipe;
mod rdma;
mod tcp;

pub(crate) use pipe::Pipe;
pub(crate) use rdma::Rdma;
pub(crate) use tcp::Tcp;

use super::Broken;

pub(crate) enum Wire {
    Tcp(Tcp),
    Pipe(Pipe),
    Rdma(Box<Rdma>),
}

impl Wire {
    /// Writes a prefix of `head` followed by `body`. Less than all means that the wire is full.
    pub(super) fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        match self {
            Self::Tcp(tcp) => tcp.write(head, body),
            Self::Pipe(pipe) => pipe.write(head, body),
            Self::Rdma(rdma) => rdma.write(head, body),
        }
    }

    /// Fills a prefix of `into`, which is not empty; 0 means that nothing has arrived.
    pub(super) fn read(&mut self, into: &mut [u8]) -> Result<usize, Broken> {
        match self {
            Self::Tcp(tcp) => tcp.read(into),
            Self::Pipe(pipe) => pipe.read(into),
            Self::Rdma(rdma) => rdma.read(into),
        }
    }

    /// Whether bytes wait that would not wake a sleeper, and so must be read now.
    pub(super) fn has_leftovers(&self) -> bool {
        match self {
            Self::Tcp(tcp) => tcp.has_leftovers(),
            Self::Pipe(pipe) => pipe.has_leftovers(),
            Self::Rdma(rdma) => rdma.has_leftovers(),
        }
    }
}
