//! Loads libibverbs, once, and owns the objects that it makes.
//!
//! This is the only code that the `rdma` feature switches: without it, loading fails.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use dist_rdzv::guest::{get_or_race, without_forks};

use super::abi::*;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        #[cfg(feature = "rdma")]
        fn resolve(library: &'static libloading::Library) -> Result<Library, libloading::Error> {
            // SAFETY: each type is the header's, and the library is never unloaded.
            unsafe { Ok(Library { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
        }
    };
}

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(c_uint) -> *const c_char;
}

impl Library {
    pub(super) fn get() -> Result<&'static Self, String> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let library = get_or_race(&LIBRARY, || {
            // The program may fork. Before Linux 5.12 that makes registered pages copy-on-write, so
            // the device could be left with the child's copy, and `ibv_fork_init` prevents it. It
            // fails only if the program has used verbs already.
            // SAFETY: `ibv_fork_init` may be called again, and racing threads call it in turn.
            load().inspect(|library| _ = without_forks(|| unsafe { (library.ibv_fork_init)() }))
        });
        library.as_ref().map_err(String::clone)
    }

    /// The library's text for the status of a work completion.
    pub(super) fn describe(&'static self, status: c_uint) -> &'static str {
        // SAFETY: for any number, it returns a constant string of the library, which stays loaded.
        unsafe { CStr::from_ptr((self.ibv_wc_status_str)(status)) }.to_str().unwrap_or("unknown")
    }
}

#[cfg(feature = "rdma")]
fn load() -> Result<Library, String> {
    // SAFETY: the library's initialisers have no preconditions.
    let library = unsafe { libloading::Library::new("libibverbs.so.1") }
        .map_err(|error| format!("{error}; install rdma-core"))?;
    resolve(Box::leak(Box::new(library)))
        .map_err(|error| format!("{error}; rdma-core 32 or later is needed"))
}

#[cfg(not(feature = "rdma"))]
fn load() -> Result<Library, String> {
    Err("this build lacks the feature `rdma`".to_owned())
}

/// Owns a verbs object. Its holder must drop it before the objects that it was made from.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs locks inside its objects, so any thread may use them.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// If `object` is null, returns the error that the library has just left in `errno`.
    ///
    /// # Safety
    /// `object` is null or newly made, and `destroy` is the function that ends it.
    pub(super) unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { object: NonNull::new(object).ok_or_else(io::Error::last_os_error)?, destroy })
    }

    pub(super) fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`. If it fails, the kernel cleans up at exit.
        unsafe { (self.destroy)(self.get()) };
    }
}

/// Converts a return code. Some verbs return an error number, and others return -1 and set `errno`.
pub(super) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}
