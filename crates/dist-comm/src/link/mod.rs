//! Ordered links between processes, one for each pair, shared by all communicators.
//!
//! Knows processes and contexts, never ranks. Nothing here waits: operations post transfers, and
//! whichever thread pumps a link moves everybody's bytes.

mod buffers;
mod fast_path;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod matcher;
mod message_channel;
mod messages;
mod peer_link;
mod reader;
mod shutdown;
mod stream;
mod writer;

use std::sync::{Arc, Mutex};

use crossbeam_channel::Receiver;
use rustix::event::{PollFd, Timespec};

pub(crate) use buffers::{PostedBuffersGuard, RecvBuf, SendBuf};
pub(crate) use matcher::{Arrival, Envelope, Filter, Outcome, RequestId};
pub(crate) use message_channel::SendDescriptor;

use crate::progress::{Interest, Reactor, activity};
use crate::transport::{LinkError, Transport};
use crate::types::{ContextId, Fingerprint, Group, Member, ProcessId};
use crate::util::{BoundedMap, IdMap, lock};
use matcher::Matcher;
use message_channel::MessageChannel;
use peer_link::{Link, State};
use stream::Stream;

/// The most that a peer may send unasked on one communicator, for collectives and for messages each.
const MAX_WINDOW: usize = 256 << 10;

/// A wire that the control thread has opened, and to whom.
pub(crate) type Opened = (Arc<Member>, Box<dyn Transport>);

/// A communicator, as the links know it.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub context: ContextId,
    window: usize,
}

impl Route {
    /// The window shrinks in a large communicator, so that all its peers together cost little memory.
    #[inline]
    pub(crate) fn of(group: &Group) -> Self {
        let window = (8 << 20) / group.size() as u32;
        Self { context: group.context, window: (window as usize).clamp(16 << 10, MAX_WINDOW) }
    }
}

/// How far a collective's stream has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct StreamState {
    pub sent: u64,
    pub received: u64,
    pub mismatch: Option<Fingerprint>,
}

#[derive(Default)]
struct Channel {
    stream: Stream,
    courier: MessageChannel,
    is_ready: bool,
}

type Channels = IdMap<ContextId, Channel>;

/// What all links share.
struct SharedLinkState {
    mail: Matcher,
    /// Frames that were under way when their communicator closed are dropped.
    closed: BoundedMap<ContextId, Closing>,
    dial: Dialer,
}

/// Asks for a transport to this process, which later arrives as an [`Opened`].
type Dialer = Box<dyn Fn(ProcessId) + Send>;

#[derive(PartialEq)]
pub(crate) enum Closing {
    /// Peers that query_close are told.
    Orderly,
    /// The control plane tells the peers why, and a farewell must not overtake that.
    AfterFailure,
}

pub(crate) struct Links {
    own: ProcessId,
    links: IdMap<ProcessId, Link>,
    shared: SharedLinkState,
    opened: Receiver<Opened>,
}

/// The link to `peer`, made if need be. No method, so that the other fields stay free to borrow.
#[inline]
fn link_to<'a>(links: &'a mut IdMap<ProcessId, Link>, peer: &Arc<Member>) -> &'a mut Link {
    links.entry(peer.id).or_insert_with(|| Link::new(Arc::clone(peer)))
}

impl Links {
    pub(crate) fn new(own: ProcessId, dial: Dialer, opened: Receiver<Opened>) -> Self {
        let shared =
            SharedLinkState { mail: Matcher::default(), closed: BoundedMap::default(), dial };
        Self { own, links: IdMap::default(), shared, opened }
    }

    /// Moves what can be moved to and from `peer`. Returns why the link has ended, if it has.
    pub(crate) fn progress(&mut self, peer: &Arc<Member>) -> Option<LinkError> {
        let has_exited = peer.has_exited();
        self.adopt();
        let link = link_to(&mut self.links, peer);
        link.progress(&mut self.shared, has_exited);
        if let State::Ended(broken) = link.state { Some(broken) } else { None }
    }

