//! Turns errors and panics into Python's exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use distworld::{Error, ErrorKind};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::torch::Torch;

pub const TIMEOUT_ADVICE: &str =
    "the limit is the timeout of init_process_group or new_group, unless the call has its own";

/// A call that was refused before it began.
pub fn refusal(reason: impl std::fmt::Display) -> PyErr {
    PyRuntimeError::new_err(format!("distworld: {reason}"))
}

/// A call that failed, as PyTorch's `DistBackendError`.
pub fn failure(py: Python<'_>, reason: impl std::fmt::Display) -> PyErr {
    let make = |torch: &Torch| torch.backend_error.call1(py, (format!("distworld: {reason}"),));
    match Torch::get(py).and_then(make) {
        Ok(exception) => PyErr::from_value(exception.into_bound(py)),
        Err(error) => error,
    }
}

pub fn convert(py: Python<'_>, error: &Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidArgument(_) | ErrorKind::Unsupported(_) => refusal(error),
        ErrorKind::Timeout { .. } => failure(py, format_args!("{error}; {TIMEOUT_ADVICE}")),
        _ => failure(py, error),
    }
}

/// Runs `work`, and makes a `RuntimeError` of its panic. PyO3 would make a `BaseException` of it, which a
/// program's handlers miss.
pub fn contain<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(refusal("an internal error, which is described on stderr")))
}
