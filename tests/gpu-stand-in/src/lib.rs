//! One library that stands in for both `libcuda.so.1` and `libnccl.so.2`.
//!
//! Streams are threads, device memory is host memory, kernels run by interpreting their PTX, and
//! NCCL's ranks pass real bytes through files. A `script` makes any call fail, stall or block.
//!
//! It is stricter than the real libraries. Whatever they forbid, or leave undefined, ends the process
//! with a line that begins `stand-in: violation`. It shows that their rules are kept as we understand
//! them, and nothing about a real GPU.

#![allow(non_snake_case)]

mod cuda;
mod nccl;
mod ptx;
mod script;

use std::io::Write;

/// Tells the test what happened, in one write.
fn say(text: impl std::fmt::Display) {
    let _ = std::io::stdout().write_all(format!("stand-in: {text}\n").as_bytes());
}

fn violation(text: impl std::fmt::Display) -> ! {
    say(format_args!("violation: {text}"));
    // SAFETY: it has no preconditions. Exit hooks would call back into this library.
    unsafe { libc::_exit(70) }
}

/// Ends the process unless the condition holds.
macro_rules! require {
    ($condition:expr, $($text:tt)*) => {
        if !$condition {
            $crate::violation(format_args!($($text)*))
        }
    };
}
use require;

/// Writes a result where the caller of a C function asked for it, and returns success.
fn put<T>(place: Option<&mut T>, value: T) -> std::ffi::c_int {
    *place.unwrap_or_else(|| violation("a null pointer for a result")) = value;
    0
}
