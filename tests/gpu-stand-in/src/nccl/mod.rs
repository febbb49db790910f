//! NCCL, in both of its modes.
//!
//! A nonblocking call stays in progress until it has been polled twice, and only then reaches its
//! stream, as if from a thread of its own. Nothing is buffered, so ranks that would deadlock with
//! large messages do so with any. A lost rank is never noticed, as over NVLink. Work that is aborted
//! lets its peers go on, with stale bytes and no error.

mod arithmetic;
mod communicator;
mod exports;
mod wire;
mod work;

use std::ffi::c_int;

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
