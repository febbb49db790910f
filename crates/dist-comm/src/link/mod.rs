//! Carries collectives' bytes and tagged messages between processes, over any transport.
//!
//! - A *link* is everything between this process and one peer. Its transport is opened on first
//!   use, and all communicators share it.
//! - A *channel* is one communicator's part of a link: a *stream* of bytes for its collectives, and
//!   a *message channel* for its tagged messages.
//! - A *frame* is a fixed header and a payload. The frames of different channels take turns on the
//!   transport.
//! - A *window* is the most bytes that a sender may have sent for which the receiver has posted no
//!   buffer yet, and *credit* is permission to send more. So a receiver can always read the next
//!   frame into bounded memory, and one communicator never blocks another.
//! - An *eager* message is sent at once, and consumes credit. Any other takes the *rendezvous*
//!   protocol: the sender announces it with an RTS (request to send), and sends the data once a
//!   matching receive has answered with a CTS (clear to send).
//!
//! Peers are named by process id and communicators by context id, never by rank: all that this
//! module reads of a group is its context and its size, in [`Route::of`]. Nothing here waits. An
//! operation *posts* a transfer, and whichever thread next makes progress on the link moves the
//! bytes of every transfer on it.
//!
//! | File | Job |
//! |---|---|
//! | `stream` | Collectives: what they call, and their flow control |
//! | `messages`, `fast_path` | Tagged messages: what sends and receives call |
//! | `message_channel` | The eager and rendezvous protocols, and their credit |
//! | `matcher` | Pairs messages with receives, and keeps the outcomes of requests |
//! | `peer_link` | One link, from dialling to its end |
//! | `frame`, `reader`, `writer` | The frame format, and the two directions of a link |
//! | `buffers` | The callers' memory, while it is posted |
//! | `shutdown` | Graceful shutdown |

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
use crate::types::{ContextId, Group, Member, ProcessId};
use crate::util::{BoundedMap, IdMap, lock};
use matcher::Matcher;
use message_channel::MessageChannel;
use peer_link::{Link, State};
use stream::Stream;

/// The largest window. A channel's stream and its messages have one window each.
const MAX_WINDOW: usize = 256 << 10;

/// A newly opened transport, and the peer that it leads to.
pub(crate) type Opened = (Arc<Member>, Box<dyn Transport>);

/// A communicator, as the links know it.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub context: ContextId,
    window: usize,
}

impl Route {
    /// A larger communicator gets smaller windows, to bound what all its peers together can make
    /// this process buffer.
    #[inline]
    pub(crate) fn of(group: &Group) -> Self {
        let window = match group.size() {
            // The same result, without a division on every send.
            ..=32 => MAX_WINDOW,
            size => ((8 << 20) / size).max(16 << 10),
        };
        Self { context: group.context, window }
    }
}

#[derive(Default)]
struct Channel {
    stream: Stream,
    messages: MessageChannel,
    /// Whether the channel is in the writer's queue of those that may have a frame to write.
    is_ready: bool,
}

type Channels = IdMap<ContextId, Channel>;

/// What all links share.
struct SharedLinkState {
    matcher: Matcher,
    /// The communicators that this process has closed. Frames that still arrive for them are
    /// discarded.
    closed: BoundedMap<ContextId, Closing>,
    dial: Dialer,
}

/// Asks for a transport to the given peer, which later arrives as an [`Opened`].
type Dialer = Box<dyn Fn(ProcessId) + Send>;

/// How a communicator was closed.
#[derive(PartialEq)]
pub(crate) enum Closing {
    /// Each peer that sends a `CloseQuery` frame gets a `Close` frame.
    Orderly,
    /// No `Close` frame is sent: it could arrive before the control plane's notice of the failure,
    /// and the peer would report `PeerLeft`, not the cause.
    AfterFailure,
}

/// All the links of a process.
pub(crate) struct Links {
    own: ProcessId,
    links: IdMap<ProcessId, Link>,
    shared: SharedLinkState,
    opened: Receiver<Opened>,
}

/// The link to `peer`, made if need be. This is not a method of [`Links`], so that callers can
/// borrow its other fields meanwhile.
#[inline]
fn link_to<'a>(links: &'a mut IdMap<ProcessId, Link>, peer: &Arc<Member>) -> &'a mut Link {
    links.entry(peer.id).or_insert_with(|| Link::new(Arc::clone(peer)))
}

/// Fails with `violation`, which describes what the peer sent, unless the protocol `was_followed`.
#[inline]
fn require(was_followed: bool, violation: &'static str) -> Result<(), LinkError> {
    if was_followed { Ok(()) } else { Err(LinkError::Protocol(violation)) }
}

impl Links {
    pub(crate) fn new(own: ProcessId, dial: Dialer, opened: Receiver<Opened>) -> Self {
        let (matcher, closed) = Default::default();
        let shared = SharedLinkState { matcher, closed, dial };
        Self { own, links: IdMap::default(), shared, opened }
    }

    /// Moves what can be moved to and from `peer`. Returns why the link has ended, if it has.
    pub(crate) fn progress(&mut self, peer: &Arc<Member>) -> Option<LinkError> {
        let has_exited = peer.has_exited();
        self.install_opened();
        let link = link_to(&mut self.links, peer);
        link.progress(&mut self.shared, has_exited);
        if let State::Ended(error) = link.state { Some(error) } else { None }
    }

    /// Makes progress on every open link. If the thread `will_park`, also arranges that new traffic
    /// wakes it, and returns the descriptors that it must watch for that.
    pub(crate) fn progress_all(&mut self, will_park: bool) -> Vec<Interest> {
        self.install_opened();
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
            // If a signal interrupts the poll, no socket looks ready, and the next call reads them.
            let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
        }
        let ready: Vec<_> = polled.iter().map(|socket| !socket.revents().is_empty()).collect();
        for ((link, _), _) in sockets.into_iter().zip(ready).filter(|(_, is_ready)| *is_ready) {
            link.progress(&mut self.shared, false);
        }
        interests
    }

    /// Forgets a communicator. Afterwards the links hold none of its posted buffers.
    pub(crate) fn close(&mut self, context: ContextId, closing: Closing) {
        for link in self.links.values_mut() {
            let has_queried = link.close(context);
            if has_queried && closing == Closing::Orderly {
                link.writer.queue_close(context);
                link.flush(&mut self.shared);
            }
        }
        self.shared.matcher.close(context);
        self.shared.closed.insert(context, closing);
    }

    /// Forgets a process that has exited, and is in no open communicator.
    pub(crate) fn remove(&mut self, peer: ProcessId) {
        self.install_opened();
        self.links.remove(&peer);
    }

    fn channel(&self, peer: ProcessId, context: ContextId) -> Option<&Channel> {
        self.links.get(&peer)?.channels.get(&context)
    }

    /// Gives the newly opened transports to their links. Returns whether there were any.
    fn install_opened(&mut self) -> bool {
        let any_opened = !self.opened.is_empty();
        while any_opened && let Ok((peer, transport)) = self.opened.try_recv() {
            let link = link_to(&mut self.links, &peer);
            if matches!(link.state, State::Unopened | State::Dialing) {
                link.state = State::Open(transport);
                activity::mark_wakeup();
            }
        }
        any_opened
    }
}

impl Reactor for Mutex<Links> {
    fn progress_all(&self, will_park: bool) -> Vec<Interest> {
        lock(self).progress_all(will_park)
    }
}
