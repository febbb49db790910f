//! Matched probes, by which a thread learns of a message and is sure to be the one that receives it.

use std::fmt;
use std::sync::Arc;

use super::caller::Caller;
use super::{Communicator, SourceFilter, TagFilter};
use crate::link::{Claim, Delivery, MessageBuf, Mode};
use crate::reduce::Plain;
use crate::types::{Kind, RecvSpec, Result, Status};

/// A message that [`Communicator::probe_matched`] has set aside, and that no other receive can take.
/// Dropping it puts it back in its place.
pub struct Message {
    communicator: Communicator,
    status: Status,
    /// `None` for the null peer's, and once it is being received.
    pub(super) claim: Option<Claim>,
}

/// Matched probes. After a plain probe, another thread may receive the message first.
impl Communicator {
    /// Waits for a matching message, and sets it aside for the caller.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// # world.send(&[1.0f32; 3], 0, 0)?;
    /// let message = world.probe_matched(dist_comm::ANY_SOURCE, 0)?;
    /// let mut values = vec![0.0f32; message.status().count];
    /// message.recv(&mut values)?;
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    #[doc(alias = "mprobe")]
    #[track_caller]
    pub fn probe_matched(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Message> {
        let spec = Caller::recv_spec(source, tag);
        let mut found = Delivery::none(spec.tag);
        self.comm().recv(&self.caller().probe_call(Mode::MatchedProbe, spec), None, &mut found)?;
        Ok(self.message(found))
    }

    /// Sets a matching message aside, if one has arrived.
    #[doc(alias = "improbe")]
    #[track_caller]
    pub fn try_probe_matched(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Result<Option<Message>> {
        let spec = Caller::recv_spec(source, tag);
        let (probe, mut found) =
            (self.caller().probe_call(Mode::MatchedProbe, spec), Delivery::none(spec.tag));
        Ok(self.comm().try_claim(&probe, &mut found)?.then(|| self.message(found)))
    }

    fn message(&self, Delivery { status, claim, .. }: Delivery) -> Message {
        Message { communicator: self.clone(), status, claim }
    }
}

impl Message {
    /// Its sender, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it, as [`Communicator::recv`] would on the handle that probed.
    #[track_caller]
    pub fn recv<T: Plain>(mut self, buffer: &mut [T]) -> Result<Status> {
        let (caller, spec) = (self.communicator.caller(), self.spec());
        caller.check_message::<T>(Kind::Recv, size_of_val(buffer))?;
        // SAFETY: a blocking call returns only once the links have let go of its buffer.
        let receive =
            caller.recv_call::<T>(Kind::Recv, unsafe { MessageBuf::to_fill(buffer) }, spec);
        let mut delivery = Delivery::none(spec.tag);
        caller
            .comm
            .recv(&receive, self.claim.take().as_ref(), &mut delivery)
            .map(|()| delivery.status)
    }

    pub(super) fn spec(&self) -> RecvSpec {
        RecvSpec { source: Some(self.status.source), tag: Some(self.status.tag) }
    }

    pub(super) fn is_of(&self, communicator: &Communicator) -> bool {
        Arc::ptr_eq(self.communicator.comm(), communicator.comm())
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(claim) = self.claim.take().filter(|_| !self.communicator.is_inherited()) {
            let comm = self.communicator.comm();
            comm.process.with_links(|links| links.unclaim(comm.group.context, claim));
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("status", &self.status).finish_non_exhaustive()
    }
}
