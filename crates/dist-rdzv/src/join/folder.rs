//! Joins through a [`FileStore`] in a shared folder, which the last rank to leave removes.

use std::path::Path;
use std::time::Instant;

use super::claim::Watch;
use super::generation::GenerationHandshake;
use super::guarded::Guarded;
use crate::deadline::LINGER;
use crate::error::{Result, Warning};
use crate::exchange::Exchange;
use crate::guest::LeakOnFork;
use crate::stores::FileStore;

/// On drop, records that this rank has left the store, and removes the job's folder if this rank is
/// the last.
struct DirGuard {
    store: FileStore,
    generation: GenerationHandshake,
    /// Whether the handshake succeeded, so that every rank is known to have arrived.
    agreed: bool,
}

impl Drop for DirGuard {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        if let Ok(true) = self.generation.leave(&mut self.store, self.agreed, deadline)
            && let Err(error) = self.store.clone().remove()
        {
            tracing::debug!(%error, "the file store was not removed");
        }
    }
}

/// An exchange over a file store, which cleans the store up when it is dropped.
pub(super) fn join(
    parent: &Path,
    job: &str,
    rank: usize,
    size: usize,
    deadline: Instant,
    warn: &mut dyn FnMut(Warning),
) -> Result<Box<dyn Exchange>> {
    let store = FileStore::open(parent, job)?;
    let mut guard =
        DirGuard { store, generation: GenerationHandshake::new("", rank, size)?, agreed: false };
    guard.generation.agree(&mut guard.store, Watch::Polling, deadline, warn)?;
    guard.agreed = true;
    let exchange = Box::new(guard.generation.exchange(guard.store.clone()));
    Ok(Box::new(Guarded::new(exchange, LeakOnFork::new(guard))))
}
