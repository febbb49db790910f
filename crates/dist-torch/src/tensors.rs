//! Lends the memory of a call's tensors to distworld.
//!
//! A contiguous tensor is used where it lies. Any other is *staged*: the call uses a contiguous copy, and
//! an output's is copied back afterwards. So is an output that shares memory with another of the call's
//! tensors.

use std::ops::Range;
use std::ptr::NonNull;

use distworld::{Dtype, OutputBuffer};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::errors::refusal;
use crate::torch::Torch;

/// The bytes of a contiguous CPU tensor, or a part of them.
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    /// A tensor can be given another storage at any time, so it is the storage that is kept.
    storage: Py<PyAny>,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for Memory {}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes lie in `storage`, which lives as long as `self`. `Copies::lend` lends none of them
        // for writing to the same call. That the program neither writes nor resizes a tensor while a call
        // uses it is PyTorch's rule for every backend.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `Copies::lend` lends an output's bytes to its call only once.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl OutputBuffer<u8> for Memory {}

impl Memory {
    fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.len
    }

    /// So many equal parts. The caller has checked that they divide it.
    pub fn split(self, py: Python<'_>, parts: usize) -> Vec<Self> {
        let len = self.len / parts;
        let part = |index| Self {
            // SAFETY: `index * len` is within the bytes.
            start: unsafe { self.start.add(index * len) },
            len,
            storage: self.storage.clone_ref(py),
        };
        (0..parts).map(part).collect()
    }
}

/// One tensor of a call, which has been found to be dense and on the CPU.
pub struct Tensor<'py> {
    pub object: Bound<'py, PyAny>,
    pub dtype: Bound<'py, PyAny>,
    /// `None` if it must be staged.
    memory: Option<Memory>,
}

impl<'py> Tensor<'py> {
    /// The tensors in a list, in a list of lists, or the one that `tensors` is.
    pub fn all(tensors: &Bound<'py, PyAny>) -> PyResult<Vec<Self>> {
        let mut all = Vec::new();
        Self::collect(tensors, 2, &mut all)?;
        Ok(all)
    }

    fn collect(item: &Bound<'py, PyAny>, depth: usize, all: &mut Vec<Self>) -> PyResult<()> {
        match (item.cast::<PyList>(), item.cast::<PyTuple>(), depth.checked_sub(1)) {
            (Ok(list), _, Some(depth)) => {
                list.iter().try_for_each(|it| Self::collect(&it, depth, all))
            }
            (_, Ok(list), Some(depth)) => {
                list.iter().try_for_each(|it| Self::collect(&it, depth, all))
            }
            _ => Self::new(item.clone()).map(|tensor| all.push(tensor)),
        }
    }

    fn new(object: Bound<'py, PyAny>) -> PyResult<Self> {
        let (py, torch) = (object.py(), Torch::get(object.py())?);
        if !object.is_instance(torch.tensor.bind(py))? {
            return Err(refusal(format!("expected a tensor, and got {}", object.get_type())));
        }
        // The result of a functional collective wraps a tensor that may not be ready.
        if !object.get_type().is(&torch.tensor)
            && let Some(unwrap) = object.getattr_opt("trigger_wait")?
        {
            return Self::new(unwrap.call0()?);
        }
        if !object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            let device = object.getattr("device")?;
            return Err(refusal(format!(
                "this backend takes CPU tensors, and got one on {device}; move it to the CPU, or use a \
                 group of another backend for it, such as new_group(backend=\"nccl\")"
            )));
        }
        let layout = object.getattr(intern!(py, "layout"))?;
        if !layout.is(&torch.strided) {
            return Err(refusal(format!(
                "this backend takes dense tensors, and got a {layout} one; pass its to_dense(), and give \
                 DDP no embedding with sparse=True"
            )));
        }
        let dtype = object.getattr(intern!(py, "dtype"))?;
        let is = |name| object.call_method0(name)?.is_truthy();
        let is_real = torch
            .dtype(&dtype)
            .is_some_and(|it| !matches!(it, Dtype::ComplexF32 | Dtype::ComplexF64));
        // A conjugate or negative view has other values than its memory.
        let is_plain = is(intern!(py, "is_contiguous"))?
            && !is(intern!(py, "is_neg"))?
            && (is_real || !is(intern!(py, "is_conj"))?);
        let memory = is_plain.then(|| memory_of(&object)).transpose()?;
        Ok(Self { object, dtype, memory })
    }

    fn addresses(&self) -> Option<Range<usize>> {
        self.memory.as_ref().map(Memory::addresses)
    }

    /// Whether it is part number `index` of the contiguous `whole`, in parts of its own length.
    pub fn is_part_of(&self, whole: &Self, index: usize) -> bool {
        self.addresses().zip(whole.addresses()).is_some_and(|(part, whole)| {
            part.start == whole.start.saturating_add(index.saturating_mul(part.len()))
                && part.end <= whole.end
        })
    }

    pub fn bytes(&self) -> PyResult<usize> {
        match &self.memory {
            Some(memory) => Ok(memory.len),
            None => self.object.getattr(intern!(self.object.py(), "nbytes"))?.extract(),
        }
    }

    /// A contiguous copy. An output's has its values too, since a call may read it, or leave it as it is.
    fn stage(&self) -> PyResult<Bound<'py, PyAny>> {
        let py = self.object.py();
        let named = PyDict::new(py);
        named.set_item("memory_format", py.import("torch")?.getattr("contiguous_format")?)?;
        self.object.call_method0("detach")?.call_method("clone", (), Some(&named))
    }
}

