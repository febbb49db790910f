//! What a process tells those who ask where it is.

use super::ProcessState;
use crate::control::status::{CommStatus, Inspect};

impl Inspect for ProcessState {
    fn statuses(&self) -> Vec<CommStatus> {
        self.comms().iter().map(|comm| comm.status()).collect()
    }

    fn recent_calls(&self) -> String {
        let largest = self.comms().into_iter().max_by_key(|comm| comm.group.size());
        let calls = largest.map(|comm| comm.recent_calls()).unwrap_or_default();
        format!("recent calls of rank {}:{calls}", self.me.world_rank)
    }
}
