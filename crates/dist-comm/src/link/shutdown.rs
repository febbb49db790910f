//! Ends the links of a process that leaves, without losing what it has sent.

use super::peer_link::{Link, State};
use super::{LinkError, Links};

impl Links {
    /// Reads what departed peers have sent, so that they need not wait for this process to compute.
    /// Returns whether there was any such link.
    pub(crate) fn drain_exited(&mut self) -> bool {
        let is_leaving = |link: &&mut Link| {
            matches!(link.state, State::Open(_))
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
    pub(crate) fn shutdown_write(&mut self) {
        self.adopt();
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
        self.adopt();
        self.links.values_mut().for_each(|link| link.end(LinkError::Closed, &mut self.shared));
    }
}
