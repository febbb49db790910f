//! Loads and launches the CUDA kernels that reduce equally long arrays, called *rows*, element by
//! element in the order of the pairwise tree.
//!
//! Their source is `fold.cu`. They ship as PTX, which the driver compiles for whichever GPU it has.

mod variant;

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

pub(super) use variant::{Operands, Variant};

const PTX: &str = include_str!("fold.ptx");
const THREADS_PER_BLOCK: u32 = 256;
/// The kernel keeps one partial result for each level of the tree, in a stack of fixed depth.
pub(super) const MAX_ROWS: usize = 1 << 20;

/// Where the rows of one reduction are, as device addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    /// Row `r` is at `first + r * stride`.
    pub first: u64,
    pub stride: u64,
    pub count: usize,
    /// The length of each row and of the result, unless it holds partial results that are wider.
    pub bytes: u64,
    /// The address of row 1, if it lies elsewhere.
    pub second: Option<u64>,
}

impl Rows {
    #[cfg(feature = "nccl")]
    pub(crate) fn pair(left: u64, right: u64, bytes: u64) -> Self {
        Self { first: left, stride: 0, count: 2, bytes, second: Some(right) }
    }
}

pub(super) struct Kernels(Vec<CudaFunction>);

impl Kernels {
    /// Loads every kernel at once. Loading one lazily, at its first launch, may wait for the GPU to
    /// be idle. That could deadlock, since a collective keeps the GPU busy until this rank's next
    /// launch.
    pub(super) fn load(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        let module = context.load_module(Ptx::from_src(PTX))?;
        let functions = variant::ENTRY_NAMES.iter().map(|name| module.load_function(name));
        functions.collect::<Result<_, _>>().map(Self)
    }

    /// Queues the reduction of `rows` into `out`.
    ///
    /// # Safety
    /// There are 1 to [`MAX_ROWS`] rows. They and `out` are this context's memory, aligned for the
    /// variant's elements, and nothing else writes them or uses `out` until the stream has run the
    /// kernel. `out` may be one of the rows if it is as wide, and overlaps none otherwise. Unless
    /// `operands` is [`Operands::WHOLE`], the rows are a [pair](Rows::pair).
    pub(super) unsafe fn launch(
        &self,
        variant: Variant,
        operands: Operands,
        rows: Rows,
        out: u64,
        stream: &CudaStream,
    ) -> Result<(), DriverError> {
        if rows.bytes == 0 {
            return Ok(());
        }
        let variant = variant.on(operands);
        // A block count that overflows is clamped, and the driver then refuses the launch. That
        // takes rows of 4 TiB.
        let blocks = rows.bytes.div_ceil(variant.bytes_per_thread() * u64::from(THREADS_PER_BLOCK));
        let config = LaunchConfig {
            grid_dim: (u32::try_from(blocks).unwrap_or(u32::MAX), 1, 1),
            block_dim: (THREADS_PER_BLOCK, 1, 1),
            shared_mem_bytes: 0,
        };
        let (count, [first, second]) = (rows.count as u32, variant.constants);
        let second_row = rows.second.unwrap_or(rows.first + rows.stride);
        let mut launch = stream.launch_builder(&self.0[variant.entry as usize]);
        launch.arg(&out).arg(&rows.first).arg(&rows.stride).arg(&second_row).arg(&count);
        launch.arg(&rows.bytes).arg(&first).arg(&second);
        // SAFETY: every kernel in `fold.cu` takes these parameters, and the caller guarantees that
        // the memory is valid.
        unsafe { launch.launch(config) }.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ptx_has_exactly_the_kernels_that_are_loaded() {
        let entries = PTX.lines().filter_map(|line| line.strip_prefix(".visible .entry "));
        let mut shipped: Vec<_> = entries.map(|entry| entry.trim_end_matches('(')).collect();
        let mut loaded = variant::ENTRY_NAMES.to_vec();
        shipped.sort_unstable();
        loaded.sort_unstable();
        assert_eq!(shipped, loaded);
    }

    /// The driver may fuse an `add` and a `mul` unless they name their rounding.
    #[test]
    fn no_float_is_fused_flushed_or_approximated() {
        let words = PTX.split_whitespace().filter(|word| !word.starts_with(['.', '%']));
        let mut on_floats: Vec<_> = words
            .filter(|word| word.contains(".f32") || word.contains(".f64") || word.contains(".f16"))
            .filter(|word| !["ld.", "st.", "mov.", "selp."].iter().any(|m| word.starts_with(m)))
            .collect();
        on_floats.sort_unstable();
        on_floats.dedup();
        assert_eq!(
            on_floats.join(" "),
            "add.rn.f32 add.rn.f64 cvt.f32.f16 cvt.rn.f16.f32 mul.rn.f32 mul.rn.f64 neg.f32 neg.f64 \
             setp.nan.f32"
        );
    }
}
