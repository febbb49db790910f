//! The public checks of what can run here. They come last, since they ask the device layer too.

use dist_env::Backend;

use crate::runtime::availability::check;
use crate::types::Result;

/// Whether `backend` can run in this build on this machine, whatever started the process.
///
/// [`check_backend`] says why not.
pub fn is_available(backend: Backend) -> bool {
    check_backend(backend).is_ok()
}

/// [`is_available`], with the reason.
///
/// # Errors
/// [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported), which says what is missing.
pub fn check_backend(backend: Backend) -> Result<()> {
    #[cfg(feature = "nccl")]
    return check(backend, Some(crate::device::probe));
    #[cfg(not(feature = "nccl"))]
    check(backend, None)
}
