//! Sends and receives where the protocol has no envelopes. Each is a future, as a collective is.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::CommState;
use super::wait::Awaiting;
use crate::backend::{MlxRing, OpResult};
use crate::link::Mode;
use crate::reduce::Plain;
use crate::types::{Call, ElementType, NULL_PEER, RecvSpec, Result, Status};

/// One message call. A receive that outlasts `timeout` fails the communicator, as any other call does.
#[derive(Clone, Copy)]
pub(crate) struct BareMessage<'a> {
    pub comm: &'a CommState,
    pub ring: &'a MlxRing,
    pub call: Call,
    pub timeout: Option<Duration>,
}

impl BareMessage<'_> {
    pub(crate) async fn send<T: Plain>(
        self,
        data: &[T],
        dest: usize,
        tag: u32,
        mode: Mode,
    ) -> Result<()> {
        if !self.begin(Some(dest), mode)? {
            return Ok(());
        }
        self.wait(dest, self.ring.send(&self.comm.group, data, dest, tag)).await
    }

    pub(crate) async fn recv<T: Plain>(
        self,
        buffer: &mut [T],
        (spec, mode, element): (RecvSpec, Mode, ElementType),
        cancel: Option<&AtomicBool>,
    ) -> Result<Status> {
        if !self.begin(spec.source, mode)? {
            return Ok(Status::of_null_peer(spec.tag));
        }
        let count = size_of_val(buffer).checked_div(element.size).unwrap_or(buffer.len());
        let receive = self.ring.recv(&self.comm.group, buffer, spec, cancel);
        Ok(Status { count, ..self.wait(spec.source.unwrap_or(0), receive).await? })
    }

    /// Returns whether there is anything to move.
    fn begin(self, peer: Option<usize>, mode: Mode) -> Result<bool> {
        self.comm.process.inject_fault();
        self.comm.check_rank(peer, &self.call)?;
        let refused = match mode {
            Mode::Send | Mode::Receive => return Ok(peer != Some(NULL_PEER)),
            Mode::SynchronousSend => "a synchronous send",
            _ => "a message of unknown length",
        };
        Err(self.comm.refusal(self.ring.refuse(refused), self.call))
    }

    async fn wait<T>(self, peer: usize, operation: impl Future<Output = OpResult<T>>) -> Result<T> {
        let Self { comm, call, timeout, .. } = self;
        let limit = timeout.or(comm.process.options.op_timeout);
        let result = comm.wait(&call, Awaiting::Rank(peer), limit, pin!(operation)).await;
        result.map_err(|kind| comm.error(kind, Some(call)))
    }
}
