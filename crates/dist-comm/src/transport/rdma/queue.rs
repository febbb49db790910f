//! A reliable queue pair with its registered buffers: sends messages, and hands over completions.
//!
//! Only two-sided sends are used, so a peer can write nowhere but into a buffer posted for it.
//! Invariant: a buffer belongs to the device from its posting until its completion, and else to us.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr, slice};

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::abi::*;
use super::library::{Owned, check};
use super::port::{Device, Place, Port};
use crate::sys;
use crate::sys::Mapping;
use crate::transport::LinkError;

pub(super) const MAX_MESSAGE: usize = 8 << 10;
/// How many buffers there are for each direction.
pub(super) const BUFFERS: usize = 64;
const MEMORY: usize = 2 * BUFFERS * MAX_MESSAGE;
/// A message up to this long rides in its work request, which spares the device a read.
const INLINE: u32 = 188;
/// A packet is sent again after 4.096 µs × 2^this, about a second, up to seven times.
const RESEND_AFTER: u8 = 18;
/// Queue pair and packet numbers have 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;

/// What the other end needs to connect.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Address {
    place: Place,
    queue: u32,
    first_packet: u32,
}

/// A message in a receive buffer, which is ours until it is released.
pub(super) struct Arrival {
    buffer: usize,
    pub len: usize,
    /// The number that its sender attached.
    pub note: u32,
}

/// Readable once a completion has come to a queue that asked for it.
pub(crate) struct Bell {
    channel: Owned<ibv_comp_channel>,
    _device: Arc<Device>,
}

/// Fields drop in order, each before what it was made from.
pub(super) struct Queue {
    pair: Owned<ibv_qp>,
    completions: Owned<ibv_cq>,
    region: Owned<ibv_mr>,
    /// The receive buffers, then the send buffers.
    memory: Mapping,
    pub bell: Arc<Bell>,
    port: Port,
    ops: ibv_context_ops,
    max_inline: usize,
    first_packet: u32,
    posted: u64,
    /// How many sends the peer's device has acknowledged.
    pub acknowledged: u64,
}

