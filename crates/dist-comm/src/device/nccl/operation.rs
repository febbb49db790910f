//! The operations that NCCL can be asked to queue, as data. All addresses are device addresses.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use super::abi::{self, Functions, cudaStream_t, ncclComm_t, ncclResult_t};
use crate::reduce::{Dtype, Op, Order};

#[derive(Debug)]
pub(crate) enum Operation {
    /// Reduces in place, onto every rank, or onto `root` alone if there is one.
    Reduce { data: u64, count: usize, reduction: NcclReduction, root: Option<usize> },
    /// `count` is the number of elements of the output.
    ReduceScatter { input: u64, output: u64, count: usize, reduction: NcclReduction },
    /// Copies `root`'s data to every rank.
    Broadcast { data: u64, bytes: u64, root: usize },
    /// `bytes` is the length of the input, which may be this rank's part of the output.
    AllGather { input: u64, output: u64, bytes: u64 },
    /// Sends and receives in one NCCL group, so that they progress together.
    Exchange(Vec<Transfer>),
}

/// One send or receive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub peer: usize,
    pub is_send: bool,
    pub address: u64,
    pub bytes: u64,
}

impl Transfer {
    /// A send to `peer` and a receive from it, of these ranges of addresses.
    pub(crate) fn pair(peer: usize, send: Range<u64>, receive: Range<u64>) -> [Self; 2] {
        [(true, send), (false, receive)].map(|(is_send, Range { start, end })| Self {
            peer,
            is_send,
            address: start,
            bytes: end - start,
        })
    }
}

/// A reduction that NCCL does itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NcclReduction {
    dtype: abi::ncclDataType_t,
    op: abi::ncclRedOp_t,
}

impl NcclReduction {
    /// Returns `None` if NCCL lacks this reduction, or would give other bits than `order` promises:
    /// NCCL adds floats in an order that follows the topology, and its float min and max drop a
    /// NaN.
    pub(crate) fn new(dtype: Dtype, op: Op, order: Order) -> Option<Self> {
        let (dtype, is_float) = match dtype {
            Dtype::I8 => (abi::ncclInt8, false),
            Dtype::U8 => (abi::ncclUint8, false),
            Dtype::I32 => (abi::ncclInt32, false),
            Dtype::U32 => (abi::ncclUint32, false),
            Dtype::I64 => (abi::ncclInt64, false),
            Dtype::U64 => (abi::ncclUint64, false),
            Dtype::F16 => (abi::ncclFloat16, true),
            Dtype::Bf16 => (abi::ncclBfloat16, true),
            Dtype::F32 => (abi::ncclFloat32, true),
            Dtype::F64 => (abi::ncclFloat64, true),
            _ => return None,
        };
        let op = match op {
            _ if is_float && order != Order::Any => return None,
            Op::Sum => abi::ncclSum,
            Op::Product => abi::ncclProd,
            Op::Mean if is_float => abi::ncclAvg,
            Op::Min if !is_float => abi::ncclMin,
            Op::Max if !is_float => abi::ncclMax,
            _ => return None,
        };
        Some(Self { dtype, op })
    }
}

impl Operation {
    /// Whether the operation moves no data, so that NCCL need not be called.
    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Reduce { count, .. } | Self::ReduceScatter { count, .. } => *count == 0,
            Self::Broadcast { bytes, .. } | Self::AllGather { bytes, .. } => *bytes == 0,
            Self::Exchange(transfers) => transfers.iter().all(|transfer| transfer.bytes == 0),
        }
    }

    /// # Safety
    /// `comm` is live and ready, and no other thread is using it. The ranks are its ranks. The stream
    /// and the memory are its GPU's, and stay valid until the operation has run or been aborted.
    pub(super) unsafe fn call(
        &self,
        nccl: &Functions,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> ncclResult_t {
        const BYTE: abi::ncclDataType_t = abi::ncclUint8;
        // SAFETY: the caller's promise covers every call here.
        unsafe {
            match *self {
                Self::Reduce { data, count, reduction, root } => {
                    let (data, NcclReduction { dtype, op }) = (ptr(data), reduction);
                    let Some(root) = root.map(|root| root as c_int) else {
                        return (nccl.ncclAllReduce)(data, data, count, dtype, op, comm, stream);
                    };
                    (nccl.ncclReduce)(data, data, count, dtype, op, root, comm, stream)
                }
                Self::ReduceScatter { input, output, count, reduction } => {
                    let NcclReduction { dtype, op } = reduction;
                    let (input, output) = (ptr(input), ptr(output));
                    (nccl.ncclReduceScatter)(input, output, count, dtype, op, comm, stream)
                }
                Self::Broadcast { data, bytes, root } => {
                    let (data, root) = (ptr(data), root as c_int);
                    (nccl.ncclBroadcast)(data, data, bytes as usize, BYTE, root, comm, stream)
                }
                Self::AllGather { input, output, bytes } => {
                    let bytes = bytes as usize;
                    (nccl.ncclAllGather)(ptr(input), ptr(output), bytes, BYTE, comm, stream)
                }
                Self::Exchange(ref transfers) => {
                    let opened = (nccl.ncclGroupStart)();
                    if is_error(opened) {
                        return opened;
                    }
                    let post = |&Transfer { peer, is_send, address, bytes }: &Transfer| {
                        let (data, bytes, peer) = (ptr(address), bytes as usize, peer as c_int);
                        if is_send {
                            (nccl.ncclSend)(data, bytes, BYTE, peer, comm, stream)
                        } else {
                            (nccl.ncclRecv)(data, bytes, BYTE, peer, comm, stream)
                        }
                    };
                    let moving = transfers.iter().filter(|transfer| transfer.bytes > 0);
                    let error = moving.map(post).find(|&code| is_error(code));
                    // Close the group even after an error. An open group would capture this
                    // thread's later calls, on every communicator.
                    let closed = (nccl.ncclGroupEnd)();
                    error.unwrap_or(closed)
                }
            }
        }
    }
}

fn ptr(address: u64) -> *mut c_void {
    address as *mut c_void
}

fn is_error(code: ncclResult_t) -> bool {
    !matches!(code, abi::ncclSuccess | abi::ncclInProgress)
}
