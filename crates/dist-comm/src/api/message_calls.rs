//! Describes a send, a receive or a probe to the runtime, under the settings of its handle.

use std::sync::atomic::AtomicBool;

use super::caller::Caller;
use super::{SourceFilter, TagFilter};
use crate::link::{Delivery, MessageBuf, Mode};
use crate::reduce::Plain;
use crate::runtime::{BareMessage, MessageCall};
use crate::types::{ElementType, ErrorKind, Kind, RecvSpec, Result, Status};

impl<'a> Caller<'a> {
    #[inline]
    pub(super) fn recv_spec(
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> RecvSpec {
        RecvSpec { source: source.into().0, tag: tag.into().0 }
    }

    /// With no `delivery`, the source was the null peer.
    #[inline]
    pub(super) fn status(delivery: Option<&Delivery>, spec: RecvSpec) -> Status {
        delivery.map_or(Status::of_null_peer(spec.tag), |it| it.envelope.status())
    }

    #[inline(always)]
    pub(super) fn send_call<T: Plain>(
        self,
        kind: Kind,
        buffer: MessageBuf,
        dest: usize,
        tag: u32,
    ) -> Result<MessageCall<'a>> {
        self.message_call::<T>(
            kind,
            self.send_mode(),
            buffer,
            RecvSpec { source: Some(dest), tag: Some(tag) },
        )
    }

    #[inline(always)]
    pub(super) fn recv_call<T: Plain>(
        self,
        kind: Kind,
        buffer: MessageBuf,
        spec: RecvSpec,
    ) -> Result<MessageCall<'a>> {
        self.message_call::<T>(kind, self.recv_mode(), buffer, spec)
    }

    #[inline(always)]
    pub(super) fn message_call<T: Plain>(
        self,
        kind: Kind,
        mode: Mode,
        buffer: MessageBuf,
        RecvSpec { source: peer, tag }: RecvSpec,
    ) -> Result<MessageCall<'a>> {
        let (element, timeout) =
            (self.message_element::<T>(kind, buffer.len())?, self.settings.timeout());
        Ok(MessageCall {
            kind,
            site: self.site,
            mode,
            peer,
            tag,
            element,
            buffer,
            timeout,
            scope: None,
        })
    }

    /// The type of the elements in a buffer of so many `bytes`.
    #[inline(always)]
    fn message_element<T: Plain>(self, kind: Kind, bytes: usize) -> Result<ElementType> {
        let element = self.settings.element::<T>();
        match self.settings.dtype {
            Some(dtype) if !bytes.is_multiple_of(element.size) => {
                let reason = format!("{bytes} bytes are no whole number of {dtype} elements");
                Err(self.comm.refusal(ErrorKind::InvalidArgument(reason), self.call(kind)))
            }
            _ => Ok(element),
        }
    }

    #[inline]
    fn send_mode(self) -> Mode {
        if self.settings.are_sends_synchronous { Mode::SynchronousSend } else { Mode::Send }
    }

    #[inline]
    fn recv_mode(self) -> Mode {
        if self.settings.are_receives_partial { Mode::PartialReceive } else { Mode::Receive }
    }

    /// Whether messages are futures, and not requests on the links.
    #[inline]
    pub(super) fn has_bare_messages(self) -> bool {
        self.comm.process.protocol.bare_messages().is_some()
    }

    pub(super) async fn send_bare<T: Plain>(
        self,
        kind: Kind,
        data: &[T],
        dest: usize,
        tag: u32,
    ) -> Result<()> {
        self.message_element::<T>(kind, size_of_val(data))?;
        self.bare(kind).send(data, dest, tag, self.send_mode()).await
    }

    pub(super) async fn recv_bare<T: Plain>(
        self,
        kind: Kind,
        buffer: &mut [T],
        spec: RecvSpec,
        cancel: Option<&AtomicBool>,
    ) -> Result<Status> {
        let element = self.message_element::<T>(kind, size_of_val(buffer))?;
        self.bare(kind).recv(buffer, (spec, self.recv_mode(), element), cancel).await
    }

    fn bare(self, kind: Kind) -> BareMessage<'a> {
        let ring = self.comm.process.protocol.bare_messages().expect("the caller has checked");
        BareMessage {
            comm: self.comm,
            ring,
            call: self.call(kind),
            timeout: self.settings.timeout(),
        }
    }
}
