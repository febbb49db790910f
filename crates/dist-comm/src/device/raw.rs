//! Lets calls take device memory that this crate's version of cudarc does not own.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

/// A device address and a length, which every call takes in place of a cudarc slice.
///
/// ```no_run
/// use dist_comm::Op;
/// use dist_comm::device::{Gpu, RawSlice};
///
/// # let (their_stream, their_rows, their_sum) = (std::ptr::null_mut(), 0, 0);
/// let gpu = Gpu::open(0)?;
/// // SAFETY: the stream and both buffers are GPU 0's, and only that stream uses the buffers.
/// let stream = unsafe { gpu.borrow_stream(their_stream) };
/// let rows = unsafe { RawSlice::<f32>::new(their_rows, 4096, &stream) };
/// let mut sum = unsafe { RawSlice::<f32>::new(their_sum, 1024, &stream) };
/// gpu.fold(&rows, &mut sum, Op::Sum, &stream)?;
/// # Ok::<(), dist_comm::Error>(())
/// ```
pub struct RawSlice<T> {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
    element: PhantomData<T>,
}

impl<T> RawSlice<T> {
    /// `len` elements at `address`, on the GPU of `stream`.
    ///
    /// # Safety
    /// That memory is aligned for `T`, and stays allocated until every call that was given it has run
    /// on its stream. No other stream writes it meanwhile, or reads what a call writes. The buffers
    /// that one call writes overlap none of its others.
    pub unsafe fn new(address: u64, len: usize, stream: &Arc<CudaStream>) -> Self {
        Self { address, len, stream: Arc::clone(stream), element: PhantomData }
    }
}

impl<T> DeviceSlice<T> for RawSlice<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for RawSlice<T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Sync(None))
    }
}

impl<T> DevicePtrMut<T> for RawSlice<T> {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Sync(None))
    }
}

impl<T> fmt::Debug for RawSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawSlice({} at {:#x})", self.len, self.address)
    }
}
