//! A reliably connected queue pair with its registered buffers. It posts sends and receives, and
//! polls for their completions.
//!
//! Only two-sided sends are used, so a peer can write only into a buffer that was posted for it.
//! Invariant: a buffer belongs to the device from its posting until its completion, and to this
//! process at all other times.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr, slice};

use serde::{Deserialize, Serialize};

use super::abi::*;
use super::address::PortAddress;
use super::library::{Owned, check};
use super::locked::{self, Region};
use super::port::{Device, Port};
use crate::sys;
use crate::transport::LinkError;
use crate::types::RdmaOptions;

pub(super) const MAX_MESSAGE: usize = 8 << 10;
/// How many buffers there are for each direction.
pub(super) const BUFFERS: usize = 64;
const MEMORY: usize = 2 * BUFFERS * MAX_MESSAGE;
/// How much memory a queue pair locks: its buffers, and an allowance for the driver's own queues.
pub(super) const LOCKED: usize = MEMORY + (64 << 10);
/// A message up to this long is sent inline in its work request, which saves the device a DMA read.
const INLINE: u32 = 188;
/// A packet is sent again after 4.096 µs × 2^this, about a second, up to seven times.
const ACK_TIMEOUT: u8 = 18;
/// Queue pair numbers and packet sequence numbers (PSNs) have 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;

/// What the other end needs to connect.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct QpAddress {
    port: PortAddress,
    qp_num: u32,
    first_psn: u32,
}

/// A message in a receive buffer. The device does not reuse the buffer until it is released.
pub(super) struct Received {
    buffer: usize,
    pub len: usize,
    /// The immediate data that its sender attached.
    pub immediate: u32,
}

/// A descriptor that becomes readable at the first completion after [`QueuePair::arm_wakeup`].
pub(crate) struct CompletionChannel {
    raw: Owned<ibv_comp_channel>,
    _device: Arc<Device>,
}

/// The fields drop in order, so each verbs object is declared before those that it was made from.
pub(super) struct QueuePair {
    qp: Owned<ibv_qp>,
    cq: Owned<ibv_cq>,
    /// The receive buffers, then the send buffers.
    region: Region,
    pub channel: Arc<CompletionChannel>,
    port: Port,
    ops: ibv_context_ops,
    max_inline: usize,
    first_psn: u32,
    posted: u64,
    /// How many sends the peer's device has acknowledged.
    pub acknowledged: u64,
}

impl QueuePair {
    /// Makes a queue pair with all its receives posted.
    pub(super) fn new(port: &Port) -> Result<Self, String> {
        Self::create(port).map_err(|error| match locked::exceeded_limit(&error) {
            Some(limit) => locked::shortage(format_args!("a queue pair on {port}"), LOCKED, limit),
            None if error.raw_os_error() == Some(libc::EMFILE) => {
                format!("{error}; raise `ulimit -n`")
            }
            None => format!("cannot make a queue pair on {port}: {error}"),
        })
    }

