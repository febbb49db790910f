//! Describes a send, a receive or a probe to the runtime, under the settings of its handle.

use std::sync::atomic::AtomicBool;

use super::caller::Caller;
use super::{SourceFilter, TagFilter};
use crate::link::{Key, MessageBuf, Mode, Post};
use crate::reduce::{Dtype, Plain};
use crate::runtime::BareMessage;
use crate::types::{Error, ErrorKind, Kind, RecvSpec, Result, Status};

impl<'a> Caller<'a> {
    #[inline]
    pub(super) fn recv_spec(
        source: impl Into<SourceFilter>,
        tag: impl Into<TagFilter>,
    ) -> RecvSpec {
        RecvSpec { source: source.into().0, tag: tag.into().0 }
    }

    #[inline(always)]
    pub(super) fn send_call<T: Plain>(
        self,
        kind: Kind,
        buffer: MessageBuf,
        dest: usize,
        tag: u32,
    ) -> Post<'a> {
        self.post::<T>(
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
    ) -> Post<'a> {
        self.post::<T>(kind, self.recv_mode(), buffer, spec)
    }

    #[inline(always)]
    pub(super) fn probe_call(self, mode: Mode, spec: RecvSpec) -> Post<'a> {
        self.post::<u8>(Kind::Probe, mode, MessageBuf::NONE, spec)
    }

    #[inline(always)]
    pub(super) fn post<T: Plain>(
        self,
        kind: Kind,
        mode: Mode,
        buffer: MessageBuf,
        spec: RecvSpec,
    ) -> Post<'a> {
        let (group, RecvSpec { source: rank, tag }) = (&self.comm.group, spec);
        Post {
            context: group.context,
            mode,
            rank,
            peer: rank.and_then(|rank| group.members.get(rank)),
            key: Key::new(rank, tag),
            element: self.settings.element::<T>().encode(),
            buffer,
            kind,
            site: self.site,
            timeout: self.settings.timeout(),
            scope: None,
        }
    }

    /// Refuses a buffer of so many `bytes` that ends within an element of the handle's type.
    #[inline(always)]
    pub(super) fn check_message<T: Plain>(self, kind: Kind, bytes: usize) -> Result<()> {
        match self.settings.dtype {
            Some(dtype) if !bytes.is_multiple_of(self.settings.element::<T>().size) => {
                Err(self.refuse_message(kind, bytes, dtype))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn refuse_message(self, kind: Kind, bytes: usize, dtype: Dtype) -> Error {
        let reason = format!("{bytes} bytes are no whole number of {dtype} elements");
        self.comm.refusal(ErrorKind::InvalidArgument(reason), self.call(kind))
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
        self.check_message::<T>(kind, size_of_val(data))?;
        self.bare(kind).send(data, dest, tag, self.send_mode()).await
    }

    pub(super) async fn recv_bare<T: Plain>(
        self,
        kind: Kind,
        buffer: &mut [T],
        spec: RecvSpec,
        cancel: Option<&AtomicBool>,
    ) -> Result<Status> {
        self.check_message::<T>(kind, size_of_val(buffer))?;
        let element = self.settings.element::<T>();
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
