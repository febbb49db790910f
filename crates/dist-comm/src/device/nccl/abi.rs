//! The parts of `nccl.h` that we use, under their C names. A test includes this file and has a C
//! compiler check it against the header, so it must depend on nothing else in this crate.
//!
//! Codes are plain integers, since a newer NCCL may return one that we do not know.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type ncclResult_t = c_int;
pub type ncclDataType_t = c_int;
pub type ncclRedOp_t = c_int;
pub type ncclComm_t = *mut c_void;
pub type cudaStream_t = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ncclUniqueId {
    pub internal: [u8; 128],
}

/// The layout of NCCL 2.17. A later NCCL copies `size` bytes of it over its own defaults.
#[repr(C)]
pub struct ncclConfig_t {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
}

pub const NONBLOCKING: ncclConfig_t = ncclConfig_t {
    size: size_of::<ncclConfig_t>(),
    magic: 0xcafe_beef,
    version: 21_700,
    blocking: 0,
    cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
    minCTAs: NCCL_CONFIG_UNDEF_INT,
    maxCTAs: NCCL_CONFIG_UNDEF_INT,
    netName: std::ptr::null(),
};

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: c_int = $value;)*
        #[allow(dead_code, reason = "the test against the header reads it")]
        pub const CONSTANTS: &[(&str, c_int)] = &[$((stringify!($name), $name),)*];
    };
}

constants! {
    NCCL_CONFIG_UNDEF_INT = c_int::MIN,
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclRemoteError = 6,
    ncclInProgress = 7,
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
}

macro_rules! functions {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $result:ty;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter: $type),*) -> $result,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is NCCL 2, and is never unloaded.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the fields have the signatures in `nccl.h`.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }

        /// Each function's name, the types of its parameters, and that of its result.
        #[allow(dead_code, reason = "the test against the header reads it")]
        pub const SIGNATURES: &[(&str, &[&str], &str)] =
            &[$((stringify!($name), &[$(stringify!($type)),*], stringify!($result)),)*];
    };
}

functions! {
    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t;
    fn ncclGetErrorString(result: ncclResult_t) -> *const c_char;
    fn ncclGetLastError(comm: ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t;
    fn ncclCommInitRankConfig(
        comm: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t
    ) -> ncclResult_t;
    fn ncclCommGetAsyncError(comm: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t;
    fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t;
    fn ncclGroupStart() -> ncclResult_t;
    fn ncclGroupEnd() -> ncclResult_t;
    fn ncclAllReduce(
        input: *const c_void, output: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    fn ncclReduce(
        input: *const c_void, output: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    fn ncclReduceScatter(
        input: *const c_void, output: *mut c_void, output_count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    fn ncclBroadcast(
        input: *const c_void, output: *mut c_void, count: usize, dtype: ncclDataType_t, root: c_int,
        comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    fn ncclAllGather(
        input: *const c_void, output: *mut c_void, input_count: usize, dtype: ncclDataType_t,
        comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    fn ncclSend(
        input: *const c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t,
        stream: cudaStream_t
    ) -> ncclResult_t;
    fn ncclRecv(
        output: *mut c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t,
        stream: cudaStream_t
    ) -> ncclResult_t;
}
