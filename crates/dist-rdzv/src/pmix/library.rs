//! The six calls of libpmix that we use, loaded at run time. Owns all of PMIx's `unsafe`.
//!
//! The layouts are those of the PMIx 4 and 5 ABI. Every call may block without a deadline.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;

/// A PMIx status other than success.
pub(super) type Status = c_int;

const NAME: &str = if cfg!(target_os = "macos") { "libpmix.2.dylib" } else { "libpmix.so.2" };
const EVERY_RANK: u32 = 0xFFFF_FFFE;
const GLOBAL_SCOPE: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_U32: u16 = 14;
const TYPE_BYTES: u16 = 27;
const ERR_TYPE_MISMATCH: Status = -18;

/// `pmix_proc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Proc {
    namespace: [u8; 256],
    pub rank: u32,
}

/// `pmix_value_t`, with its union seen as a byte object, a number or a flag.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    bytes: ByteObject,
    whole: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    start: *mut u8,
    length: usize,
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[cfg(target_pointer_width = "64")]
const _: () =
    assert!(size_of::<Proc>() == 260 && size_of::<Value>() == 32 && size_of::<Info>() == 552);

impl Info {
    fn flag(name: &str) -> Self {
        let mut info = Self {
            key: [0; 512],
            flags: 0,
            value: Value { kind: TYPE_BOOL, data: Data { whole: [0; 3] } },
        };
        info.key[..name.len()].copy_from_slice(name.as_bytes());
        info.value.data.flag = true;
        info
    }
}

/// The library's entry points. It is never unloaded, because it starts a thread.
#[derive(Clone, Copy)]
pub(super) struct Library {
    init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
}

fn check(status: c_int) -> Result<(), Status> {
    if status == 0 { Ok(()) } else { Err(status) }
}

/// The libpmix that an ancestor has loaded, where Linux shows that. `prterun` names its own in no variable.
fn launchers_library() -> Option<PathBuf> {
    let read = |pid: &str, file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let parent = |pid: &str| {
        let status = read(pid, "status")?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    let mut ancestors = std::iter::successors(parent("self"), |pid| parent(pid)).take(8);
    ancestors.find_map(|pid| {
        let maps = read(&pid, "maps")?;
        let paths = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
        paths
            .filter(|path| path.file_prefix().is_some_and(|name| name == "libpmix"))
            .find(|path| path.exists())
    })
}

impl Library {
    /// Loads the first libpmix in `dirs`, or else the launcher's, or else the system's.
    pub fn load(dirs: &[PathBuf]) -> Result<Self, libloading::Error> {
        let path = dirs
            .iter()
            .map(|dir| dir.join(NAME))
            .find(|path| path.exists())
            .or_else(launchers_library);
        // SAFETY: this is the launcher's own client library, whose initialisers ask nothing of us.
        let library = unsafe { libloading::Library::new(path.unwrap_or(NAME.into())) }?;
        let library = &*Box::leak(Box::new(library));
        // SAFETY: each field has the type that the PMIx standard gives the function of that name,
        // and the library was leaked, so the pointers stay valid.
        unsafe {
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
            })
        }
    }

    /// Connects to the launcher, and returns this process's name.
    pub fn init(self) -> Result<Proc, Status> {
        let mut me = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: `me` is a writable `pmix_proc_t`, and a null list goes with a count of 0.
        check(unsafe { (self.init)(&mut me, ptr::null(), 0) }).map(|()| me)
    }

    /// Puts and commits a value.
    pub fn publish(self, key: &CStr, bytes: &mut [u8]) -> Result<(), Status> {
        let mut value = Value { kind: TYPE_BYTES, data: Data { whole: [0; 3] } };
        value.data.bytes = ByteObject { start: bytes.as_mut_ptr(), length: bytes.len() };
        // SAFETY: the key ends in a NUL and the value points into `bytes`. Both outlive the call,
        // which copies them.
        check(unsafe { (self.put)(GLOBAL_SCOPE, key.as_ptr(), &mut value) })?;
        // SAFETY: it takes no arguments.
        check(unsafe { (self.commit)() })
    }

    /// Waits for every rank of our job. With `collect`, their values are brought to this host.
    pub fn fence(self, me: Proc, collect: bool) -> Result<(), Status> {
        let (all, info) = (Proc { rank: EVERY_RANK, ..me }, Info::flag("pmix.collect"));
        let (list, count) = if collect { (&raw const info, 1) } else { (ptr::null(), 0) };
        // SAFETY: each list has as many live elements as its count says.
        check(unsafe { (self.fence)(&all, 1, list, count) })
    }

    /// A number that the launcher gives about our whole job.
    pub fn job_number(self, me: Proc, key: &CStr) -> Result<usize, Status> {
        let (job, mut value) = (Proc { rank: EVERY_RANK, ..me }, ptr::null_mut());
        // SAFETY: the key ends in a NUL, a null list goes with a count of 0, and `value` is writable.
        check(unsafe { (self.get)(&job, key.as_ptr(), ptr::null(), 0, &mut value) })?;
        // SAFETY: on success `value` is null or points to a `pmix_value_t` that is now ours.
        let Some(Value { kind: TYPE_U32, data }) = (unsafe { value.as_ref() }) else {
            return Err(ERR_TYPE_MISMATCH);
        };
        // SAFETY: the kind says that the union holds a `u32`.
        let number = unsafe { data.number };
        // SAFETY: it came from malloc, owns nothing else, and is not used again.
        unsafe { libc::free(value.cast::<c_void>()) };
        Ok(number as usize)
    }

    /// The value that `rank` published. With `immediate`, only if this host's server has it already.
    pub fn get(self, me: Proc, rank: u32, key: &CStr, immediate: bool) -> Result<Vec<u8>, Status> {
        let (owner, info) = (Proc { rank, ..me }, Info::flag("pmix.immediate"));
        let (list, count) = if immediate { (&raw const info, 1) } else { (ptr::null(), 0) };
        let mut value: *mut Value = ptr::null_mut();
        // SAFETY: the key ends in a NUL, the list matches its count, and `value` is writable.
        check(unsafe { (self.get)(&owner, key.as_ptr(), list, count, &mut value) })?;
        // SAFETY: on success `value` is null or points to a `pmix_value_t` that is now ours.
        let Some(Value { kind: TYPE_BYTES, data }) = (unsafe { value.as_ref() }) else {
            return Err(ERR_TYPE_MISMATCH);
        };
        // SAFETY: the kind says that the union holds a byte object.
        let ByteObject { start, length } = unsafe { data.bytes };
        if start.is_null() {
            return Err(ERR_TYPE_MISMATCH);
        }
        // SAFETY: the library allocated `length` bytes at `start`, and they are freed only below.
        let bytes = unsafe { std::slice::from_raw_parts(start, length) }.to_vec();
        // SAFETY: both came from malloc and are not used again. PMIx 4 exports no call for this.
        unsafe {
            libc::free(start.cast::<c_void>());
            libc::free(value.cast::<c_void>());
        }
        Ok(bytes)
    }

    pub fn finalize(self) -> Result<(), Status> {
        // SAFETY: a null list goes with a count of 0.
        check(unsafe { (self.finalize)(ptr::null(), 0) })
    }
}
