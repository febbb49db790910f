//! A rank's way to its GPU's collectives. Under the backend `nccl` they are formed while joining.

use std::time::Instant;

#[cfg(feature = "nccl")]
use dist_comm::device::{DeviceComm, DeviceOptions, Slot};
use dist_comm::{Communicator, Result};
use dist_env::{Backend, Settings};

#[derive(Debug, Clone)]
pub(super) struct Seat {
    #[cfg(feature = "nccl")]
    options: DeviceOptions,
    #[cfg(feature = "nccl")]
    slot: Slot,
}

#[cfg(feature = "nccl")]
impl Seat {
    /// `deadline` is that of joining as a whole.
    pub(super) fn take(
        world: &Communicator,
        device: Option<usize>,
        settings: &Settings,
        deadline: Instant,
    ) -> Result<Self> {
        let timeout = settings.init_timeout.unwrap_or(Settings::DEFAULT_INIT_TIMEOUT);
        let options = DeviceOptions::default().timeout(timeout);
        let options = device.into_iter().fold(options, DeviceOptions::device);
        let slot = Slot::default();
        if settings.backend == Some(Backend::Nccl) {
            slot.get_or_form(world, options.clone().deadline(deadline))?;
        }
        Ok(Self { options, slot })
    }
}

#[cfg(not(feature = "nccl"))]
impl Seat {
    pub(super) fn take(
        _: &Communicator,
        _: Option<usize>,
        settings: &Settings,
        _: Instant,
    ) -> Result<Self> {
        if settings.backend == Some(Backend::Nccl) {
            let why = "the nccl backend: this build lacks the feature `nccl`".to_owned();
            return Err(dist_comm::ErrorKind::Unsupported(why).into());
        }
        Ok(Self {})
    }
}

#[cfg(feature = "nccl")]
impl super::Member {
    /// The world's ranks on their GPUs. The first call forms the communicator and is collective,
    /// unless the backend `nccl` has formed it while joining. Later calls return the same one.
    ///
    /// # Errors
    /// Those of [`DeviceComm::new`].
    #[track_caller]
    pub fn device_comm(&self) -> Result<DeviceComm> {
        self.seat.slot.get_or_form(&self.communicator, self.device_options())
    }

    /// Where [`device_comm`](Self::device_comm) keeps it.
    #[doc(hidden)]
    pub fn device_slot(&self) -> Slot {
        self.seat.slot.clone()
    }

    /// This rank's device and the time to join, for forming other device communicators.
    #[doc(hidden)]
    pub fn device_options(&self) -> DeviceOptions {
        self.seat.options.clone()
    }
}
