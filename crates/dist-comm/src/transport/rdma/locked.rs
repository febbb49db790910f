//! Memory that is registered with a device, and so is locked, and the limit on how much may be.

use std::sync::Arc;
use std::{fmt, io};

use rustix::process::{Resource, getrlimit};

use super::abi::*;
use super::library::Owned;
use super::port::Device;
use crate::sys::Mapping;

/// The fields drop in order, so the registration ends before its memory and its device.
pub(super) struct Region {
    registration: Owned<ibv_mr>,
    pub memory: Mapping,
    _device: Arc<Device>,
}

impl Region {
    pub(super) fn new(device: &Arc<Device>, len: usize) -> io::Result<Self> {
        let Device { library, pd, .. } = &**device;
        let memory = Mapping::private(len)?.withhold_from_forks();
        // SAFETY: the range is mapped, and stays so until the registration has been dropped.
        let registration = unsafe {
            let start = memory.at(0, len).cast();
            let made = (library.ibv_reg_mr)(pd.get(), start, len, IBV_ACCESS_LOCAL_WRITE);
            Owned::new(made, library.ibv_dereg_mr)?
        };
        Ok(Self { registration, memory, _device: Arc::clone(device) })
    }

    /// By which work requests name the region.
    pub(super) fn key(&self) -> u32 {
        // SAFETY: the registration is alive, and its key never changes.
        unsafe { (*self.registration.get()).lkey }
    }
}

/// The limit in bytes, if it keeps this process from locking `needed` of them.
pub(super) fn limit_below(needed: usize, device: &Arc<Device>) -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current.filter(|&limit| limit < needed as u64)?;
    // The kernel exempts a process with CAP_IPC_LOCK, unless it has that only inside a user namespace.
    // Locking a byte more than the limit is the sure way to tell.
    exceeded_limit(&Region::new(device, limit as usize + 1).err()?)
}

/// The limit in bytes, if that is the likely cause of `error`.
pub(super) fn exceeded_limit(error: &io::Error) -> Option<u64> {
    let is_refused = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    getrlimit(Resource::Memlock).current.filter(|_| is_refused)
}

pub(super) fn shortage(purpose: fmt::Arguments<'_>, needed: usize, limit: u64) -> String {
    let (needed, limit) = (needed >> 10, limit >> 10);
    format!(
        "too little lockable memory for {purpose}: that takes {needed} KiB, and the limit is {limit} KiB; raise `ulimit -l`"
    )
}
