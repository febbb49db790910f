//! Sends and receives of device buffers.

use std::fmt;
use std::panic::Location;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::DeviceComm;
use super::audit::{Claimed, Note};
use super::nccl::{Operation, Transfer};
use super::session::Work;
use crate::reduce::Element;
use crate::types::{Call, ErrorKind, Kind, Result};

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
    ends: Vec<(Transfer, Note)>,
    /// Once dropped, they order all later use of the buffers after what is then on the stream.
    guards: Vec<SyncOnDrop<'a>>,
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
        if self.admit(dest, data.stream()) {
            self.add::<T>(true, dest, data.len(), data.device_ptr(self.stream));
        }
        self
    }

    /// Adds a receive from rank `source`.
    pub fn recv<T: Element>(mut self, buffer: &'a mut impl DevicePtrMut<T>, source: usize) -> Self {
        if self.admit(source, buffer.stream()) {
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
    fn submit_as(self, kind: Kind) -> Result<()> {
        let (session, rank) = (&self.communicator.session, self.communicator.rank());
        let (mut issuer, call) = (session.issuer()?, Call::unnumbered(kind, Location::caller()));
        let checked = self.refusal.clone().map_or_else(|| self.check_own_ends(), Err);
        if let Err(why) = checked.and_then(|()| issuer.check(self.stream, &[])) {
            return Err(session.host.comm().error(ErrorKind::InvalidArgument(why), Some(call)));
        }
        let transfers = self.ends.iter().map(|(transfer, _)| *transfer).collect();
        let notes = self.ends.into_iter().map(|(transfer, note)| (transfer.peer, note));
        let claimed = Claimed::Transfers(notes.filter(|(peer, _)| *peer != rank).collect());
        // SAFETY: each transfer is one whole buffer of this GPU, whose guard is still in `self`, with
        // a rank that was checked.
        unsafe {
            issuer.issue(call, claimed, self.stream, Work::Nccl(Operation::Exchange(transfers)))
        }
    }

    fn admit(&mut self, peer: usize, owner: &CudaStream) -> bool {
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
        self.ends.push((transfer, Note::new(is_send, T::DTYPE.into(), count)));
        self.guards.push(guard);
    }

    fn check_own_ends(&self) -> Result<(), String> {
        let own = |is_send: bool| {
            let is_own = move |end: &Transfer| {
                end.peer == self.communicator.rank() && end.is_send == is_send
            };
            self.ends.iter().filter(move |(end, _)| is_own(end)).map(|(_, note)| note)
        };
        let are_paired = own(true).count() == own(false).count()
            && own(true).zip(own(false)).all(|(send, receive)| send.fits(receive));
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
