//! One link: a transport to the peer, opened when there is first something to write, and a channel
//! on it for each communicator.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::reader::{ReadContext, Reader};
use super::writer::Writer;
use super::{Channel, Channels, LinkError, SharedLinkState};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::{ContextId, Member};

pub(super) struct Link {
    pub peer: Arc<Member>,
    pub state: State,
    pub channels: Channels,
    pub writer: Writer,
    pub reader: Reader,
}

pub(super) enum State {
    Unopened,
    Dialing,
    Open(Box<dyn Transport>),
    /// Nothing more will be read or written, and no posted buffer is held.
    Ended(LinkError),
}

impl Link {
    pub(super) fn new(peer: Arc<Member>) -> Self {
        let (channels, writer, reader) = Default::default();
        Self { peer, state: State::Unopened, channels, writer, reader }
    }

    /// The channel of `context`, marked as ready because the caller is about to post on it. `None`
    /// if another thread has just closed the communicator. The caller then posts nothing, and its
    /// wait ends when it sees that the communicator has failed.
    pub(super) fn channel(
        &mut self,
        context: ContextId,
        shared: &SharedLinkState,
    ) -> Option<&mut Channel> {
        let channel = match self.channels.entry(context) {
            Entry::Vacant(_) if shared.closed.contains(&context) => return None,
            entry => entry.or_default(),
        };
        self.writer.mark_ready(context, channel);
        Some(channel)
    }

    /// Writes what the transport will take. If there is no transport yet, asks for one.
    pub(super) fn flush(&mut self, shared: &mut SharedLinkState) {
        match &mut self.state {
            State::Open(_) if self.writer.is_idle() => {}
            State::Open(transport) => {
                self.writer.flush(&mut **transport, &mut self.channels, &mut shared.matcher)
            }
            State::Unopened if self.writer.has_output(&mut self.channels) => {
                (shared.dial)(self.peer.id);
                self.state = State::Dialing;
            }
            State::Unopened | State::Dialing => {}
            &mut State::Ended(error) => self.release_buffers(error, shared),
        }
    }

    /// Writes and reads what it can.
    ///
    /// A peer may open a link, write, and exit. So the caller must read `has_exited` *before* it
    /// installs newly opened transports: only then does an exited peer with no transport prove that
    /// the peer sent nothing.
    pub(super) fn progress(&mut self, shared: &mut SharedLinkState, has_exited: bool) {
        self.flush(shared);
        let error = match &mut self.state {
            State::Open(transport) => {
                if has_exited {
                    transport.on_peer_exit();
                }
                let (peer, channels, writer) = (self.peer.id, &mut self.channels, &mut self.writer);
                let transport = &mut **transport;
                let mut link = ReadContext { peer, transport, channels, writer, shared };
                self.reader.read(&mut link).err()
            }
            State::Unopened | State::Dialing => has_exited.then_some(LinkError::Closed),
            State::Ended(_) => return,
        };
        if let Some(error) = error {
            self.end(error, shared);
        } else if !self.writer.is_blocked() {
            self.flush(shared);
        }
    }

    /// Reads all that has arrived, whereas `progress` stops at the first transfer that completes.
    pub(super) fn drain(&mut self, shared: &mut SharedLinkState) {
        // An exited peer had only what its credit allowed in flight, which is far fewer frames than
        // this bound.
        for _ in 0..1 << 16 {
            activity::take();
            self.progress(shared, false);
            if activity::take().is_none() {
                return;
            }
        }
    }

    pub(super) fn end(&mut self, error: LinkError, shared: &mut SharedLinkState) {
        if let State::Open(transport) = &mut self.state {
            transport.close();
        }
        self.state = State::Ended(error);
        self.release_buffers(error, shared);
        activity::mark_wakeup();
    }

    /// Drops the channel of `context`. Returns whether the peer had sent a `CloseQuery` on it.
    pub(super) fn close(&mut self, context: ContextId) -> bool {
        self.writer.close(context);
        self.reader.close(context);
        self.channels.remove(&context).is_some_and(|channel| channel.messages.peer_has_queried)
    }

    /// Aborts every transfer on the link, so that it holds no posted buffer.
    fn release_buffers(&mut self, error: LinkError, shared: &mut SharedLinkState) {
        let reason = (self.peer.id, error);
        self.writer.abort(reason, &mut shared.matcher);
        self.reader.abort(reason, &mut shared.matcher);
        for channel in self.channels.values_mut() {
            channel.stream.release_buffers();
            channel.messages.abort(reason, &mut shared.matcher);
        }
    }
}
