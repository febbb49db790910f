//! What this module must know of the running PyTorch, looked up once; and the user's line of Python.

use distworld::{Communicator, Dtype};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

const DTYPES: [(&str, Dtype); 15] = [
    ("float32", Dtype::F32),
    ("int64", Dtype::I64),
    ("bfloat16", Dtype::Bf16),
    ("float16", Dtype::F16),
    ("float64", Dtype::F64),
    ("uint8", Dtype::U8),
    ("int32", Dtype::I32),
    ("bool", Dtype::Bool),
    ("int8", Dtype::I8),
    ("int16", Dtype::I16),
    ("uint16", Dtype::U16),
    ("uint32", Dtype::U32),
    ("uint64", Dtype::U64),
    ("complex64", Dtype::ComplexF32),
    ("complex128", Dtype::ComplexF64),
];

pub struct Torch {
    pub tensor: Py<PyAny>,
    pub strided: Py<PyAny>,
    pub inference_mode: Py<PyAny>,
    pub backend_error: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, Dtype)>,
    get_frame: Py<PyAny>,
    /// How the paths begin whose lines are not the user's: PyTorch's, ours, and those of their decorators.
    library_paths: Vec<String>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let item = |name| torch.getattr(name).map(Bound::unbind);
            let path = |module| {
                let file = py.import(module)?.getattr("__file__")?;
                let file = file.cast::<PyString>()?.to_string_lossy();
                Ok(file.trim_end_matches("__init__.py").to_owned())
            };
            let modules = ["torch", "distworld", "contextlib", "typing_extensions", "warnings"];
            let dtypes = DTYPES.into_iter().map(|(name, dtype)| Ok((item(name)?, dtype)));
            Ok(Self {
                tensor: item("Tensor")?,
                strided: item("strided")?,
                inference_mode: torch.getattr("_C")?.getattr("_InferenceMode")?.unbind(),
                backend_error: py
                    .import("torch.distributed")?
                    .getattr("DistBackendError")?
                    .unbind(),
                dtypes: dtypes.collect::<PyResult<_>>()?,
                get_frame: py.import("sys")?.getattr("_getframe")?.unbind(),
                library_paths: modules.into_iter().map(path).collect::<PyResult<_>>()?,
            })
        })
    }

    /// `None` for a type that distworld can move but not reduce, such as the 8-bit floats.
    pub fn dtype(&self, dtype: &Bound<'_, PyAny>) -> Option<Dtype> {
        self.dtypes.iter().find(|(theirs, _)| dtype.is(theirs)).map(|(_, ours)| *ours)
    }

    /// The innermost line on the stack that is the user's, or else the outermost.
    pub fn user_line<'py>(&self, py: Python<'py>) -> PyResult<Line<'py>> {
        let mut frame = self.get_frame.bind(py).call0()?;
        loop {
            let code = frame.getattr(intern!(py, "f_code"))?;
            let file = code.getattr(intern!(py, "co_filename"))?.cast_into::<PyString>()?;
            let path = file.to_str().unwrap_or_default();
            if self.library_paths.iter().any(|library| path.starts_with(library)) {
                let outer = frame.getattr(intern!(py, "f_back"))?;
                if !outer.is_none() {
                    frame = outer;
                    continue;
                }
            }
            let number = frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(0);
            return Ok(Line { file, number });
        }
    }
}

/// A line of a Python program.
pub struct Line<'py> {
    pub file: Bound<'py, PyString>,
    pub number: u32,
}

impl Line<'_> {
    /// A handle whose calls are reported as made on this line.
    pub fn apply(&self, comm: &Communicator) -> Communicator {
        comm.with_location(&self.file.to_string_lossy(), self.number)
    }
}

impl std::fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file.to_string_lossy(), self.number)
    }
}