impl Queue {
    /// Makes a queue pair with all its receives posted.
    pub(super) fn new(port: &Port) -> Result<Self, String> {
        Self::create(port).map_err(|error| {
            let limit = getrlimit(Resource::Memlock).current;
            match (error.raw_os_error(), limit) {
                (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => format!(
                    "too little lockable memory for {port}: each peer takes {} KiB of it, and the \
                     limit is {} KiB; raise `ulimit -l`",
                    MEMORY >> 10,
                    limit >> 10
                ),
                (Some(libc::EMFILE), _) => format!("{error}; raise `ulimit -n`"),
                _ => format!("cannot make a queue pair on {port}: {error}"),
            }
        })
    }

    fn create(port: &Port) -> io::Result<Self> {
        let Device { library, context, domain, .. } = &*port.device;
        let memory = Mapping::private(MEMORY)?;
        // SAFETY: the range is mapped, and stays so until the region has been dropped.
        let region = unsafe {
            let start = memory.at(0, MEMORY).cast();
            let region = (library.ibv_reg_mr)(domain.get(), start, MEMORY, IBV_ACCESS_LOCAL_WRITE);
            Owned::new(region, library.ibv_dereg_mr)?
        };
        // SAFETY: the context is open, and the bell keeps it so.
        let channel = unsafe {
            let channel = (library.ibv_create_comp_channel)(context.get());
            Owned::new(channel, library.ibv_destroy_comp_channel)?
        };
        let bell = Arc::new(Bell { channel, _device: Arc::clone(&port.device) });
        rustix::io::ioctl_fionbio(&*bell, true)?;
        // SAFETY: the context and the channel outlive it. It has room for every request at once.
        let completions = unsafe {
            let (len, channel) = (2 * BUFFERS as c_int, bell.channel.get());
            let made = (library.ibv_create_cq)(context.get(), len, ptr::null_mut(), channel, 0);
            Owned::new(made, library.ibv_destroy_cq)?
        };
        let create_pair = |max_inline_data| {
            let mut wish = ibv_qp_init_attr {
                send_cq: completions.get(),
                recv_cq: completions.get(),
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
            // SAFETY: the domain and the completion queue outlive it.
            let pair = unsafe {
                Owned::new((library.ibv_create_qp)(domain.get(), &mut wish), library.ibv_destroy_qp)
            };
            pair.map(|pair| (pair, max_inline_data as usize))
        };
        // No query tells how much a device can inline.
        let (pair, max_inline) = create_pair(INLINE).or_else(|_| create_pair(0))?;
        let mut queue = Self {
            pair,
            completions,
            region,
            memory,
            bell,
            port: port.clone(),
            // SAFETY: the context is open, and its table never changes.
            ops: unsafe { (*context.get()).ops },
            max_inline,
            first_packet: sys::random_id()? as u32 & NUMBER_MASK,
            posted: 0,
            acknowledged: 0,
        };
        queue.modify(
            ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: port.number, ..Default::default() },
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        )?;
        (0..BUFFERS).try_for_each(|buffer| queue.post_receive(buffer))?;
        Ok(queue)
    }

    pub(super) fn address(&self) -> Address {
        // SAFETY: the queue pair is alive, and its number never changes.
        let queue = unsafe { (*self.pair.get()).qp_num };
        Address { place: self.port.place, queue, first_packet: self.first_packet }
    }

    /// May block while the kernel looks for the peer's hardware address.
    pub(super) fn connect(&mut self, peer: &Address) -> Result<(), String> {
        let (port, ours, theirs) = (self.port.clone(), self.port.place, peer.place);
        let fault = |why: &dyn std::fmt::Display| {
            format!(
                "{port} cannot reach its peer ({theirs}): {why}; set DIST_RDMA_DEVICES, or correct the device matrix"
            )
        };
        if !ours.matches(&theirs) {
            return Err(fault(&"the addresses are of different kinds"));
        }
        let route = ibv_global_route {
            dgid: ibv_gid(theirs.gid),
            sgid_index: port.gid_index,
            hop_limit: 64,
            ..Default::default()
        };
        let receiving = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: ibv_ah_attr {
                grh: route,
                dlid: theirs.lid,
                is_global: ours.needs_gid_for(&theirs).into(),
                port_num: port.number,
                ..Default::default()
            },
            path_mtu: ours.mtu.min(theirs.mtu).clamp(IBV_MTU_256, IBV_MTU_4096),
            dest_qp_num: peer.queue & NUMBER_MASK,
            rq_psn: peer.first_packet & NUMBER_MASK,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            ..Default::default()
        };
        let sending = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: self.first_packet,
            timeout: RESEND_AFTER,
            retry_cnt: 7,
            // Without end. Credits make it needless, and the wire has its own deadline.
            rnr_retry: 7,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(receiving, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
            .and_then(|()| self.modify(sending, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC))
            .map_err(|error| fault(&error))
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, which: c_int) -> io::Result<()> {
        let modify = self.port.device.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check(unsafe { modify(self.pair.get(), &mut attributes, which | IBV_QP_STATE) })
    }

    /// How many sends the peer's device has yet to acknowledge. At `BUFFERS`, no more can start.
    pub(super) fn under_way(&self) -> usize {
        (self.posted - self.acknowledged) as usize
    }

    /// Sends the parts as one message, of at most `MAX_MESSAGE` bytes. A buffer must be free.
    pub(super) fn send(&mut self, [head, body]: [&[u8]; 2], note: u32) -> Result<(), LinkError> {
        assert!(self.under_way() < BUFFERS);
        let (buffer, len) =
            (BUFFERS + (self.posted % BUFFERS as u64) as usize, head.len() + body.len());
        // SAFETY: `locate` checked the range. Sends complete in order, and fewer than `BUFFERS` are
        // under way, so the last one from this buffer is over.
        let message = unsafe { slice::from_raw_parts_mut(self.locate(buffer, len), len) };
        message[..head.len()].copy_from_slice(head);
        message[head.len()..].copy_from_slice(body);
        let inline = if (1..=self.max_inline).contains(&len) { IBV_SEND_INLINE } else { 0 };
        let mut span = self.span(buffer, len);
        let mut request = ibv_send_wr {
            wr_id: buffer as u64,
            sg_list: &mut span,
            // To some devices, a span of length 0 means 2 GiB.
            num_sge: (len > 0).into(),
            opcode: IBV_WR_SEND_WITH_IMM,
            send_flags: IBV_SEND_SIGNALED | inline,
            imm_data: note.to_be(),
            ..Default::default()
        };
        let refused = LinkError::Rdma("the device refused a send");
        let post = self.ops.post_send.ok_or(refused)?;
        // SAFETY: the request is read during the call, and its span lies in the region.
        check(unsafe { post(self.pair.get(), &mut request, &mut ptr::null_mut()) })
            .or(Err(refused))?;
        self.posted += 1;
        Ok(())
    }

    /// Takes in the completions that have come: at most one for each buffer, since none is posted
    /// meanwhile. Returns whether there were any. Messages that came before a fault are still given.
    pub(super) fn poll(&mut self, mut deliver: impl FnMut(Arrival)) -> Result<bool, LinkError> {
        const BATCH: usize = 8;
        let failed = LinkError::Rdma("the device's completions cannot be read");
        let poll = self.ops.poll_cq.ok_or(failed)?;
        let (mut batch, mut outcome) = ([ibv_wc::default(); BATCH], Ok(false));
        loop {
            // SAFETY: the completion queue is alive, and `batch` has the stated length.
            let count = unsafe { poll(self.completions.get(), BATCH as c_int, batch.as_mut_ptr()) };
            let done = batch.get(..usize::try_from(count).or(Err(failed))?).ok_or(failed)?;
            for completion in done {
                let taken = self.complete(completion).map(|arrival| arrival.map(&mut deliver));
                outcome = outcome.and(taken).map(|_| true);
            }
            if done.len() < BATCH {
                return outcome;
            }
        }
    }

    fn complete(&mut self, completion: &ibv_wc) -> Result<Option<Arrival>, LinkError> {
        let (buffer, len) = (completion.wr_id as usize, completion.byte_len as usize);
        if completion.status != IBV_WC_SUCCESS {
            Err(LinkError::Rdma(self.port.device.library.describe(completion.status)))
        } else if buffer >= BUFFERS {
            self.acknowledged += 1;
            Ok(None)
        } else if completion.wc_flags & IBV_WC_WITH_IMM == 0 || len > MAX_MESSAGE {
            Err(LinkError::Protocol("an RDMA message of another form"))
        } else {
            Ok(Some(Arrival { buffer, len, note: u32::from_be(completion.imm_data) }))
        }
    }

    /// # Safety
    /// `arrival` came from this queue.
    pub(super) unsafe fn bytes<'a>(&'a self, arrival: &'a Arrival) -> &'a [u8] {
        // SAFETY: `locate` checked the range. The receive has completed, and the buffer is not
        // posted again until `release` takes the arrival, which the borrow prevents.
        unsafe { slice::from_raw_parts(self.locate(arrival.buffer, arrival.len), arrival.len) }
    }

    /// Gives a buffer back to the device.
    pub(super) fn release(&mut self, arrival: Arrival) -> Result<(), LinkError> {
        self.post_receive(arrival.buffer).or(Err(LinkError::Rdma("the device refused a receive")))
    }

    fn post_receive(&mut self, buffer: usize) -> io::Result<()> {
        let mut span = self.span(buffer, MAX_MESSAGE);
        let mut request = ibv_recv_wr {
            wr_id: buffer as u64,
            next: ptr::null_mut(),
            sg_list: &mut span,
            num_sge: 1,
        };
        let post = self.ops.post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the request is read during the call, and its span lies in the region.
        check(unsafe { post(self.pair.get(), &mut request, &mut ptr::null_mut()) })
    }

    /// Silences the bell, and has the next completion ring it. Poll afterwards.
    pub(super) fn arm_wakeup(&mut self) -> Result<(), LinkError> {
        let library = self.port.device.library;
        let (mut rung, mut cookie) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and nonblocking, and serves our completion queue alone, which
        // could not be destroyed with an event unacknowledged.
        unsafe {
            while (library.ibv_get_cq_event)(self.bell.channel.get(), &mut rung, &mut cookie) == 0 {
                (library.ibv_ack_cq_events)(rung, 1);
            }
        }
        let refused = LinkError::Rdma("the device refused to announce completions");
        let ask = self.ops.req_notify_cq.ok_or(refused)?;
        // SAFETY: the completion queue is alive.
        check(unsafe { ask(self.completions.get(), 0) }).or(Err(refused))
    }

    fn locate(&self, buffer: usize, len: usize) -> *mut u8 {
        assert!(len <= MAX_MESSAGE);
        self.memory.at(buffer * MAX_MESSAGE, len)
    }

    fn span(&self, buffer: usize, len: usize) -> ibv_sge {
        // SAFETY: the region is alive, and its key never changes.
        let lkey = unsafe { (*self.region.get()).lkey };
        ibv_sge {
            addr: self.locate(buffer, len).expose_provenance() as u64,
            length: len as u32,
            lkey,
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }
}
