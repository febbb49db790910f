//! Keeps one group's device communicator, for the sibling crates.

use std::sync::{Arc, Mutex};

use super::{DeviceComm, DeviceOptions};
use crate::api::Communicator;
use crate::types::Result;
use crate::util::lock;

/// Empty until a device communicator has been formed. Clones are the same slot.
#[derive(Clone, Debug, Default)]
pub struct Slot(Arc<Mutex<Option<DeviceComm>>>);

impl Slot {
    /// The slot's communicator, with the reduction order of `host`, which is always the same group.
    ///
    /// # Errors
    /// Those of [`DeviceComm::new`], which leave the slot empty.
    #[track_caller]
    pub fn get_or_form(&self, host: &Communicator, options: DeviceOptions) -> Result<DeviceComm> {
        let mut slot = lock(&self.0);
        let formed = match &mut *slot {
            Some(formed) => formed,
            empty => empty.insert(DeviceComm::new(host, options)?),
        };
        Ok(formed.with_order(host.order))
    }
}
