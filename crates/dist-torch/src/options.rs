//! Reads what follows a collective's tensors.
//!
//! PyTorch's functions pass one object of options. A program that calls a group's methods may pass a root,
//! an operator and a timeout instead, by position or by name, so each argument is known by its type.

use std::time::Duration;

use distworld::Op;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::errors::refusal;

/// The operators in the order of `ReduceOp.RedOpType`.
const OPS: [Op; 8] =
    [Op::Sum, Op::Mean, Op::Product, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor];

#[derive(Default)]
pub struct Options<'py> {
    object: Option<Bound<'py, PyAny>>,
    root: Option<Bound<'py, PyAny>>,
    op: Option<Bound<'py, PyAny>>,
    timeout: Option<Bound<'py, PyAny>>,
    /// Of `all_to_all_single`: the output's, and then the input's.
    pub splits: Vec<Vec<usize>>,
}

impl<'py> Options<'py> {
    pub fn new(positional: &Bound<'py, PyTuple>, named: &Bound<'py, PyDict>) -> PyResult<Self> {
        let (py, mut options) = (positional.py(), Self::default());
        for argument in positional.iter().chain(named.iter().map(|(_, value)| value)) {
            let kind = || argument.get_type().name();
            if argument.is_none() {
            } else if let Some(timeout) = argument.getattr_opt(intern!(py, "timeout"))? {
                (options.timeout, options.object) = (Some(timeout), Some(argument));
            } else if argument.hasattr(intern!(py, "total_seconds"))? {
                options.timeout = Some(argument);
            } else if kind()? == "ReduceOp" || kind()? == "RedOpType" {
                options.op = Some(argument);
            } else if let Ok(sizes) = argument.try_iter() {
                let sizes: PyResult<_> = sizes.map(|size| size?.extract::<usize>()).collect();
                options
                    .splits
                    .push(sizes.map_err(|_| refusal(format!("{argument} is no list of sizes")))?);
            } else if argument.hasattr("__index__")? {
                options.root = Some(argument);
            } else {
                return Err(refusal(format!(
                    "{argument} is no root, operator, timeout or options"
                )));
            }
        }
        Ok(options)
    }

    pub fn is_async(&self) -> PyResult<bool> {
        let Some(object) = &self.object else { return Ok(true) };
        object.getattr(intern!(object.py(), "asyncOp"))?.is_truthy()
    }

    pub fn timeout(&self) -> PyResult<Option<Duration>> {
        self.timeout.as_ref().map_or(Ok(None), duration)
    }

    pub fn root(&self) -> PyResult<usize> {
        let root = match (&self.object, &self.root) {
            (Some(object), _) => object.getattr(intern!(object.py(), "rootRank"))?,
            (None, Some(root)) => root.clone(),
            (None, None) => return Ok(0),
        };
        root.extract().map_err(|_| refusal(format!("root {root} is no rank")))
    }

    pub fn op(&self) -> PyResult<Op> {
        let op = match (&self.object, &self.op) {
            (Some(object), _) => object.getattr(intern!(object.py(), "reduceOp"))?,
            (None, Some(op)) => op.clone(),
            (None, None) => return Ok(Op::Sum),
        };
        // A `ReduceOp` wraps a member of the enumeration.
        let op = op.getattr_opt(intern!(op.py(), "op"))?.unwrap_or(op);
        let known = op.extract::<usize>().ok().and_then(|code| OPS.get(code).copied());
        known.ok_or_else(|| refusal(format!("there is no operator {op} on the CPU")))
    }
}

/// A `timedelta`. PyTorch marks an absent one as zero or as negative.
pub fn duration(timeout: &Bound<'_, PyAny>) -> PyResult<Option<Duration>> {
    let seconds = timeout.call_method0(intern!(timeout.py(), "total_seconds"))?.extract()?;
    Ok(Duration::try_from_secs_f64(seconds).ok().filter(|duration| !duration.is_zero()))
}
