//! A communicator's sends, receives and probes. Unlike collectives they take no number and wait in no
//! queue: each checks its ranks, and then waits for the protocol to carry it out.

use std::pin::pin;

use super::CommState;
use super::wait::Awaiting;
use crate::backend::{Messages, OpResult};
use crate::progress::until;
use crate::reduce::Plain;
use crate::types::{Call, ErrorKind, RecvSpec, Result, Status};

impl CommState {
    /// Every message call begins with this. `peer` is `None` for any source.
    #[inline]
    fn begin_message(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        self.process.inject_fault();
        self.check_rank(peer, call)
    }

    /// Also fails if the communicator has.
    #[inline]
    pub(crate) fn check_rank(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        let (peer, size) = (peer.unwrap_or(0), self.group.size());
        if peer < size && self.failure().is_none() {
            return Ok(());
        }
        let reason = format!("there is no rank {peer} in a communicator of {size}");
        Err(self.refusal(ErrorKind::InvalidArgument(reason), *call))
    }

    /// A send on this thread. If the fast path takes the message, no future is built.
    #[inline]
    pub(crate) fn send_blocking<T: Plain>(
        &self,
        data: &[T],
        dest: usize,
        tag: u32,
        call: &Call,
    ) -> Result<()> {
        self.begin_message(Some(dest), call)?;
        let messages = self.process.protocol.messages(&self.group).ok();
        let sent = messages.and_then(|messages| messages.try_send_fast(data, dest, tag));
        sent.map_or_else(|| self.block_on(self.finish_send(data, dest, tag, call)), Ok)
    }

    /// A receive on this thread, likewise.
    #[inline]
    pub(crate) fn recv_blocking<T: Plain>(
        &self,
        buffer: &mut [T],
        spec: RecvSpec<'_>,
        call: &Call,
    ) -> Result<Status> {
        self.begin_message(spec.source, call)?;
        let messages = self.process.protocol.messages(&self.group).ok();
        let Some(status) = messages.and_then(|it| it.try_recv_fast(buffer, spec)) else {
            return self.block_on(self.finish_recv(buffer, spec, call));
        };
        // Returning credit flushes the link, which may have finished another thread's send.
        self.process.progress.wake_if_needed();
        Ok(status)
    }

    pub(crate) async fn send<T: Plain>(
        &self,
        data: &[T],
        dest: usize,
        tag: u32,
        call: Call,
    ) -> Result<()> {
        self.begin_message(Some(dest), &call)?;
        self.finish_send(data, dest, tag, &call).await
    }

    pub(crate) async fn recv<T: Plain>(
        &self,
        buffer: &mut [T],
        spec: RecvSpec<'_>,
        call: Call,
    ) -> Result<Status> {
        self.begin_message(spec.source, &call)?;
        self.finish_recv(buffer, spec, &call).await
    }

    pub(crate) async fn recv_vec<T: Plain>(
        &self,
        spec: RecvSpec<'_>,
        call: Call,
    ) -> Result<(Vec<T>, Status)> {
        let receive = self.begin_probe(spec, &call)?.recv_vec(spec, &call);
        self.wait_for_message(&call, spec.source, spec.tag, receive).await
    }

    pub(crate) async fn probe(&self, spec: RecvSpec<'_>, call: Call) -> Result<Status> {
        let messages = self.begin_probe(spec, &call)?;
        self.wait_for_message(&call, spec.source, spec.tag, until(|| messages.probe(spec))).await
    }

    pub(crate) fn try_probe(&self, spec: RecvSpec<'_>, call: Call) -> Result<Option<Status>> {
        let found = self.begin_probe(spec, &call)?.probe(spec);
        self.process.progress.wake_if_needed();
        Ok(found.and_then(Result::ok))
    }

    /// Begins a call that learns a message's length from its envelope.
    fn begin_probe(&self, spec: RecvSpec<'_>, call: &Call) -> Result<Messages<'_>> {
        self.begin_message(spec.source, call)?;
        self.process.protocol.messages(&self.group).map_err(|why| self.refusal(why(), *call))
    }

    async fn finish_send<T: Plain>(
        &self,
        data: &[T],
        dest: usize,
        tag: u32,
        call: &Call,
    ) -> Result<()> {
        let send = self.process.protocol.send(&self.group, data, dest, tag);
        self.wait_for_message(call, Some(dest), Some(tag), send).await
    }

    async fn finish_recv<T: Plain>(
        &self,
        buffer: &mut [T],
        spec: RecvSpec<'_>,
        call: &Call,
    ) -> Result<Status> {
        let receive = self.process.protocol.recv(&self.group, buffer, spec, call);
        self.wait_for_message(call, spec.source, spec.tag, receive).await
    }

    async fn wait_for_message<T>(
        &self,
        call: &Call,
        peer: Option<usize>,
        tag: Option<u32>,
        operation: impl Future<Output = OpResult<T>>,
    ) -> Result<T> {
        let (awaiting, limit) = (Awaiting::Message { peer, tag }, self.process.options.op_timeout);
        let result = self.wait(call, awaiting, limit, pin!(operation)).await;
        result.map_err(|kind| self.error(kind, Some(*call)))
    }
}
