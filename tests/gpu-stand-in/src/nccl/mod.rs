//! NCCL, in both of its modes.
//!
//! A nonblocking call stays in progress until it has been polled twice, and only then reaches its
//! stream, as if from a thread of its own. Nothing is buffered, so ranks that would deadlock with
//! large messages do so with any. A lost rank is never noticed, as over NVLink. Work that is aborted
//! lets its peers go on, with stale bytes and no error. A GPU has room for one kernel of NCCL's at a
//! time, and the first transfer with a peer takes as much memory as on an NVSwitch.

mod arithmetic;
mod communicator;
mod exports;
mod wire;
mod work;

use std::ffi::c_int;

const SUCCESS: c_int = 0;
const CUDA_ERROR: c_int = 1;
const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;

fn version() -> c_int {
    crate::script::answer("ncclGetVersion", 22_809)
}

fn is_switched_on(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value == "1")
}
