//! Loads NVIDIA's driver at run time, to ask for its version and its number of GPUs. Creates no
//! context on any GPU.
//!
//! cudarc panics if a library or a function is missing, so nothing may call cudarc before
//! [`check_version`] has passed.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use libloading::Library;

use crate::types::{ErrorKind, Result};

const DRIVER: &str = "libcuda.so.1";

/// How many NVIDIA GPUs this process can see. It needs no feature of this crate.
///
/// # Errors
/// [`ErrorKind::Unsupported`], with the reason, if there is none or the driver does not work.
pub fn count_gpus() -> Result<usize> {
    count().map_err(|why| ErrorKind::Unsupported(why).into())
}

pub(super) fn count() -> Result<usize, String> {
    let driver = load()?;
    // SAFETY: this is the signature in `cuda.h`.
    let init = unsafe { driver.get::<unsafe extern "C" fn(u32) -> c_int>(b"cuInit\0") };
    // SAFETY: `cuInit` has no preconditions.
    let counted = match unsafe { init.map_err(unusable)?(0) } {
        0 => query(&driver, "cuDeviceGetCount")?,
        failure => (failure, 0),
    };
    match counted {
        (0, count @ 1..) => Ok(count as usize),
        // 100 is CUDA_ERROR_NO_DEVICE.
        (0 | 100, _) => Err("NVIDIA's driver sees no GPU; check CUDA_VISIBLE_DEVICES".into()),
        (status, _) => {
            Err(format!("NVIDIA's driver failed with CUDA error {status}; try nvidia-smi"))
        }
    }
}

/// Refuses a driver that cannot read the kernel's PTX, or that is not the one that cudarc calls.
#[cfg(feature = "cuda")]
pub(super) fn check_version() -> Result<(), String> {
    const CUDA_12: c_int = 12_000;
    // If the query itself fails, `count` fails too, and gives the better message.
    let (0, version) = query(&*load()?, "cuDriverGetVersion")? else { return Ok(()) };
    if version < CUDA_12 {
        return Err(format!(
            "NVIDIA's driver is for CUDA {}.{}, and 12.0 is the oldest that works; install driver \
             525 or later",
            version / 1000,
            version % 1000 / 10
        ));
    }
    // cudarc tries `libcuda.so` first, which is also the name of the toolkit's stub for linking.
    let mut cudarcs = 0;
    // SAFETY: `cudarcs` outlives the call. cudarc finds a library, since it also tries `DRIVER`.
    let answer = unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut cudarcs) }.result();
    if answer.is_err() || cudarcs != version {
        return Err(format!(
            "the libcuda.so on the loader's path is not NVIDIA's driver, {DRIVER}; take the CUDA \
             toolkit's folder `stubs` off LD_LIBRARY_PATH"
        ));
    }
    Ok(())
}

/// The driver starts threads of its own, so it must never be unloaded.
fn load() -> Result<ManuallyDrop<Library>, String> {
    // SAFETY: the driver's initialisers have no preconditions.
    unsafe { Library::new(DRIVER) }.map(ManuallyDrop::new).map_err(unusable)
}

/// Calls `cuDeviceGetCount` or `cuDriverGetVersion`, and returns its status and its answer.
fn query(driver: &Library, function: &str) -> Result<(c_int, c_int), String> {
    let mut answer = 0;
    // SAFETY: `cuda.h` gives both functions this signature, and `answer` outlives the call.
    let status = unsafe {
        let query = driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(function.as_bytes());
        query.map_err(unusable)?(&mut answer)
    };
    Ok((status, answer))
}

fn unusable(error: libloading::Error) -> String {
    format!(
        "NVIDIA's driver could not be loaded ({error}); install it, and give a container its GPUs \
         (docker run --gpus all)"
    )
}
