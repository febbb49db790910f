//! One GPU: its primary context, and the reduction kernels loaded into it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex};

use cudarc::driver::result::ctx;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, DriverError};

use super::driver;
use super::kernel::{Kernels, MAX_ROWS, Operands, Rows, Variant};
use crate::reduce::{Element, Op};
use crate::types::{ErrorKind, Result};
use crate::util::lock;

/// The GPUs opened so far, by index. They stay open for the life of the process, because loading
/// the kernels compiles them, and unloading them waits for the GPU, which a drop must never do.
static OPENED: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());

/// A GPU's primary context, which cudarc, candle, burn and CUDA's runtime all use. Clones are cheap.
///
/// ```no_run
/// use dist_comm::{Op, device::Gpu};
///
/// let gpu = Gpu::open(0)?;
/// let stream = gpu.context().default_stream();
/// let rows = stream.clone_htod(&[1.0f32, 2.0, 10.0, 20.0, 100.0, 200.0])?;
/// let mut sum = stream.alloc_zeros::<f32>(2)?;
/// gpu.fold(&rows, &mut sum, Op::Sum, &stream)?;
/// assert_eq!(stream.clone_dtoh(&sum)?, [111.0, 222.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Gpu {
    context: Arc<CudaContext>,
    pub(super) kernels: Arc<Kernels>,
}

impl Gpu {
    /// Opens the GPU with this index among those that the process can see. It stays open until the
    /// process ends.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`], saying what to install, if the driver is missing or too old, or
    /// there is no such GPU.
    pub fn open(index: usize) -> Result<Self> {
        driver::check_version().map_err(ErrorKind::Unsupported)?;
        let count = driver::count().map_err(ErrorKind::Unsupported)?;
        if index >= count {
            return Err(ErrorKind::Unsupported(format!(
                "there is no GPU {index}: this process sees {count}; start one rank for each GPU, \
                 or set DIST_DEVICE"
            ))
            .into());
        }
        let mut opened = lock(&OPENED);
        if let Some(gpu) = opened.get(&index) {
            return Ok(gpu.clone());
        }
        let _callers = CallersContext::keep();
        let context = CudaContext::new(index).map_err(failed_to("open the GPU"))?;
        let kernels = Kernels::load(&context).map_err(failed_to("load the fold kernels"))?;
        Ok(opened.entry(index).or_insert(Self { context, kernels: Arc::new(kernels) }).clone())
    }

    /// Its index among the GPUs that the process can see.
    pub fn index(&self) -> usize {
        self.context.ordinal()
    }

    /// Its context, which makes streams and buffers. Those of any other `CudaContext::new` for the
    /// same index work too, if a call's stream and buffers come from the same one.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Wraps a `CUstream` or `cudaStream_t` that something else owns, such as another version of
    /// cudarc. Null is the default stream. See [`RawSlice`](super::RawSlice) for an example.
    ///
    /// # Safety
    /// It is a stream of this GPU's primary context, and is not destroyed while the result is in use.
    /// cudarc may not order its work with that of other streams. So if it uses a cudarc buffer, the
    /// caller orders that use with the work of the buffer's own stream, the buffer's drop included.
    pub unsafe fn borrow_stream(&self, stream: *mut c_void) -> Arc<CudaStream> {
        // SAFETY: the caller's promise. Dropping the wrapper leaves the stream alone.
        unsafe { self.context.wrap_borrowed_stream(stream.cast()) }
    }

