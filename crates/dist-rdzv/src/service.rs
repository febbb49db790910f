//! What PMI and PMIx have in common.

use std::time::Instant;

use crate::error::Result;

/// A session with a launcher's own service. Dropping it finalizes, since launchers fail a job whose
/// rank exits without that.
pub(crate) trait Service {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// The number of ranks on this host, if the service has said.
    fn local_size(&self) -> Option<usize> {
        None
    }

    /// Rank 0's `value`, once all ranks have called. A session has one such call.
    fn broadcast(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<u8>>;
}
