//! The driver's functions, as `cuda.h` has them. Handles are numbers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::stream::{Mark, STREAMS, Stream};
use super::{CURRENT, Handles, context, memory, physical_gpu};
use crate::ptx::{self, Kernel};
use crate::script::{self, Action, consult};
use crate::{put, require, say, violation};

const NOT_FOUND: c_int = 500;
const NOT_READY: c_int = 600;

static EVENTS: Handles<Mutex<Option<Mark>>> = Handles::new("event");
static MODULES: Handles<String> = Handles::new("module");
static KERNELS: Handles<Kernel> = Handles::new("function");

/// Exports functions that return a `CUresult`, and that the script can fail.
macro_rules! exports {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type),*) -> c_int {
            consult!(stringify!($name));
            $body
        }
    )*};
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Option<&mut c_int>) -> c_int {
    match consult!("cuDriverGetVersion") {
        Action::Answer(scripted) => put(version, scripted),
        _ => put(version, 12_000),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Option<&mut c_int>) -> c_int {
    put(count, script::answer("cuDeviceGetCount", 1))
}

exports! {
    fn cuInit(_flags: c_uint) { 0 }
    fn cuGetErrorString(_code: c_int, text: Option<&mut *const c_char>) {
        put(text, c"a scripted error".as_ptr())
    }
    fn cuDeviceGet(device: Option<&mut c_int>, index: c_int) { put(device, index) }
    // cudarc asks only whether there are memory pools.
    fn cuDeviceGetAttribute(value: Option<&mut c_int>, _which: c_int, _device: c_int) {
        put(value, 1)
    }
    fn cuDeviceGetName(name: Option<&mut [u8; 9]>, _room: c_int, _device: c_int) {
        put(name, *b"stand-in\0")
    }
    fn cuDeviceGetUuid(uuid: Option<&mut [u8; 16]>, device: c_int) {
        put(uuid, [physical_gpu(device as usize) as u8; 16])
    }
    fn cuDeviceGetUuid_v2(uuid: Option<&mut [u8; 16]>, device: c_int) {
        cuDeviceGetUuid(uuid, device)
    }
    fn cuDevicePrimaryCtxRetain(context: Option<&mut usize>, device: c_int) {
        put(context, device as usize + 1)
    }
    fn cuDevicePrimaryCtxRelease_v2(_device: c_int) { 0 }
    fn cuCtxGetCurrent(context: Option<&mut usize>) { put(context, CURRENT.get()) }
    fn cuCtxSetCurrent(context: usize) {
        CURRENT.set(context);
        0
    }
    fn cuCtxSynchronize() {
        Stream::wait_for_all(context());
        0
    }
    fn cuThreadExchangeStreamCaptureMode(_mode: Option<&mut c_int>) { 0 }

    fn cuStreamCreate(stream: Option<&mut usize>, _flags: c_uint) { put(stream, Stream::create()) }
    fn cuStreamDestroy_v2(stream: usize) {
        STREAMS.remove(stream);
        0
    }
    fn cuStreamSynchronize(stream: usize) {
        Stream::get(stream).mark().wait();
        0
    }
    fn cuStreamWaitEvent(stream: usize, event: usize, _flags: c_uint) {
        let mark = last_record(event);
        queue(stream, move || mark.iter().for_each(|mark| _ = mark.wait()))
    }
    fn cuStreamIsCapturing(stream: usize, status: Option<&mut c_int>) {
        put(status, Stream::get(stream).is_capturing.load(Ordering::SeqCst).into())
    }
    fn cuStreamBeginCapture_v2(stream: usize, _mode: c_int) {
        Stream::get(stream).is_capturing.store(true, Ordering::SeqCst);
        0
    }
    fn cuStreamEndCapture(stream: usize, graph: Option<&mut usize>) {
        Stream::get(stream).is_capturing.store(false, Ordering::SeqCst);
        put(graph, 0)
    }
    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), data: usize) {
        queue(stream, move || function(data))
    }

    fn cuEventCreate(event: Option<&mut usize>, _flags: c_uint) {
        context();
        put(event, EVENTS.add(Mutex::default()))
    }
    fn cuEventDestroy_v2(event: usize) {
        EVENTS.remove(event);
        0
    }
    fn cuEventRecord(event: usize, stream: usize) {
        *EVENTS.get(event).lock().unwrap() = Some(Stream::get(stream).mark());
        0
    }
    fn cuEventQuery(event: usize) {
        if last_record(event).is_none_or(|mark| mark.get().is_some()) { 0 } else { NOT_READY }
    }

    fn cuMemAlloc_v2(address: Option<&mut u64>, bytes: usize) {
        context();
        put(address, memory::allocate(bytes))
    }
    fn cuMemFree_v2(address: u64) {
        Stream::wait_for_all(context());
        memory::free(address);
        say("cuMemFree");
        0
    }
    fn cuMemGetInfo_v2(free: Option<&mut usize>, total: Option<&mut usize>) {
        const TOTAL: usize = 1 << 40;
        put(total, TOTAL);
        put(free, TOTAL - memory::allocated())
    }
    fn cuMemAllocAsync(address: Option<&mut u64>, bytes: usize, _stream: usize) {
        put(address, memory::allocate(bytes))
    }
    fn cuMemFreeAsync(address: u64, stream: usize) { queue(stream, move || memory::free(address)) }
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: usize) {
        queue(stream, move || memory::access(address, bytes, |span| span.fill(value)))
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) {
        queue(stream, move || memory::write(to, &memory::read(from, bytes)))
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: usize) {
        // SAFETY: the caller lends that many bytes.
        let staged = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
        queue(stream, move || memory::write(to, &staged))
    }
    // Into pageable memory, the copy is over when the call returns.
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: usize) {
        Stream::get(stream).mark().wait();
        // SAFETY: the caller has room for that many bytes.
        memory::access(from, bytes, |span| unsafe { to.copy_from(span.as_ptr(), bytes) });
        0
    }

    fn cuModuleLoadData(module: Option<&mut usize>, image: *const c_char) {
        context();
        put(module, MODULES.add(text(image)))
    }
    fn cuModuleGetFunction(function: Option<&mut usize>, module: usize, name: *const c_char) {
        let kernel = ptx::parse(&MODULES.get(module), &text(name));
        kernel.map_or(NOT_FOUND, |kernel| put(function, KERNELS.add(kernel)))
    }
    fn cuLaunchKernel(
        function: usize,
        blocks: c_uint, grid_y: c_uint, grid_z: c_uint,
        threads: c_uint, block_y: c_uint, block_z: c_uint,
        _shared: c_uint, stream: usize, parameters: *const *const u8, _extra: *mut c_void,
    ) {
        require!([grid_y, grid_z, block_y, block_z] == [1; 4], "a launch in more than one dimension");
        require!(blocks > 0 && (1..=1024).contains(&threads), "a launch of {blocks} x {threads}");
        let kernel = KERNELS.get(function);
        let read = |(index, &bytes): (usize, &usize)| {
            // SAFETY: the caller gives a pointer for each parameter, to a value of its size.
            ptx::from_bytes(unsafe { std::slice::from_raw_parts(*parameters.add(index), bytes) })
        };
        let arguments: Vec<_> = kernel.parameter_sizes.iter().enumerate().map(read).collect();
        queue(stream, move || kernel.run(blocks, threads, &arguments))
    }
}

fn queue(stream: usize, job: impl FnOnce() + Send + 'static) -> c_int {
    Stream::get(stream).push(job);
    0
}

fn last_record(event: usize) -> Option<Mark> {
    EVENTS.get(event).lock().unwrap().as_ref().map(Arc::clone)
}

fn text(text: *const c_char) -> String {
    // SAFETY: the caller of the exported function gave a terminated string.
    let text = unsafe { CStr::from_ptr(text) }.to_str();
    text.unwrap_or_else(|_| violation("a name or an image that is no text")).to_owned()
}