    /// Queues on `stream` the element-wise reduction of the rows of `input`, each as long as `output`.
    /// The bits are those of a reduction over as many ranks, on the CPU or on GPUs.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] unless there are 1 to 2^20 whole rows, all is on this GPU and
    /// of one [`context`](Self::context), and `op` is defined for `T`.
    #[doc(alias = "reduce_rows")]
    pub fn fold<T: Element>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        op: Op,
        stream: &CudaStream,
    ) -> Result<()> {
        let (len, row) = (input.len(), output.len());
        let count = len.checked_div(row).unwrap_or(1);
        let variant = if count * row == len && (1..=MAX_ROWS).contains(&count) {
            Variant::new(T::DTYPE, op, count)
        } else {
            Err(format!("the input's {len} elements are not 1 to {MAX_ROWS} rows of {row}"))
        };
        let owners: [(_, &CudaStream); _] =
            [("input", input.stream()), ("output", output.stream())];
        let variant =
            self.check_owners(stream, &owners).and(variant).map_err(ErrorKind::InvalidArgument)?;
        let (bytes, _callers) = (output.num_bytes() as u64, CallersContext::keep());
        let ((first, _read), (out, _written)) =
            (input.device_ptr(stream), output.device_ptr_mut(stream));
        let rows = Rows { first, stride: bytes, count, bytes, second: None };
        // SAFETY: the rows are exactly `input`, which the borrows keep apart from `output`, and
        // both are on this GPU. Dropping the guards orders all later use of them after the launch.
        // The addresses, lengths and guards come from cudarc's safe traits, and are trusted (see
        // the `device` module's docs).
        unsafe { self.kernels.launch(variant, Operands::WHOLE, rows, out, stream) }
            .map_err(|error| failed_to("launch the fold")(error).into())
    }

    /// Makes this GPU's context current on the calling thread. cudarc's `bind_to_thread` would also
    /// consume a deferred error that the context is keeping for the user.
    #[cfg(feature = "nccl")]
    pub(super) fn make_current(&self) -> Result<(), DriverError> {
        // SAFETY: the context lives as long as the process.
        unsafe { ctx::set_current(self.context.cu_ctx()) }
    }

    /// Checks that a call on `stream` may use some buffers. `owners` has each buffer's name, for
    /// the error, and the stream that the buffer belongs to.
    pub(super) fn check_owners(
        &self,
        stream: &CudaStream,
        owners: &[(&str, &CudaStream)],
    ) -> Result<(), String> {
        for &(name, owner) in [("stream", stream)].iter().chain(owners) {
            if *owner.context() != self.context {
                return Err(format!(
                    "the {name} belongs to another context, on GPU {}; use the primary context of GPU {}",
                    owner.context().ordinal(),
                    self.index()
                ));
            }
            if !are_ordered(stream, owner) {
                return Err(format!(
                    "the {name} and the stream come from different `CudaContext`s, between which \
                     cudarc orders nothing; pass the buffer's own stream"
                ));
            }
        }
        Ok(())
    }
}

/// When dropped, puts back the context that was current on this thread, if there was one. CUDA's
/// runtime takes its current device from that context, so our calls must not leave another there.
#[must_use]
pub(super) struct CallersContext(Option<usize>);

impl CallersContext {
    pub(super) fn keep() -> Self {
        Self(ctx::get_current().ok().flatten().map(|context| context.expose_provenance()))
    }
}

impl Drop for CallersContext {
    fn drop(&mut self) {
        if let Some(context) = self.0 {
            // SAFETY: the context was current on this thread when our call began, and it is the
            // caller who keeps it alive.
            let _ = unsafe { ctx::set_current(std::ptr::with_exposed_provenance_mut(context)) };
        }
    }
}

/// Whether cudarc orders a buffer's use on `stream` with its use, and its drop, on `owner`. Each
/// `CudaContext::new` decides by itself whether to record events and wait for them.
fn are_ordered(stream: &CudaStream, owner: &CudaStream) -> bool {
    let contexts = [stream.context(), owner.context()];
    let [records, waits] = contexts.map(|context| context.is_managing_stream_synchronization());
    // Different `CudaContext`s can have the same stream (the default one). That is enough only if
    // the call's context does not wait for events, since otherwise it needs the buffer's.
    Arc::ptr_eq(contexts[0], contexts[1])
        || if waits { records } else { stream.cu_stream() == owner.cu_stream() }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.index()).finish()
    }
}

pub(super) fn failed_to(action: &'static str) -> impl FnOnce(DriverError) -> ErrorKind {
    move |error| ErrorKind::system(action, std::io::Error::other(describe(error)))
}

/// The error as text, such as `out of memory (CUDA error 2)`.
pub(super) fn describe(error: DriverError) -> String {
    let text = error.error_string().map_or("no description".into(), |text| text.to_string_lossy());
    format!("{text} (CUDA error {})", error.0 as u32)
}
