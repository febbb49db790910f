//! NCCL with nothing of ours around it: the benchmark's baseline, and a way to break its rules.

#[path = "../../../../../crates/dist-comm/src/device/nccl/abi.rs"]
#[allow(dead_code)]
mod abi;

use std::ffi::c_void;
use std::path::PathBuf;

use distworld::device::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use super::{Rank, Result};

/// An NCCL communicator with no checks and no deadline.
pub struct Bare {
    nccl: abi::Functions,
    comm: abi::ncclComm_t,
}

impl Bare {
    pub fn join(me: &Rank, is_blocking: bool) -> Result<Self> {
        let path =
            std::env::var_os("DIST_NCCL_LIB").map(PathBuf::from).filter(|path| path.is_file());
        let mut config = abi::ncclConfig_t { blocking: is_blocking.into(), ..abi::NONBLOCKING };
        let (mut id, mut comm) = (abi::ncclUniqueId { internal: [0; 128] }, std::ptr::null_mut());
        // SAFETY: the device communicator has loaded this library for good, and the pointers are live.
        unsafe {
            let library = libloading::Library::new(path.unwrap_or("libnccl.so.2".into()))?;
            let nccl = abi::Functions::find(&library)?;
            assert!(me.rank > 0 || (nccl.ncclGetUniqueId)(&mut id) == abi::ncclSuccess);
            me.world.broadcast(&mut id.internal, 0)?;
            let (rank, size) = (me.rank as i32, me.size as i32);
            let code = (nccl.ncclCommInitRankConfig)(&mut comm, size, id, rank, &mut config);
            let bare = Self { nccl, comm };
            bare.settle(code).map(|()| bare)
        }
    }

    pub fn all_reduce(&self, data: &mut CudaSlice<f32>, stream: &CudaStream) -> Result {
        let (address, count) = (data.device_ptr(data.stream()).0 as *mut c_void, data.len());
        let (sum, stream) = (abi::ncclSum, stream.cu_stream().cast());
        // SAFETY: the communicator is ready, and the buffer outlives the batch.
        self.settle(unsafe {
            (self.nccl.ncclAllReduce)(
                address,
                address,
                count,
                abi::ncclFloat32,
                sum,
                self.comm,
                stream,
            )
        })
    }

    pub fn close(self) -> Result {
        // SAFETY: the communicator is live and idle, and is not used again.
        unsafe {
            self.settle((self.nccl.ncclCommFinalize)(self.comm))?;
            (self.nccl.ncclCommDestroy)(self.comm);
        }
        Ok(())
    }

    fn settle(&self, mut code: abi::ncclResult_t) -> Result {
        while code == abi::ncclInProgress {
            std::thread::yield_now();
            // SAFETY: the communicator is live, and only this thread uses it.
            unsafe { (self.nccl.ncclCommGetAsyncError)(self.comm, &mut code) };
        }
        if code == abi::ncclSuccess {
            Ok(())
        } else {
            Err(format!("NCCL gave error {code}").into())
        }
    }
}

/// Shows that the stand-in objects. Only it can take these calls, since it follows no pointer.
pub fn misuse(me: &Rank, how: &str) -> Result {
    assert_eq!(me.gpus.gpu().context().name()?, "stand-in");
    let bare = Bare::join(me, false)?;
    let data = me.stream.alloc_zeros::<u8>(8)?;
    let (nccl, comm, stream) = (&bare.nccl, bare.comm, me.stream.cu_stream().cast());
    let (address, byte) = (data.device_ptr(&me.stream).0 as *mut c_void, abi::ncclUint8);
    // SAFETY: the stand-in checks every handle and address.
    unsafe {
        let broadcast = |len| (nccl.ncclBroadcast)(address, address, len, byte, 0, comm, stream);
        match how {
            "freed" => _ = [(nccl.ncclCommAbort)(comm), broadcast(8)],
            "in-progress" => _ = [broadcast(8), broadcast(8)],
            "early-event" => _ = (broadcast(8), me.stream.record_event(None)),
            "open-group" => _ = [(nccl.ncclGroupStart)(), broadcast(8), (nccl.ncclCommAbort)(comm)],
            "no-group" => _ = (nccl.ncclGroupEnd)(),
            "lone-send" => bare.settle((nccl.ncclSend)(address, 8, byte, 0, comm, stream))?,
            "overrun" => bare.settle(broadcast(9))?,
            _ => panic!("there is no misuse {how:?}"),
        }
    }
    Ok(me.stream.synchronize()?)
}