/// `tensor` is dense, contiguous and on the CPU.
fn memory_of(tensor: &Bound<'_, PyAny>) -> PyResult<Memory> {
    let py = tensor.py();
    let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let capacity: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let offset = match tensor.call_method0(intern!(py, "storage_offset"))?.extract::<usize>()? {
        0 => 0,
        offset => offset.saturating_mul(tensor.getattr(intern!(py, "itemsize"))?.extract()?),
    };
    // A tensor with no memory gives its offset from a null pointer.
    let start = match NonNull::new(std::ptr::with_exposed_provenance_mut(address)) {
        _ if len == 0 => NonNull::dangling(),
        Some(start) if address != offset && offset.saturating_add(len) <= capacity => start,
        _ => {
            return Err(refusal(format!(
                "this {} has no memory of its own: its storage was freed, or it wraps another tensor, as a \
                 DTensor does",
                tensor.get_type().name()?
            )));
        }
    };
    Ok(Memory { start, len, storage: storage.unbind() })
}

/// The memory of a call's tensors, in the order in which they were given.
pub struct Lent {
    pub inputs: Vec<Memory>,
    pub outputs: Vec<Memory>,
}

/// The outputs that were staged, each with its copy.
#[derive(Default)]
pub struct Copies(Vec<(Py<PyAny>, Py<PyAny>)>);

impl Copies {
    /// Lends the tensors of one call. No byte that it lends as an output is lent a second time.
    pub fn lend(
        &mut self,
        inputs: Vec<Tensor<'_>>,
        mut outputs: Vec<Tensor<'_>>,
    ) -> PyResult<Lent> {
        if inputs.len() + outputs.len() > 1 {
            stage_overlapping(&inputs, &mut outputs);
        }
        let input = |mut tensor: Tensor<'_>| match tensor.memory.take() {
            Some(memory) => Ok(memory),
            None => memory_of(&tensor.stage()?),
        };
        let output = |mut tensor: Tensor<'_>| match tensor.memory.take() {
            Some(memory) => Ok(memory),
            None => {
                let copy = tensor.stage()?;
                self.0.push((tensor.object.unbind(), copy.clone().unbind()));
                memory_of(&copy)
            }
        };
        Ok(Lent {
            inputs: inputs.into_iter().map(input).collect::<PyResult<_>>()?,
            outputs: outputs.into_iter().map(output).collect::<PyResult<_>>()?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Like any backend's writes, this is hidden from autograd. Inference mode does that, and also lets
    /// any thread write a tensor that was made in that mode. No Python code runs, so no signal interrupts it.
    pub fn copy_back(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mode = Torch::get(py)?.inference_mode.bind(py).call1((true,))?;
        mode.call_method0("__enter__")?;
        let copied = self.0.iter().try_for_each(|(output, copy)| {
            output.bind(py).getattr("data")?.call_method1("copy_", (copy,)).map(drop)
        });
        mode.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
        copied
    }
}

/// Marks outputs for staging, until none that is left overlaps an input or another output.
fn stage_overlapping(inputs: &[Tensor<'_>], outputs: &mut [Tensor<'_>]) {
    let read = inputs.iter().map(|tensor| (tensor.addresses(), None));
    let written = outputs.iter().enumerate().map(|(index, it)| (it.addresses(), Some(index)));
    let filled =
        |(range, index): (Option<Range<_>>, _)| Some((range.filter(|it| !it.is_empty())?, index));
    let mut all = Vec::from_iter(read.chain(written).filter_map(filled));
    all.sort_unstable_by_key(|(range, _)| range.start);
    // In that order, a range overlaps an earlier one if it starts before their furthest end, and a later one
    // if the next starts inside it.
    let mut furthest = 0;
    for (place, (range, output)) in all.iter().enumerate() {
        let next = all.get(place + 1).map_or(usize::MAX, |(next, _)| next.start);
        if let Some(index) = output.filter(|_| range.start < furthest || next < range.end) {
            outputs[index].memory = None;
        }
        furthest = furthest.max(range.end);
    }
}
