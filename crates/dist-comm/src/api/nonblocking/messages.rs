//! The nonblocking sends and receives.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::{Nonblocking, OutputBuffer};
#[cfg(doc)]
use crate::api::Communicator;
use crate::api::caller::Caller;
use crate::api::{Message, Request, SourceFilter, TagFilter};
use crate::link::{Claim, Delivery, MessageBuf, Mode};
use crate::reduce::Plain;
use crate::types::{ErrorKind, Kind, RecvSpec, Status};

impl<'env> Nonblocking<'env> {
    /// Starts [`Communicator::send`].
    #[inline]
    #[track_caller]
    pub fn send<T: Plain, A: AsRef<[T]> + Send + 'env>(
        &self,
        data: A,
        dest: usize,
        tag: u32,
    ) -> Request<A> {
        let caller = self.communicator.caller();
        if caller.has_bare_messages() {
            return self.start_unordered(None, move |background| async move {
                background.caller().send_bare(Kind::Send, data.as_ref(), dest, tag).await?;
                Ok(data)
            });
        }
        // SAFETY: the request keeps `data` for as long as it is posted.
        let lend = |data: &mut A| unsafe { MessageBuf::to_send((*data).as_ref()) };
        let post = |buffer: MessageBuf, _| {
            caller.check_message::<T>(Kind::Send, buffer.len())?;
            let mut post = caller.send_call::<T>(Kind::Send, buffer, dest, tag);
            post.scope = self.scope_id();
            caller.comm.start_send(&post, false)
        };
        // SAFETY: `post` names this scope, and `lend` borrows from `data`.
        unsafe { Request::post(self, false, data, lend, post, |_, _| ()) }
    }

    /// Starts [`Communicator::recv`].
    #[inline]
    #[track_caller]
    pub fn recv<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        mut buffer: B,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Request<(B, Status)> {
        let (caller, spec) = (self.communicator.caller(), Caller::recv_spec(source, tag));
        if caller.has_bare_messages() {
            let cancel = Arc::new(AtomicBool::new(false));
            return self.start_unordered(Some(Arc::clone(&cancel)), move |background| async move {
                let caller = background.caller();
                let status =
                    caller.recv_bare(Kind::Recv, buffer.as_mut(), spec, Some(&cancel)).await?;
                Ok((buffer, status))
            });
        }
        self.post_recv(buffer, spec, None)
    }

    /// Starts [`Message::recv`]. The message must be one of this communicator's.
    #[track_caller]
    pub fn recv_matched<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        buffer: B,
        mut message: Message,
    ) -> Request<(B, Status)> {
        if !message.is_of(&self.communicator) {
            let caller = self.communicator.caller();
            let reason =
                ErrorKind::InvalidArgument("the message is of another communicator".into());
            let error = caller.comm.refusal(reason, caller.call(Kind::Recv));
            return self.start_unordered(None, |_| async { Err(error) });
        }
        self.post_recv(buffer, message.spec(), Some(&mut message.claim))
    }

    /// Starts [`Communicator::recv_vec`].
    #[track_caller]
    pub fn recv_vec<T: Plain>(
        &self,
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> Request<(Vec<T>, Status)> {
        self.post_recv_vec(self.communicator.caller(), Kind::Recv, Caller::recv_spec(source, tag))
    }

    pub(in crate::api) fn post_recv_vec<T: Plain>(
        &self,
        caller: Caller<'_>,
        kind: Kind,
        spec: RecvSpec,
    ) -> Request<(Vec<T>, Status)> {
        let post = |buffer, dropped| {
            let mut post = caller.post::<T>(kind, Mode::Receive, buffer, spec);
            post.scope = self.scope_id();
            caller.comm.start_recv(&post, None, dropped)
        };
        let finish = |value: &mut (Vec<T>, Status), delivery: &mut Delivery| {
            // SAFETY: the buffer is the one from `to_allocate` below, and its receive is over.
            value.0 = delivery.buffer.take().map_or(Vec::new(), |it| unsafe { it.into_vec() });
            value.1 = delivery.status;
        };
        let value = (Vec::new(), Status::of_null_peer(spec.tag));
        // SAFETY: `post` names this scope, and no memory of the caller's is lent.
        unsafe {
            Request::post(self, true, value, |_| MessageBuf::to_allocate::<T>(), post, finish)
        }
    }

    /// A `claim` is taken only once nothing can refuse the call.
    #[inline(always)]
    #[track_caller]
    fn post_recv<T: Plain, B: OutputBuffer<T> + Send + 'env>(
        &self,
        buffer: B,
        spec: RecvSpec,
        claim: Option<&mut Option<Claim>>,
    ) -> Request<(B, Status)> {
        let caller = self.communicator.caller();
        // SAFETY: the request keeps the buffer, and does not touch it, for as long as it is posted.
        let lend = |(buffer, _): &mut (B, Status)| unsafe { MessageBuf::to_fill(buffer.as_mut()) };
        let post = |buffer: MessageBuf, dropped| {
            caller.check_message::<T>(Kind::Recv, buffer.len())?;
            let mut post = caller.recv_call::<T>(Kind::Recv, buffer, spec);
            post.scope = self.scope_id();
            caller.comm.start_recv(&post, claim.and_then(Option::take).as_ref(), dropped)
        };
        let finish = |value: &mut (B, Status), delivery: &mut Delivery| value.1 = delivery.status;
        // SAFETY: `post` names this scope, and `lend` borrows from `buffer`.
        unsafe {
            Request::post(self, true, (buffer, Status::of_null_peer(spec.tag)), lend, post, finish)
        }
    }
}
