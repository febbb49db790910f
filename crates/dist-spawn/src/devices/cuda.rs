//! Counts NVIDIA GPUs, with the driver loaded at run time. Creates no context on any of them.

use std::ffi::{c_int, c_uint};

const DRIVER: &str = "libcuda.so.1";

/// How many GPUs the driver sees, or why it sees none.
pub(super) fn count_gpus() -> Result<usize, String> {
    let unusable = |error| format!("NVIDIA's driver could not be loaded ({error})");
    // SAFETY: the driver's initialisers have no preconditions.
    let driver = unsafe { libloading::Library::new(DRIVER) }.map_err(unusable)?;
    // It starts threads, so it must never be unloaded.
    let driver = std::mem::ManuallyDrop::new(driver);
    let mut count: c_int = 0;
    // SAFETY: these are the signatures in `cuda.h`, and `count` outlives the call.
    let status = unsafe {
        let init = driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit\0");
        let get = driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount\0");
        match init.map_err(unusable)?(0) {
            0 => get.map_err(unusable)?(&mut count),
            failure => failure,
        }
    };
    match (status, usize::try_from(count)) {
        (0, Ok(count @ 1..)) => Ok(count),
        // 100 is CUDA_ERROR_NO_DEVICE.
        (0 | 100, _) => Err("NVIDIA's driver sees none".into()),
        _ => Err(format!("NVIDIA's driver failed with CUDA error {status}; try nvidia-smi")),
    }
}