    fn create(port: &Port) -> io::Result<Self> {
        let Device { library, context, pd, .. } = &*port.device;
        let region = Region::new(&port.device, MEMORY)?;
        // SAFETY: the context is open, and the `CompletionChannel` keeps it so.
        let raw = unsafe {
            let channel = (library.ibv_create_comp_channel)(context.get());
            Owned::new(channel, library.ibv_destroy_comp_channel)?
        };
        let channel = Arc::new(CompletionChannel { raw, _device: Arc::clone(&port.device) });
        rustix::io::ioctl_fionbio(&*channel, true)?;
        // SAFETY: the context and the channel outlive the completion queue, which has room for a
        // completion of every buffer at once.
        let cq = unsafe {
            let (len, channel) = (2 * BUFFERS as c_int, channel.raw.get());
            let made = (library.ibv_create_cq)(context.get(), len, ptr::null_mut(), channel, 0);
            Owned::new(made, library.ibv_destroy_cq)?
        };
        let create = library.ibv_create_qp;
        let create_qp = |max_inline_data| {
            let mut attributes = ibv_qp_init_attr {
                send_cq: cq.get(),
                recv_cq: cq.get(),
                cap: ibv_qp_cap {
                    max_send_wr: BUFFERS as u32,
                    max_recv_wr: BUFFERS as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the protection domain and the completion queue outlive the queue pair.
            let qp =
                unsafe { Owned::new(create(pd.get(), &mut attributes), library.ibv_destroy_qp) };
            qp.map(|qp| (qp, max_inline_data as usize))
        };
        // Verbs has no query for how much a device can inline, so fall back to none if it refuses.
        let (qp, max_inline) = create_qp(INLINE).or_else(|_| create_qp(0))?;
        let mut queue = Self {
            qp,
            cq,
            region,
            channel,
            port: port.clone(),
            // SAFETY: the context is open, and its table never changes.
            ops: unsafe { (*context.get()).ops },
            max_inline,
            first_psn: sys::random_id()? as u32 & NUMBER_MASK,
            posted: 0,
            acknowledged: 0,
        };
        queue.modify(
            ibv_qp_attr {
                qp_state: IBV_QPS_INIT,
                port_num: port.number,
                pkey_index: port.pkey_index,
                ..Default::default()
            },
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        )?;
        (0..BUFFERS).try_for_each(|buffer| queue.post_receive(buffer))?;
        Ok(queue)
    }

    pub(super) fn address(&self) -> QpAddress {
        // SAFETY: the queue pair is alive, and its number never changes.
        let qp_num = unsafe { (*self.qp.get()).qp_num };
        QpAddress { port: self.port.sources[0].address, qp_num, first_psn: self.first_psn }
    }

    /// Moves the queue pair to the ready-to-send state. May block while the kernel resolves the
    /// peer's hardware address.
    pub(super) fn connect(
        &mut self,
        peer: &QpAddress,
        options: &RdmaOptions,
    ) -> Result<(), String> {
        let (port, source) = (self.port.clone(), self.port.sources[0]);
        let (ours, theirs) = (source.address, peer.port);
        let failed = |why: &dyn std::fmt::Display| {
            format!(
                "{port} cannot reach its peer ({theirs}): {why}; set DIST_RDMA_DEVICES, or correct the device matrix"
            )
        };
        if !ours.matches(&theirs) {
            return Err(failed(&"the addresses are of different kinds"));
        }
        let receiving = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: source.path_to(&theirs, port.number, options),
            path_mtu: ours.mtu.min(theirs.mtu).clamp(IBV_MTU_256, IBV_MTU_4096),
            dest_qp_num: peer.qp_num & NUMBER_MASK,
            rq_psn: peer.first_psn & NUMBER_MASK,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            ..Default::default()
        };
        let sending = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: self.first_psn,
            timeout: ACK_TIMEOUT,
            retry_cnt: 7,
            // 7 means for ever. Credits ensure that the receiver is ready, and the stream above has
            // its own deadline.
            rnr_retry: 7,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(receiving, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
            .and_then(|()| self.modify(sending, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC))
            .map_err(|error| failed(&error))
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, which: c_int) -> io::Result<()> {
        let modify = self.port.device.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check(unsafe { modify(self.qp.get(), &mut attributes, which | IBV_QP_STATE) })
    }

    /// How many sends the peer's device has yet to acknowledge. At `BUFFERS`, no more can start.
    pub(super) fn in_flight(&self) -> usize {
        (self.posted - self.acknowledged) as usize
    }

    /// Sends `head` and `body` as one message of at most `MAX_MESSAGE` bytes. A send buffer must be
    /// free.
    pub(super) fn send(&mut self, head: &[u8], body: &[u8], imm: u32) -> Result<(), LinkError> {
        assert!(self.in_flight() < BUFFERS);
        let buffer = BUFFERS + (self.posted % BUFFERS as u64) as usize;
        let len = head.len() + body.len();
        // SAFETY: `locate` checked the range. Sends complete in order, and fewer than `BUFFERS` are
        // in flight, so the previous send from this buffer has completed.
        let message = unsafe { slice::from_raw_parts_mut(self.locate(buffer, len), len) };
        message[..head.len()].copy_from_slice(head);
        message[head.len()..].copy_from_slice(body);
        let inline = if (1..=self.max_inline).contains(&len) { IBV_SEND_INLINE } else { 0 };
        let mut sge = self.sge(buffer, len);
        let mut request = ibv_send_wr {
            wr_id: buffer as u64,
            sg_list: &mut sge,
            // Some devices read a length of 0 as 2 GiB, so an empty message has no entry.
            num_sge: (len > 0).into(),
            opcode: IBV_WR_SEND_WITH_IMM,
            send_flags: IBV_SEND_SIGNALED | inline,
            imm_data: imm.to_be(),
            ..Default::default()
        };
        let refused = LinkError::Rdma("the device refused a send");
        let post = self.ops.post_send.ok_or(refused)?;
        // SAFETY: the request is read only during the call, and its buffer is in the region.
        check(unsafe { post(self.qp.get(), &mut request, &mut ptr::null_mut()) })
            .or(Err(refused))?;
        self.posted += 1;
        Ok(())
    }

    /// Polls the completion queue until it is empty, and returns whether it had anything. This
    /// ends, since no buffer is posted meanwhile. Messages that arrived before an error are still
    /// delivered.
    pub(super) fn poll(&mut self, mut deliver: impl FnMut(Received)) -> Result<bool, LinkError> {
        const BATCH: usize = 8;
        let failed = LinkError::Rdma("the device's completions cannot be read");
        let poll = self.ops.poll_cq.ok_or(failed)?;
        let (mut batch, mut outcome) = ([ibv_wc::default(); BATCH], Ok(false));
        loop {
            // SAFETY: the completion queue is alive, and `batch` has the stated length.
            let count = unsafe { poll(self.cq.get(), BATCH as c_int, batch.as_mut_ptr()) };
            let done = batch.get(..usize::try_from(count).or(Err(failed))?).ok_or(failed)?;
            for completion in done {
                let taken = self.complete(completion).map(|received| received.map(&mut deliver));
                outcome = outcome.and(taken).map(|_| true);
            }
            if done.len() < BATCH {
                return outcome;
            }
        }
    }

    fn complete(&mut self, completion: &ibv_wc) -> Result<Option<Received>, LinkError> {
        let (buffer, len) = (completion.wr_id as usize, completion.byte_len as usize);
        if completion.status != IBV_WC_SUCCESS {
            Err(LinkError::Rdma(self.port.device.library.describe(completion.status)))
        } else if buffer >= BUFFERS {
            self.acknowledged += 1;
            Ok(None)
        } else if completion.wc_flags & IBV_WC_WITH_IMM == 0 || len > MAX_MESSAGE {
            Err(LinkError::Protocol("an RDMA message of another form"))
        } else {
            Ok(Some(Received { buffer, len, immediate: u32::from_be(completion.imm_data) }))
        }
    }

    /// # Safety
    /// `received` came from this queue pair.
    pub(super) unsafe fn bytes<'a>(&'a self, received: &'a Received) -> &'a [u8] {
        // SAFETY: `locate` checked the range. The receive has completed, and the buffer is not
        // posted again until `release` consumes `received`, which the borrow prevents.
        unsafe { slice::from_raw_parts(self.locate(received.buffer, received.len), received.len) }
    }

    /// Posts a message's buffer for another receive.
    pub(super) fn release(&mut self, received: Received) -> Result<(), LinkError> {
        self.post_receive(received.buffer).or(Err(LinkError::Rdma("the device refused a receive")))
    }

    fn post_receive(&mut self, buffer: usize) -> io::Result<()> {
        let mut sge = self.sge(buffer, MAX_MESSAGE);
        let mut request = ibv_recv_wr {
            wr_id: buffer as u64,
            next: ptr::null_mut(),
            sg_list: &mut sge,
            num_sge: 1,
        };
        let post = self.ops.post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the request is read only during the call, and its buffer is in the region.
        check(unsafe { post(self.qp.get(), &mut request, &mut ptr::null_mut()) })
    }

    /// Drains the completion channel, and asks for an event on it at the next completion. A
    /// completion that came earlier raises none, so poll once more before sleeping.
    pub(super) fn arm_wakeup(&mut self) -> Result<(), LinkError> {
        let (library, channel) = (self.port.device.library, self.channel.raw.get());
        let (mut cq, mut cq_context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and nonblocking, and serves only this completion queue. Each
        // event is acknowledged at once, since destroying the queue would wait for that.
        unsafe {
            while (library.ibv_get_cq_event)(channel, &mut cq, &mut cq_context) == 0 {
                (library.ibv_ack_cq_events)(cq, 1);
            }
        }
        let refused = LinkError::Rdma("the device refused to announce completions");
        let notify = self.ops.req_notify_cq.ok_or(refused)?;
        // SAFETY: the completion queue is alive.
        check(unsafe { notify(self.cq.get(), 0) }).or(Err(refused))
    }

    fn locate(&self, buffer: usize, len: usize) -> *mut u8 {
        assert!(len <= MAX_MESSAGE);
        self.region.memory.at(buffer * MAX_MESSAGE, len)
    }

    fn sge(&self, buffer: usize, len: usize) -> ibv_sge {
        let addr = self.locate(buffer, len).expose_provenance() as u64;
        ibv_sge { addr, length: len as u32, lkey: self.region.key() }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}
