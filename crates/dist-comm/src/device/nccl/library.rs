//! Loads NCCL, and refuses a version or a setting with which a stuck call could not be aborted.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use dist_env::var;
use serde::{Deserialize, Serialize};

use super::abi::{self, Functions};

/// The pip wheel has only the first name.
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// Earlier releases keep a nonblocking call's state in its thread, and can hang or crash when another
/// thread aborts it.
const OLDEST: Version = Version(22_700);
/// Earlier releases ignore `NCCL_MULTI_RANK_GPU_ENABLE`.
const OLDEST_SHARING_A_GPU: Version = Version(23_000);
const ADVICE: &str = "install NCCL 2.27 or later (`pip install nvidia-nccl-cu12`, or -cu13, or \
    NVIDIA's package libnccl2), and set DIST_NCCL_LIB to its libnccl.so.2 or put its folder on \
    LD_LIBRARY_PATH";

pub(crate) type UniqueId = [u8; 128];

/// A loaded NCCL. It starts threads, so it is never unloaded.
pub(crate) struct Library {
    pub(super) functions: Functions,
    pub version: Version,
    /// Added to the text of a CUDA error inside NCCL, where the layout suggests a cause.
    pub cuda_advice: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version(c_int);

/// An error from NCCL or CUDA on this rank.
pub(crate) struct Failure {
    pub text: String,
    /// Whether NCCL also reports this error when another rank has gone, so that this rank may not
    /// be the one at fault.
    pub may_be_remote: bool,
}

impl Library {
    /// A library's path belongs to the process and not to one world's options. So `DIST_NCCL_LIB`
    /// is read here, from the environment, as the system's loader reads `LD_LIBRARY_PATH`.
    pub(crate) fn load() -> Result<Self, String> {
        let path = std::env::var_os(var::NCCL_LIB).unwrap_or_default();
        let path = Path::new(OsStr::from_bytes(path.as_bytes().trim_ascii()));
        let [usual, other] = match path {
            unset if unset.as_os_str().is_empty() => NAMES.map(PathBuf::from),
            folder if folder.is_dir() => NAMES.map(|name| folder.join(name)),
            file => [file.to_owned(), file.to_owned()],
        };
        // SAFETY: NCCL's initialisers have no preconditions.
        let open = |file: &Path| unsafe { libloading::Library::new(file) }.map(ManuallyDrop::new);
        let library = open(&usual).or_else(|error| open(&other).map_err(|_| error));
        let library =
            library.map_err(|error| format!("NCCL could not be loaded ({error}); {ADVICE}"))?;
        // SAFETY: whatever has these symbols is NCCL 2, and `library` is never dropped.
        let functions = unsafe { Functions::find(&library) }
            .map_err(|error| format!("this is no NCCL, or too old a one ({error}); {ADVICE}"))?;
        let mut version = Version(0);
        // SAFETY: `version` outlives the call.
        unsafe { (functions.ncclGetVersion)(&mut version.0) };
        if version < OLDEST {
            return Err(format!("NCCL {version} is too old; {ADVICE}"));
        }
        // This variable of NCCL's overrides the nonblocking mode that we ask for.
        if is_switched_on("NCCL_COMM_BLOCKING") {
            return Err(
                "NCCL_COMM_BLOCKING would let NCCL wait for ever on a lost rank; unset it, \
                        and use `DeviceOptions::blocking` if you accept that"
                    .to_owned(),
            );
        }
        Ok(Self { functions, version, cuda_advice: "" })
    }

    /// Whether NCCL will let ranks of one host have the same GPU.
    pub(crate) fn lets_ranks_share_a_gpu(&self) -> bool {
        self.version >= OLDEST_SHARING_A_GPU && is_switched_on("NCCL_MULTI_RANK_GPU_ENABLE")
    }

    /// Makes the id by which ranks find each other. NCCL opens a listening socket in this process
    /// for it, which serves the initialization of one communicator.
    pub(crate) fn unique_id(&self) -> Result<UniqueId, Failure> {
        let mut id = abi::ncclUniqueId { internal: [0; 128] };
        // SAFETY: `id` outlives the call.
        match unsafe { (self.functions.ncclGetUniqueId)(&mut id) } {
            abi::ncclSuccess => Ok(id.internal),
            code => Err(self.describe(code)),
        }
    }

    pub(super) fn describe(&self, code: abi::ncclResult_t) -> Failure {
        let text = |text: *const c_char| {
            // SAFETY: both functions return a terminated string in static storage.
            let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
            text.unwrap_or_default().to_string_lossy().trim().to_owned()
        };
        // SAFETY: `ncclGetErrorString` takes any code, and `ncclGetLastError` takes null.
        let (meaning, detail) = unsafe {
            let Functions { ncclGetErrorString, ncclGetLastError, .. } = self.functions;
            (text(ncclGetErrorString(code)), text(ncclGetLastError(std::ptr::null_mut())))
        };
        let detail =
            if detail.is_empty() { detail } else { format!("; its last warning: {detail}") };
        let advice = if code == abi::ncclUnhandledCudaError { self.cuda_advice } else { "" };
        Failure {
            text: format!("NCCL {} gave error {code}, {meaning}{detail}{advice}", self.version),
            may_be_remote: matches!(code, abi::ncclSystemError | abi::ncclRemoteError),
        }
    }
}

/// Whether one of NCCL's variables is a number other than 0. NCCL ignores any other value, even `true`.
pub(crate) fn is_switched_on(variable: &str) -> bool {
    std::env::var(variable)
        .is_ok_and(|value| value.trim().parse().is_ok_and(|number: i64| number != 0))
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0 / 10_000, self.0 / 100 % 100, self.0 % 100)
    }
}
