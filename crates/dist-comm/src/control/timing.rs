//! The control plane's two clocks, and the timers that follow from the peer timeout.

use std::time::Duration;

/// A moment on both clocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Time {
    /// The process's clock, which skips its pauses. A peer's silence is measured on it, so that this
    /// process does not blame others for its own pause.
    pub now: Duration,
    /// With the pauses. It bounds what other processes can have done meanwhile.
    pub real: Duration,
}

#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// This process's peer timeout: the silence after which it gives a peer up.
    pub timeout: Duration,
    /// A fifth of the shortest peer timeout in the job.
    pub heartbeat: Duration,
}

impl Timing {
    /// After so much silence a heartbeat is overdue, and the process looks for other paths.
    pub(super) fn overdue(self) -> Duration {
        self.timeout * 7 / 20
    }

    /// After so much silence a peer is suspected, and it then has as long again to refute that.
    pub(super) fn suspicion(self) -> Duration {
        self.timeout / 2
    }

    /// A neighbour that answers a ping cannot go on without this process for so long after the ping was
    /// sent. It is the shortest time that any process gives a suspect, less a margin for clocks that drift.
    pub(super) fn lease(self) -> Duration {
        self.heartbeat * 12 / 5
    }
}
