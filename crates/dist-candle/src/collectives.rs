//! Collectives on tensors.

use candle_core::Tensor;
use candle_core::shape::Dim;
use distworld::{Comm, Op};

use crate::error::{Error, Result};
use crate::storage::{dtype, with_bytes};

/// Collectives on any tensor, whatever its strides. No gradient flows through them.
///
/// All ranks must pass tensors of one shape, on one kind of device. Another type or number of elements is
/// an error, but another shape with as many elements is not noticed.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use dist_candle::Collectives;
///
/// # let world = distworld::init()?;
/// let partial = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
/// let sum = partial.t()?.all_reduce(&world, distworld::Op::Sum)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Collectives: sealed::Sealed {
    /// The reduction of all ranks' tensors.
    fn all_reduce(&self, world: &Comm, op: Op) -> Result<Tensor>;

    /// Writes that reduction over this tensor, and so into any tensor that it is a view of. It copies
    /// nothing if this one is contiguous, which off the CPU it must be.
    fn all_reduce_in_place(&self, world: &Comm, op: Op) -> Result<()>;

    /// The tensor of `root`.
    fn broadcast_from(&self, world: &Comm, root: usize) -> Result<Tensor>;

    /// All ranks' tensors, joined along `dim`.
    fn all_gather(&self, world: &Comm, dim: impl Dim) -> Result<Tensor>;

    /// This rank's part of the reduction, which is cut along `dim` into an equal part for each rank.
    fn reduce_scatter(&self, world: &Comm, op: Op, dim: impl Dim) -> Result<Tensor>;

    /// Cuts this tensor along `dim` into an equal part for each rank, and joins the parts that it gets.
    fn all_to_all(&self, world: &Comm, dim: impl Dim) -> Result<Tensor>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for candle_core::Tensor {}
}

/// A collective that writes a tensor. Its input, where it has another, is contiguous.
#[derive(Clone, Copy)]
pub(crate) enum Call<'a> {
    AllReduce(Op),
    Broadcast(usize),
    AllGather(&'a Tensor),
    ReduceScatter(&'a Tensor, Op),
    AllToAll(&'a Tensor),
}

impl Call<'_> {
    fn run(self, world: &Comm, output: Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if output.device().is_cuda() {
            return crate::cuda::run(self, world, &output).map(|()| output);
        }
        let world = world.with_dtype(dtype(&output)?);
        with_bytes(&output, |into| match self {
            Self::AllReduce(op) => Ok(world.all_reduce(into, op)?),
            Self::Broadcast(root) => Ok(world.broadcast(into, root)?),
            Self::AllGather(input) => with_bytes(input, |from| Ok(world.all_gather(from, into)?)),
            Self::ReduceScatter(input, op) => {
                with_bytes(input, |from| Ok(world.reduce_scatter(from, into, op)?))
            }
            Self::AllToAll(input) => with_bytes(input, |from| Ok(world.all_to_all(from, into)?)),
        })?;
        Ok(output)
    }
}

/// Runs a call that divides its buffers along their first axis, on `tensor` with `dim` put first. `len`
/// gives the output's length along it.
fn along(
    tensor: &Tensor,
    dim: impl Dim,
    len: impl FnOnce(usize) -> Result<usize>,
    run: impl FnOnce(&Tensor, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let dim = dim.to_index(tensor.shape(), "collective")?;
    let input = tensor.detach().transpose(0, dim)?.contiguous()?;
    let shape = [&[len(input.dim(0)?)?], &input.dims()[1..]].concat();
    Ok(run(&input, Tensor::zeros(shape, input.dtype(), input.device())?)?.transpose(0, dim)?)
}

fn part(len: usize, world: &Comm) -> Result<usize> {
    let (size, reason) = (world.size(), "cannot be cut into equal parts for");
    let refusal = || Error::invalid(format!("an axis of {len} {reason} {size} ranks"));
    len.is_multiple_of(size).then_some(len / size).ok_or_else(refusal)
}

impl Collectives for Tensor {
    fn all_reduce(&self, world: &Comm, op: Op) -> Result<Tensor> {
        Call::AllReduce(op).run(world, self.detach().force_contiguous()?)
    }

    fn all_reduce_in_place(&self, world: &Comm, op: Op) -> Result<()> {
        Call::AllReduce(op).run(world, self.clone()).map(drop)
    }

    fn broadcast_from(&self, world: &Comm, root: usize) -> Result<Tensor> {
        Call::Broadcast(root).run(world, self.detach().force_contiguous()?)
    }

    fn all_gather(&self, world: &Comm, dim: impl Dim) -> Result<Tensor> {
        let run = |input: &Tensor, output| Call::AllGather(input).run(world, output);
        along(self, dim, |len| Ok(len * world.size()), run)
    }

    fn reduce_scatter(&self, world: &Comm, op: Op, dim: impl Dim) -> Result<Tensor> {
        let run = |input: &Tensor, output| Call::ReduceScatter(input, op).run(world, output);
        along(self, dim, |len| part(len, world), run)
    }

    fn all_to_all(&self, world: &Comm, dim: impl Dim) -> Result<Tensor> {
        let run = |input: &Tensor, output| Call::AllToAll(input).run(world, output);
        along(self, dim, |len| part(len, world).map(|_| len), run)
    }
}
