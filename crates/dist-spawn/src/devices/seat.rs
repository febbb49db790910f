//! A rank's way to its GPU's collectives. Under the backend `nccl` they are formed while joining.

use std::time::Instant;

#[cfg(feature = "nccl")]
use dist_comm::device::{DeviceComm, DeviceOptions};
use dist_comm::{Communicator, Result};
use dist_env::{Backend, Settings};

#[derive(Debug, Clone)]
pub(crate) struct Seat {
    #[cfg(feature = "nccl")]
    options: DeviceOptions,
    #[cfg(feature = "nccl")]
    world: Option<DeviceComm>,
}

#[cfg(feature = "nccl")]
impl Seat {
    /// `deadline` is that of joining as a whole.
    pub(crate) fn take(
        world: &Communicator,
        device: Option<usize>,
        settings: &Settings,
        deadline: Instant,
    ) -> Result<Self> {
        let timeout = settings.init_timeout.unwrap_or(Settings::DEFAULT_INIT_TIMEOUT);
        let options = DeviceOptions::default().timeout(timeout);
        let options = device.into_iter().fold(options, DeviceOptions::device);
        let left = deadline.saturating_duration_since(Instant::now());
        let form = || DeviceComm::new(world, options.clone().timeout(left));
        let world = (settings.backend == Some(Backend::Nccl)).then(form).transpose()?;
        Ok(Self { options, world })
    }
}

#[cfg(not(feature = "nccl"))]
impl Seat {
    pub(crate) fn take(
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
impl crate::Member {
    /// The world's device communicator, if the backend `nccl` formed one.
    pub fn device_comm(&self) -> Option<&DeviceComm> {
        self.seat.world.as_ref()
    }

    /// This rank's device and the time to join, for forming other device communicators.
    pub fn device_options(&self) -> DeviceOptions {
        self.seat.options.clone()
    }
}
