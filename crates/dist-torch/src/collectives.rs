//! Each of PyTorch's collectives, as calls of distworld's.

use distworld::{Communicator, Dtype, Nonblocking, Request};
use pyo3::prelude::*;

use crate::call::Pending;
use crate::errors::refusal;
use crate::options::Options;
use crate::tensors::{Lent, Memory, Tensor};
use crate::torch::Torch;

/// Starts the calls that one of PyTorch's is made of. A coalesced one has a call for each tensor.
pub struct Starter<'a, 'py> {
    pub py: Python<'py>,
    pub comm: Communicator,
    pub pending: &'a mut Pending,
}

type Tensors<'py> = Vec<Tensor<'py>>;

impl<'py> Starter<'_, 'py> {
    /// The names are those that the Python class gives.
    pub fn collective(
        &mut self,
        name: &str,
        mut outputs: Tensors<'py>,
        inputs: Tensors<'py>,
        options: &Options<'py>,
    ) -> PyResult<()> {
        let size = self.comm.size();
        match name {
            "all_reduce" => outputs.into_iter().try_for_each(|tensor| {
                let (op, (calls, mut lent)) =
                    (options.op()?, self.lend(vec![], vec![tensor], true)?);
                self.push(calls.all_reduce(only(&mut lent.outputs)?, op))
            }),
            "reduce" => {
                let (op, root) = (options.op()?, options.root()?);
                let (calls, mut lent) = self.lend(inputs, outputs, true)?;
                self.push(calls.reduce(only(&mut lent.outputs)?, op, root))
            }
            "broadcast" => {
                let (root, (calls, mut lent)) =
                    (options.root()?, self.lend(inputs, outputs, false)?);
                self.push(calls.broadcast(only(&mut lent.outputs)?, root))
            }
            "barrier" => self.push(self.comm.nonblocking().barrier()),
            "all_gather" => self.all_gather(outputs, only(&mut { inputs })?),
            "all_gather_coalesced" => {
                // The outputs come rank by rank, each with a tensor for every input.
                if outputs.len() != size * inputs.len() {
                    return Err(refusal(format!(
                        "all_gather_coalesced needs {size} lists of {} outputs",
                        inputs.len()
                    )));
                }
                let mut lists = Vec::from_iter(inputs.iter().map(|_| Vec::new()));
                for (index, output) in outputs.into_iter().enumerate() {
                    lists[index % inputs.len()].push(output);
                }
                lists
                    .into_iter()
                    .zip(inputs)
                    .try_for_each(|(list, input)| self.all_gather(list, input))
            }
            "all_gather_single" => pairs(outputs, inputs)?
                .try_for_each(|(output, input)| self.all_gather_single(output, input)),
            "gather" => {
                let (root, (calls, mut lent)) =
                    (options.root()?, self.lend(inputs, outputs, false)?);
                self.push(calls.gather_list(only(&mut lent.inputs)?, lent.outputs, root))
            }
            "gather_single" => {
                let (root, (calls, mut lent)) =
                    (options.root()?, self.lend(inputs, outputs, false)?);
                self.push(calls.gather(only(&mut lent.inputs)?, only(&mut lent.outputs)?, root))
            }
            "scatter" => {
                let (root, (calls, mut lent)) =
                    (options.root()?, self.lend(inputs, outputs, false)?);
                self.push(calls.scatter_list(lent.inputs, only(&mut lent.outputs)?, root))
            }
            "reduce_scatter" => {
                let (op, (calls, mut lent)) = (options.op()?, self.lend(inputs, outputs, true)?);
                self.push(calls.reduce_scatter_list(lent.inputs, only(&mut lent.outputs)?, op))
            }
            "reduce_scatter_single" => pairs(outputs, inputs)?.try_for_each(|(output, input)| {
                let op = options.op()?;
                let (calls, mut lent) = self.lend(vec![input], vec![output], true)?;
                self.push(calls.reduce_scatter(
                    only(&mut lent.inputs)?,
                    only(&mut lent.outputs)?,
                    op,
                ))
            }),
            "all_to_all" => {
                let (calls, lent) = self.lend(inputs, outputs, false)?;
                self.push(calls.all_to_all_list(lent.inputs, lent.outputs))
            }
            "all_to_all_single" => {
                self.all_to_all_single(only(&mut outputs)?, only(&mut { inputs })?, &options.splits)
            }
            _ => Err(refusal(format!("there is no collective {name}"))),
        }
    }

    fn all_gather(&mut self, outputs: Tensors<'py>, input: Tensor<'py>) -> PyResult<()> {
        let is_in_place = match outputs.get(self.comm.rank()) {
            Some(own) => is_in_place(&input, own, 0, 1)?,
            None => false,
        };
        let inputs = Vec::from_iter((!is_in_place).then_some(input));
        let (calls, mut lent) = self.lend(inputs, outputs, false)?;
        self.push(calls.all_gather_list(lent.inputs.pop(), lent.outputs))
    }

    fn all_gather_single(&mut self, output: Tensor<'py>, input: Tensor<'py>) -> PyResult<()> {
        let size = self.comm.size();
        if is_in_place(&input, &output, self.comm.rank(), size)? {
            let (calls, mut lent) = self.lend(vec![], vec![output], false)?;
            let parts = only(&mut lent.outputs)?.split(self.py, size);
            return self.push(calls.all_gather_list(None::<Memory>, parts));
        }
        let (calls, mut lent) = self.lend(vec![input], vec![output], false)?;
        self.push(calls.all_gather(only(&mut lent.inputs)?, only(&mut lent.outputs)?))
    }

    fn all_to_all_single(
        &mut self,
        output: Tensor<'py>,
        input: Tensor<'py>,
        splits: &[Vec<usize>],
    ) -> PyResult<()> {
        let splits = [0, 1].map(|side| splits.get(side).map_or(&[][..], Vec::as_slice));
        let is_even = splits.iter().all(|splits| splits.is_empty());
        let receives = self.counts("output", &output, splits[0])?;
        let sends = self.counts("input", &input, splits[1])?;
        let (calls, mut lent) = self.lend(vec![input], vec![output], false)?;
        let (input, output) = (only(&mut lent.inputs)?, only(&mut lent.outputs)?);
        if is_even {
            self.push(calls.all_to_all(input, output))
        } else {
            self.push(calls.all_to_all_v(input, &sends, output, &receives))
        }
    }

    /// The elements for each rank. `splits` divide the first dimension, which is shared evenly without them.
    fn counts(&self, name: &str, tensor: &Tensor<'py>, splits: &[usize]) -> PyResult<Vec<usize>> {
        let (shape, size): (Vec<usize>, _) =
            (tensor.object.getattr("shape")?.extract()?, self.comm.size());
        let (rows, row) =
            (shape.first().copied().unwrap_or(1), shape.iter().skip(1).product::<usize>());
        let even = vec![rows / size; size];
        let splits = if splits.is_empty() { &even } else { splits };
        if splits.iter().try_fold(0usize, |sum, &split| sum.checked_add(split)) != Some(rows) {
            return Err(refusal(format!(
                "the {name}'s first dimension is {rows}, but its parts for {size} ranks are {splits:?}"
            )));
        }
        Ok(splits.iter().map(|split| split * row).collect())
    }

    pub fn send(&mut self, tensors: Tensors<'py>, dest: usize, tag: u32) -> PyResult<()> {
        let (calls, mut lent) = self.lend(tensors, vec![], false)?;
        self.push(calls.send(only(&mut lent.inputs)?, dest, tag))
    }

    pub fn recv(&mut self, tensors: Tensors<'py>, source: Option<usize>, tag: u32) -> PyResult<()> {
        let (calls, mut lent) = self.lend(vec![], tensors, false)?;
        let source = source.map_or(distworld::ANY_SOURCE, Into::into);
        let request = calls.recv(only(&mut lent.outputs)?, source, tag);
        self.pending.requests.push_receive(request);
        Ok(())
    }

    /// Gives the tensors' memory, and calls that take it for elements of their type.
    fn lend(
        &mut self,
        inputs: Tensors<'py>,
        outputs: Tensors<'py>,
        is_reduced: bool,
    ) -> PyResult<(Nonblocking<'static>, Lent)> {
        let mut dtypes = inputs.iter().chain(&outputs).map(|tensor| &tensor.dtype);
        let first = dtypes.next().ok_or_else(|| refusal("the list of tensors is empty"))?;
        if let Some(other) = dtypes.find(|dtype| !dtype.is(first)) {
            return Err(refusal(format!(
                "a call's tensors need one dtype, but have {first} and {other}"
            )));
        }
        let dtype = match Torch::get(self.py)?.dtype(first) {
            Some(dtype) => dtype,
            None if is_reduced => return Err(refusal(format!("{first} cannot be reduced"))),
            None => match first.getattr("itemsize")?.extract()? {
                1 => Dtype::U8,
                2 => Dtype::U16,
                4 => Dtype::U32,
                size => return Err(refusal(format!("{first} has elements of {size} bytes"))),
            },
        };
        Ok((self.comm.with_dtype(dtype).nonblocking(), self.pending.copies.lend(inputs, outputs)?))
    }

    fn push<T: Send + 'static>(&mut self, request: Request<T>) -> PyResult<()> {
        self.pending.requests.push(request);
        Ok(())
    }
}

/// Whether `input` is number `index` of the `parts` that `output` consists of.
fn is_in_place(
    input: &Tensor<'_>,
    output: &Tensor<'_>,
    index: usize,
    parts: usize,
) -> PyResult<bool> {
    Ok(input.is_part_of(output, index)
        && input.dtype.is(&output.dtype)
        && input.bytes()?.checked_mul(parts) == Some(output.bytes()?))
}

fn only<T>(list: &mut Vec<T>) -> PyResult<T> {
    let count = list.len();
    list.pop()
        .filter(|_| count == 1)
        .ok_or_else(|| refusal(format!("expected one tensor, and got {count}")))
}

fn pairs<T>(outputs: Vec<T>, inputs: Vec<T>) -> PyResult<impl Iterator<Item = (T, T)>> {
    if outputs.len() != inputs.len() {
        return Err(refusal(format!(
            "there are {} outputs for {} inputs",
            outputs.len(),
            inputs.len()
        )));
    }
    Ok(outputs.into_iter().zip(inputs))
}
