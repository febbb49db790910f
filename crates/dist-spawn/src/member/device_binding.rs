//! Binds a rank to its GPU: holds the options for its device communicator, and caches that
//! communicator once it is formed.
//!
//! Under the backend `nccl` the communicator is formed while joining, and otherwise on first use.
//! Without the feature `nccl`, a binding is empty and only refuses that backend.

use std::time::Instant;

#[cfg(feature = "nccl")]
use dist_comm::device::{DeviceComm, DeviceCommCache, DeviceOptions};
use dist_comm::{Communicator, Result};
use dist_env::{Backend, Settings};

#[derive(Debug, Clone)]
pub(super) struct DeviceBinding {
    #[cfg(feature = "nccl")]
    options: DeviceOptions,
    #[cfg(feature = "nccl")]
    cache: DeviceCommCache,
}

#[cfg(feature = "nccl")]
impl DeviceBinding {
    /// `deadline` is that of joining as a whole.
    pub(super) fn new(
        world: &Communicator,
        device: Option<usize>,
        settings: &Settings,
        deadline: Instant,
    ) -> Result<Self> {
        let timeout = settings.init_timeout.unwrap_or(Settings::DEFAULT_INIT_TIMEOUT);
        let options = DeviceOptions::default().timeout(timeout);
        let options = device.into_iter().fold(options, DeviceOptions::device);
        let cache = DeviceCommCache::default();
        if settings.backend == Some(Backend::Nccl) {
            cache.get_or_form(world, options.clone().deadline(deadline))?;
        }
        Ok(Self { options, cache })
    }
}

#[cfg(not(feature = "nccl"))]
impl DeviceBinding {
    pub(super) fn new(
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
        self.device_binding.cache.get_or_form(&self.communicator, self.device_options())
    }

    /// The cache in which [`device_comm`](Self::device_comm) keeps the communicator.
    #[doc(hidden)]
    pub fn device_comm_cache(&self) -> DeviceCommCache {
        self.device_binding.cache.clone()
    }

    /// This rank's device and its timeout for joining, for forming other device communicators.
    #[doc(hidden)]
    pub fn device_options(&self) -> DeviceOptions {
        self.device_binding.options.clone()
    }
}
