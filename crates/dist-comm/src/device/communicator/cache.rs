//! Caches the device communicator of one host communicator, for the other distworld crates.

use std::sync::{Arc, Mutex};

use super::{DeviceComm, DeviceOptions};
use crate::api::Communicator;
use crate::types::Result;
use crate::util::lock;

/// Empty until a device communicator has been formed. Clones share one cache.
#[derive(Clone, Debug, Default)]
pub struct DeviceCommCache(Arc<Mutex<Option<DeviceComm>>>);

impl DeviceCommCache {
    /// The cached communicator, with the reduction order of `host`. Forms it on the first call.
    /// Every call must pass a handle to the same `host`.
    ///
    /// # Errors
    /// Those of [`DeviceComm::new`], which leave the cache empty.
    #[track_caller]
    pub fn get_or_form(&self, host: &Communicator, options: DeviceOptions) -> Result<DeviceComm> {
        host.refuse_if_inherited()?;
        let mut cached = lock(&self.0);
        let formed = match &mut *cached {
            Some(formed) => formed,
            empty => empty.insert(DeviceComm::new(host, options)?),
        };
        Ok(formed.with_order(host.settings.order))
    }
}