    /// Pumps every link that has something to do. Before a sleep, it also arranges for each to end
    /// that sleep, and returns the sockets to watch.
    pub(crate) fn progress_all(&mut self, will_park: bool) -> Vec<Interest> {
        self.adopt();
        let (mut sockets, mut interests) = (Vec::new(), Vec::new());
        for link in self.links.values_mut() {
            if matches!(link.state, State::Open(_)) && !link.writer.is_blocked() {
                link.flush(&mut self.shared);
            }
            let State::Open(transport) = &mut link.state else { continue };
            let wants_write = link.writer.has_output(&mut link.channels);
            if will_park {
                transport.arm_wakeup(wants_write, &mut interests);
            } else {
                transport.poll();
            }
            match transport.readiness(wants_write) {
                Some(interest) => sockets.push((link, interest)),
                None => link.progress(&mut self.shared, link.peer.has_exited()),
            }
        }
        let mut polled: Vec<_> =
            sockets.iter().map(|(_, (socket, events))| PollFd::new(socket, *events)).collect();
        if !polled.is_empty() {
            // After an interruption no socket looks ready, and the next call makes up for it.
            let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
        }
        let ready: Vec<_> = polled.iter().map(|socket| !socket.revents().is_empty()).collect();
        for ((link, _), _) in sockets.into_iter().zip(ready).filter(|(_, is_ready)| *is_ready) {
            link.progress(&mut self.shared, false);
        }
        interests
    }

    /// Forgets a communicator. Afterwards no loan made on it is held.
    pub(crate) fn close(&mut self, context: ContextId, closing: Closing) {
        for link in self.links.values_mut() {
            let has_inquired = link.close(context);
            if has_inquired && closing == Closing::Orderly {
                link.writer.bid_farewell(context);
                link.flush(&mut self.shared);
            }
        }
        self.shared.mail.close(context);
        self.shared.closed.insert(context, closing);
    }

    /// Forgets a process that has ended, and is in no communicator.
    pub(crate) fn remove(&mut self, peer: ProcessId) {
        self.adopt();
        self.links.remove(&peer);
    }

    /// Returns whether a wire came.
    fn adopt(&mut self) -> bool {
        let has_news = !self.opened.is_empty();
        while has_news && let Ok((peer, wire)) = self.opened.try_recv() {
            let link = link_to(&mut self.links, &peer);
            if matches!(link.state, State::Unopened | State::Dialing) {
                link.state = State::Open(wire);
                activity::mark_wakeup();
            }
        }
        has_news
    }
}

impl Reactor for Mutex<Links> {
    fn progress_all(&self, will_park: bool) -> Vec<Interest> {
        lock(self).progress_all(will_park)
    }
}

/// Collectives.
impl Links {
    /// Sends `source`, which is not empty. It is over when `sent` reaches the returned position.
    pub(crate) fn stream_send(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        call: Fingerprint,
        source: SendBuf,
    ) -> u64 {
        let link = link_to(&mut self.links, peer);
        let Some(Channel { stream, .. }) = link.channel(route.context, &self.shared) else {
            return u64::MAX;
        };
        stream.begin(call, route.window);
        let end = stream.post_send(source);
        link.flush(&mut self.shared);
        end
    }

    /// Fills `sink`, which is not empty. It is over when `received` reaches the returned position.
    pub(crate) fn stream_receive(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        call: Fingerprint,
        sink: RecvBuf,
    ) -> u64 {
        let link = link_to(&mut self.links, peer);
        let Some(Channel { stream, .. }) = link.channel(route.context, &self.shared) else {
            return u64::MAX;
        };
        stream.begin(call, route.window);
        stream.post_receive(sink)
    }

    pub(crate) fn stream_state(&self, peer: ProcessId, context: ContextId) -> StreamState {
        let channel = self.links.get(&peer).and_then(|link| link.channels.get(&context));
        channel.map_or_else(StreamState::default, |Channel { stream, .. }| StreamState {
            sent: stream.sent,
            received: stream.received,
            mismatch: stream.mismatch,
        })
    }
}
