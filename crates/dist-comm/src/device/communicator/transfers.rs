//! Sends and receives of device buffers.

use std::fmt;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::DeviceComm;
use super::consistency::{CallType, TransferInfo};
use super::session::Work;
use crate::device::gpu::CallersContext;
use crate::device::nccl::{Operation, Transfer};
use crate::reduce::Element;
use crate::types::{Call, ErrorKind, Kind, Result, Site};

/// Sends and receives that progress together, so that ranks which swap data do not wait for each other.
///
/// ```no_run
/// # use dist_comm::device::{DeviceComm, DeviceOptions};
/// # let gpus = DeviceComm::new(&dist_comm::Communicator::alone(), DeviceOptions::default())?;
/// let stream = gpus.gpu().context().default_stream();
/// let (edge, mut halo) = (stream.clone_htod(&[1.0f64; 8])?, stream.alloc_zeros::<f64>(8)?);
/// let (right, left) = ((gpus.rank() + 1) % gpus.size(), (gpus.rank() + gpus.size() - 1) % gpus.size());
/// gpus.transfers(&stream).send(&edge, right).recv(&mut halo, left).submit()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing moves until `submit`"]
pub struct Transfers<'a> {
    communicator: &'a DeviceComm,
    stream: &'a CudaStream,
    ends: Vec<(Transfer, TransferInfo)>,
    /// cudarc's guards for the buffers. Dropping one orders all later use of its buffer after the
    /// work that is on the stream by then, so they must outlive the submission.
    guards: Vec<SyncOnDrop<'a>>,
    /// The first bad argument, which `submit` reports.
    refusal: Option<String>,
}

/// Messages. There are no tags: the sends from one rank to another pair with that one's receives, in
/// order. Both ends give the same type and length, and come between the same two collectives.
impl DeviceComm {
    /// Begins a group of sends and receives on `stream`.
    pub fn transfers<'a>(&'a self, stream: &'a CudaStream) -> Transfers<'a> {
        let refusal = self.gpu().check_owners(stream, &[]).err();
        Transfers { communicator: self, stream, ends: Vec::new(), guards: Vec::new(), refusal }
    }

    /// Sends `data` to rank `dest`. The stream may wait for the receive, so two ranks that swap data
    /// use [`transfers`](Self::transfers).
    #[track_caller]
    pub fn send<T: Element>(
        &self,
        data: &impl DevicePtr<T>,
        dest: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        self.transfers(stream).send(data, dest).submit_as(Kind::Send)
    }

    /// Receives into `buffer` what rank `source` sends.
    #[track_caller]
    pub fn recv<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        source: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        self.transfers(stream).recv(buffer, source).submit_as(Kind::Recv)
    }
}

impl<'a> Transfers<'a> {
    /// Adds a send to rank `dest`. If that is this rank, the group must have the receive too.
    pub fn send<T: Element>(mut self, data: &'a impl DevicePtr<T>, dest: usize) -> Self {
        if self.check_buffer(dest, data.stream()) {
            let _callers = CallersContext::keep();
            self.add::<T>(true, dest, data.len(), data.device_ptr(self.stream));
        }
        self
    }

    /// Adds a receive from rank `source`.
    pub fn recv<T: Element>(mut self, buffer: &'a mut impl DevicePtrMut<T>, source: usize) -> Self {
        if self.check_buffer(source, buffer.stream()) {
            let _callers = CallersContext::keep();
            self.add::<T>(false, source, buffer.len(), buffer.device_ptr_mut(self.stream));
        }
        self
    }

    /// Queues them all, or none if any has a bad argument.
    ///
    /// # Errors
    /// Those of [every call](DeviceComm#errors).
    #[track_caller]
    pub fn submit(self) -> Result<()> {
        self.submit_as(Kind::SendRecv)
    }

    #[track_caller]
    fn submit_as(mut self, kind: Kind) -> Result<()> {
        let (session, rank) = (&self.communicator.session, self.communicator.rank());
        let (mut issuer, call) = (session.issuer()?, Call::unnumbered(kind, Site::caller()));
        // Dropping these changes the thread's context, so they go before `issuer` puts it back.
        let _guards = std::mem::take(&mut self.guards);
        let checked = self.refusal.clone().map_or_else(|| self.check_self_transfers(), Err);
        if let Err(why) = checked.and_then(|()| issuer.check(self.stream, &[])) {
            return Err(session.host.comm().error(ErrorKind::InvalidArgument(why), Some(call)));
        }
        let exchange = Operation::Exchange(self.ends.iter().map(|(end, _)| *end).collect());
        let infos = self.ends.into_iter().map(|(transfer, info)| (transfer.peer, info));
        let call_type = CallType::Transfers(infos.filter(|(peer, _)| *peer != rank).collect());
        // SAFETY: the stream and every peer were checked. Each transfer covers exactly the reported
        // extent of one buffer of this GPU, whose guard is still alive. Extents and guards come
        // from cudarc's safe traits, and are trusted. If this call fails and NCCL's abort hangs,
        // NCCL may use the buffers after the guards have gone. The `device` module's docs tell
        // users of both.
        unsafe { issuer.issue(call, call_type, self.stream, Work::Nccl(exchange)) }
    }

    /// Records why a transfer is refused, if it is the first. Returns whether none has been.
    fn check_buffer(&mut self, peer: usize, owner: &CudaStream) -> bool {
        let size = self.communicator.size();
        let checked = if peer < size {
            self.communicator.gpu().check_owners(self.stream, &[("buffer", owner)])
        } else {
            Err(format!("there is no rank {peer} in a communicator of {size}"))
        };
        self.refusal = self.refusal.take().or(checked.err());
        self.refusal.is_none()
    }

    fn add<T: Element>(
        &mut self,
        is_send: bool,
        peer: usize,
        count: usize,
        (address, guard): (u64, SyncOnDrop<'a>),
    ) {
        let transfer = Transfer { peer, is_send, address, bytes: (count * size_of::<T>()) as u64 };
        self.ends.push((transfer, TransferInfo::new(is_send, T::DTYPE.into(), count)));
        self.guards.push(guard);
    }

    /// The consistency check covers only other ranks, so transfers to this rank are matched here.
    fn check_self_transfers(&self) -> Result<(), String> {
        let rank = self.communicator.rank();
        let own = |is_send: bool| {
            let ends = self.ends.iter().filter(move |(end, _)| end.peer == rank);
            ends.filter(move |(end, _)| end.is_send == is_send).map(|(_, info)| info)
        };
        let are_paired = own(true).count() == own(false).count()
            && own(true).zip(own(false)).all(|(send, receive)| send.matches(receive));
        are_paired.then_some(()).ok_or_else(|| {
            "a rank's sends to itself need receives of the same types and lengths in the same group"
                .to_owned()
        })
    }
}

impl fmt::Debug for Transfers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.ends.iter().map(|(transfer, _)| transfer)).finish()
    }
}
