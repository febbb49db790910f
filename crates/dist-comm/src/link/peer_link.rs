//! One link: a transport to the peer, opened when there is first something to write, and a channel
//! on it for each communicator.

use std::sync::Arc;
use std::time::Duration;

use super::burst::Burst;
use super::reader::{ReadContext, Reader};
use super::sites::Sites;
use super::writer::{WriteContext, Writer};
use super::{Channel, Channels, LinkError, Report, SharedLinkState};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::{ContextId, Member};

pub(super) struct Link {
    pub peer: Arc<Member>,
    pub state: State,
    pub channels: Channels,
    pub writer: Writer,
    pub reader: Reader,
    pub sites: Sites,
    pub burst: Burst,
    /// When a watch last found that it had read anything.
    pub heard: Option<Duration>,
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
        let (channels, writer, reader, sites, burst) = Default::default();
        Self { peer, state: State::Unopened, channels, writer, reader, sites, burst, heard: None }
    }

    /// The channel of `context`, marked as ready because the caller is about to post on it. `None`
    /// if another thread has just closed the communicator. The caller then posts nothing, and its
    /// wait ends when it sees that the communicator has failed.
    pub(super) fn channel(
        &mut self,
        context: ContextId,
        shared: &SharedLinkState,
    ) -> Option<&mut Channel> {
        let make = || (!shared.closed.contains(&context)).then(Channel::default);
        let channel = self.channels.get_or_try_insert(context, make)?;
        self.writer.mark_ready(context, channel);
        Some(channel)
    }

    /// Why nothing more will pass between the two ends on this communicator, if that is known.
    pub(super) fn gone(&self, context: ContextId) -> Option<LinkError> {
        if self.channels.get(&context).is_some_and(|channel| channel.messages.peer_has_closed) {
            return Some(LinkError::Left);
        }
        if let State::Ended(error) = self.state { Some(error) } else { None }
    }

    /// Whether there is anything to write.
    pub(super) fn has_output(&mut self, shared: &mut SharedLinkState) -> bool {
        let Self { writer, channels, sites, .. } = self;
        let requests = &mut shared.matcher.requests;
        !writer.is_idle() && writer.has_output(&mut WriteContext { channels, sites, requests })
    }

    /// Writes what the transport will take. If there is no transport yet, asks for one.
    #[inline]
    pub(super) fn flush(&mut self, shared: &mut SharedLinkState) {
        if !self.writer.is_idle() {
            self.write(shared);
        }
    }

    fn write(&mut self, shared: &mut SharedLinkState) {
        match &mut self.state {
            State::Open(transport) => {
                let (channels, sites) = (&mut self.channels, &mut self.sites);
                let requests = &mut shared.matcher.requests;
                self.writer.flush(&mut **transport, &mut WriteContext { channels, sites, requests })
            }
            State::Unopened => {
                if self.has_output(shared) {
                    (shared.report)(Report::Wanted(self.peer.id));
                    self.state = State::Dialing;
                }
            }
            State::Dialing => {}
            State::Ended(_) => self.release_buffers(),
        }
    }

    /// Flushes after a nonblocking call has queued a frame with a payload of `len` bytes, unless that
    /// frame may wait for more.
    pub(super) fn flush_or_hold(&mut self, len: usize, shared: &mut SharedLinkState) {
        if !matches!(&self.state, State::Open(transport) if transport.is_write_costly()) {
            return self.flush(shared);
        }
        if !self.burst.holds(len) {
            self.flush(shared);
            self.burst.on_written();
        } else if !shared.held.contains(&self.peer.id) {
            shared.held.push(self.peer.id);
        }
    }

    /// Writes and reads what it can.
    ///
    /// A peer may open a link, write, and exit. So the caller must read `has_exited` *before* it
    /// installs newly opened transports: only then does an exited peer with no transport prove that
    /// the peer sent nothing.
    pub(super) fn progress(&mut self, shared: &mut SharedLinkState, has_exited: bool) {
        self.burst.end();
        self.flush(shared);
        self.read(shared, has_exited);
    }

    /// Reads what it can, and writes the answers.
    #[inline]
    pub(super) fn read(&mut self, shared: &mut SharedLinkState, has_exited: bool) {
        let Self { peer, state, channels, writer, reader, sites, .. } = self;
        let error = match state {
            State::Open(transport) => {
                if has_exited {
                    transport.on_peer_exit();
                }
                let mut link = ReadContext { peer, channels, writer, sites, shared };
                reader.read(&mut **transport, &mut link).err()
            }
            State::Unopened | State::Dialing => has_exited.then_some(LinkError::Closed),
            State::Ended(_) => return,
        };
        if let Some(error) = error {
            if self.writer.is_blocked() && matches!(self.state, State::Open(_)) {
                // Completes a send whose lent payload the peer took just before it went.
                self.write(shared);
            }
            self.end(error, shared);
        } else if !self.writer.is_blocked() {
            self.flush(shared);
        }
    }

    /// Reads all that has arrived, whereas `progress` may stop at a transfer that completes.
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

    #[cold]
    pub(super) fn end(&mut self, error: LinkError, shared: &mut SharedLinkState) {
        if let State::Open(transport) = &mut self.state {
            transport.close();
            if !self.peer.has_exited() {
                let peer = self.peer.id;
                let generation = shared.generations.get(&peer).copied().unwrap_or(0);
                (shared.report)(Report::Ended { peer, generation, error });
            }
        }
        (self.state, self.reader) = (State::Ended(error), Reader::default());
        self.release_buffers();
        shared.on_peer_gone(self.peer.id, None, error);
    }

    /// Drops the channel of `context`. Returns whether the peer had sent a `CloseQuery` on it.
    pub(super) fn close(&mut self, context: ContextId) -> bool {
        if self.writer.release_buffers(context)
            && let State::Open(transport) = &mut self.state
        {
            transport.recall();
        }
        self.reader.close(context);
        self.channels.remove(&context).is_some_and(|channel| channel.messages.peer_has_queried)
    }

    fn release_buffers(&mut self) {
        self.writer = Writer::default();
        for channel in self.channels.values_mut() {
            channel.is_ready = false;
            channel.stream.release_buffers();
            channel.messages.release_buffers();
        }
    }
}
