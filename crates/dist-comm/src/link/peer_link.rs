//! Everything between this process and one peer: a wire, opened when first needed, and a channel on
//! it for each communicator.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::reader::{Reader, Surroundings};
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
    /// Nothing more will be read or written, and no loan is held.
    Ended(LinkError),
}

impl Link {
    pub(super) fn new(peer: Arc<Member>) -> Self {
        let (channels, writer, reader) = Default::default();
        Self { peer, state: State::Unopened, channels, writer, reader }
    }

    /// The channel of `context`, which is about to be given something to write. `None` if another
    /// thread has just closed the communicator; the caller then waits, and finds that it has failed.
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

    /// Writes what it can.
    pub(super) fn flush(&mut self, shared: &mut SharedLinkState) {
        match &mut self.state {
            State::Open(_) if self.writer.is_idle() => {}
            State::Open(wire) => {
                self.writer.flush(&mut **wire, &mut self.channels, &mut shared.mail)
            }
            State::Unopened if self.writer.has_output(&mut self.channels) => {
                (shared.dial)(self.peer.id);
                self.state = State::Dialing;
            }
            State::Unopened | State::Dialing => {}
            &mut State::Ended(broken) => self.return_loans(broken, shared),
        }
    }

    /// Writes and reads what it can. `has_exited` is what was known of the peer *before* wires
    /// were last adopted, so that all that it ever sent is within reach now.
    pub(super) fn progress(&mut self, shared: &mut SharedLinkState, has_exited: bool) {
        self.flush(shared);
        let ending = match &mut self.state {
            State::Open(wire) => {
                if has_exited {
                    wire.on_peer_exit();
                }
                let (peer, channels, writer) = (self.peer.id, &mut self.channels, &mut self.writer);
                let wire = &mut **wire;
                self.reader.read(&mut Surroundings { peer, wire, channels, writer, shared }).err()
            }
            State::Unopened | State::Dialing => has_exited.then_some(LinkError::Closed),
            State::Ended(_) => return,
        };
        if let Some(broken) = ending {
            self.end(broken, shared);
        } else if !self.writer.is_blocked() {
            self.flush(shared);
        }
    }

    /// Reads all that has come, rather than up to the first transfer that ends.
    pub(super) fn drain(&mut self, shared: &mut SharedLinkState) {
        // A departed peer had no more than its credit under way, which is far fewer frames than this.
        for _ in 0..1 << 16 {
            activity::take();
            self.progress(shared, false);
            if activity::take().is_none() {
                return;
            }
        }
    }

    pub(super) fn end(&mut self, broken: LinkError, shared: &mut SharedLinkState) {
        if let State::Open(transport) = &mut self.state {
            transport.close();
        }
        self.state = State::Ended(broken);
        self.return_loans(broken, shared);
        activity::mark_wakeup();
    }

    /// Returns whether the peer has asked to be told.
    pub(super) fn close(&mut self, context: ContextId) -> bool {
        self.writer.close(context);
        self.reader.close(context);
        self.channels.remove(&context).is_some_and(|channel| channel.courier.peer_has_inquired)
    }

    fn return_loans(&mut self, broken: LinkError, shared: &mut SharedLinkState) {
        let ending = (self.peer.id, broken);
        self.writer.sever(ending, &mut shared.mail);
        self.reader.sever(ending, shared);
        for channel in self.channels.values_mut() {
            channel.stream.return_loans();
            channel.courier.sever(ending, &mut shared.mail);
        }
    }
}
