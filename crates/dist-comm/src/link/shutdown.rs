//! Ends the links of a process that leaves, without losing what it has sent.

use std::os::fd::AsFd;

use super::peer_link::{Link, State};
use super::{LinkError, Links, Wire};

impl Links {
    /// Reads what departed peers have sent, so that they need not wait for this process to compute.
    /// Returns whether there was any such link.
    pub(crate) fn drain_departed(&mut self) -> bool {
        let is_leaving = |link: &&mut Link| {
            matches!(link.state, State::Open(Wire::Tcp(_)))
                && link.peer.exit_reason.get().is_some_and(|how| !how.is_fatal())
        };
        let has_adopted = self.adopt();
        let drained = self
            .links
            .values_mut()
            .filter(is_leaving)
            .map(|link| link.drain(&mut self.shared))
            .count();
        has_adopted || drained > 0
    }

    /// Tells each peer on a network that nothing more will come.
    pub(crate) fn stop_writing(&mut self) {
        self.adopt();
        for link in self.links.values_mut() {
            match &mut link.state {
                State::Open(Wire::Tcp(tcp)) => {
                    tcp.is_write_closed = true;
                    let _ = tcp.socket.shutdown(std::net::Shutdown::Write);
                }
                State::Open(Wire::Rdma(rdma)) => rdma.stop_writing(),
                _ => {}
            }
        }
    }

    /// Whether closing now could lose bytes that a live peer has yet to get.
    pub(crate) fn has_undelivered(&self) -> bool {
        self.links.values().any(|link| match &link.state {
            // The end of the stream counts as one byte, and its acknowledgement is often delayed.
            State::Open(Wire::Tcp(tcp)) if !link.peer.has_exited() => {
                crate::sys::unacknowledged_bytes(tcp.socket.as_fd()).is_none_or(|bytes| bytes > 1)
            }
            State::Open(Wire::Rdma(rdma)) => !link.peer.has_exited() && rdma.has_undelivered(),
            _ => false,
        })
    }

    pub(crate) fn end_all(&mut self) {
        self.adopt();
        self.shared.control = None;
        self.links.values_mut().for_each(|link| link.end(LinkError::Closed, &mut self.shared));
    }
}
