//! Meeting in a folder, which the last rank to leave removes.

use std::path::Path;
use std::time::Instant;

use super::generation::Generation;
use crate::deadline::LINGER;
use crate::error::Result;
use crate::exchange::{Exchange, StoreExchange};
use crate::stores::FileStore;

/// A rank's stay in a folder. The last one to leave removes it.
struct Tenant {
    store: FileStore,
    generation: Generation,
    agreed: bool,
}

impl Drop for Tenant {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        if let Ok(true) = self.generation.leave(&mut self.store, self.agreed, deadline)
            && let Err(error) = self.store.clone().remove()
        {
            tracing::debug!(%error, "the file store was not removed");
        }
    }
}

pub(super) struct InFolder {
    exchange: StoreExchange<FileStore>,
    _tenant: Tenant,
}

impl InFolder {
    pub fn meet(
        parent: &Path,
        job: &str,
        rank: usize,
        size: usize,
        deadline: Instant,
    ) -> Result<Self> {
        let store = FileStore::open(parent, job)?;
        let mut tenant =
            Tenant { store, generation: Generation::new("", rank, size)?, agreed: false };
        tenant.generation.agree(&mut tenant.store, deadline)?;
        tenant.agreed = true;
        Ok(Self { exchange: tenant.generation.exchange(tenant.store.clone()), _tenant: tenant })
    }
}

impl Exchange for InFolder {
    fn rank(&self) -> usize {
        self.exchange.rank()
    }

    fn size(&self) -> usize {
        self.exchange.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.exchange.all_gather(value, deadline)
    }
}
