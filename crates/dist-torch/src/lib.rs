//! The native module of the Python package `distworld`, a torch.distributed backend for CPU tensors.
//!
//! It links no libtorch, and reads a tensor through its Python methods. Every call is one of distworld's
//! nonblocking calls, so that a wait can stop now and then to let Python handle signals.

mod call;
mod collectives;
mod completions;
mod errors;
mod group;
mod options;
mod store;
mod tensors;
mod torch;

use std::ffi::OsString;
use std::process::ExitCode;

use pyo3::prelude::*;

/// The `distworld` program. Returns its exit code.
#[pyfunction]
fn main(py: Python<'_>) -> PyResult<u8> {
    let args: Vec<OsString> = py.import("sys")?.getattr("argv")?.extract()?;
    // Python's own handler only notes a Ctrl-C, for code that would never run.
    let signal = py.import("signal")?;
    let interrupt = signal.getattr("SIGINT")?;
    let handler = signal.call_method1("getsignal", (&interrupt,))?;
    if handler.is(signal.getattr("default_int_handler")?) {
        signal.call_method1("signal", (interrupt, signal.getattr("SIG_DFL")?))?;
    }
    let code = py.detach(|| dist_cli::main(args));
    Ok((0..=u8::MAX).find(|&number| ExitCode::from(number) == code).unwrap_or(1))
}

#[pymodule]
mod _distworld {
    #[pymodule_export]
    use super::{call::Call, completions::Completions, group::Group, main};
}
