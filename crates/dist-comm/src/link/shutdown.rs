//! Graceful shutdown: ends the links of a process that leaves, without losing what it has sent.

use super::peer_link::{Link, State};
use super::{LinkError, Links};

impl Links {
    /// Reads all that gracefully exiting peers have sent. Such a peer waits until its bytes are
    /// acknowledged, and must not have to wait for this process's next call. Returns whether any
    /// link was drained or newly opened.
    pub(crate) fn drain_exited(&mut self) -> bool {
        let is_leaving = |link: &&mut Link| {
            matches!(link.state, State::Open(_))
                && link.peer.exit_reason.get().is_some_and(|reason| !reason.is_fatal())
        };
        let any_opened = self.apply_changes();
        let leaving = self.links.values_mut().filter(is_leaving);
        let drained = leaving.map(|link| link.drain(&mut self.shared)).count();
        any_opened || drained > 0
    }

    /// Reads all that has arrived from anybody.
    pub(crate) fn drain_all(&mut self) {
        self.apply_changes();
        self.links.values_mut().for_each(|link| link.drain(&mut self.shared));
    }

    /// Tells every transport that this process writes no more.
    pub(crate) fn shutdown_write(&mut self) {
        self.apply_changes();
        for link in self.links.values_mut() {
            if let State::Open(transport) = &mut link.state {
                transport.shutdown_write();
            }
        }
    }

    /// Whether closing now could lose bytes that a live peer has yet to get.
    pub(crate) fn has_unacked(&self) -> bool {
        self.links.values().any(|link| match &link.state {
            State::Open(transport) => !link.peer.has_exited() && transport.has_unacked(),
            _ => false,
        })
    }

    pub(crate) fn close_all(&mut self) {
        self.apply_changes();
        self.links.values_mut().for_each(|link| link.end(LinkError::Closed, &mut self.shared));
    }
}
