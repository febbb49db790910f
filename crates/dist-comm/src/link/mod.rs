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
//! Peers are named by process id and communicators by context id. A rank is only a label, by which
//! messages are matched. Nothing here waits. An operation *posts* a transfer, and whichever thread next
//! makes progress on the link moves the bytes of every transfer on it.
//!
//! | File | Job |
//! |---|---|
//! | `stream` | Collectives: what they call, and their flow control |
//! | `posting`, `polling` | Tagged messages: what sends, receives and probes call, and then their handles |
//! | `request`, `requests`, `scopes` | The table of those that are under way |
//! | `matcher`, `queue`, `envelope`, `incoming` | Pairs messages with receives |
//! | `withdrawal`, `sweep` | Ends requests that will not complete |
//! | `message_channel` | The eager and rendezvous protocols, and their credit |
//! | `peer_link` | One link, from dialling to its end |
//! | `frame`, `reader`, `writer`, `burst` | The frame format, and the two directions of a link |
//! | `sites` | Which line sent a message |
//! | `snapshot`, `recent` | What a process waits for, and its last messages, for those who ask |
//! | `buffers`, `message_buffer` | The callers' memory, while it is posted |
//! | `health` | Heartbeats, and the replacement of a link that broke |
//! | `shutdown` | Graceful shutdown |

mod buffers;
mod burst;
mod envelope;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod health;
mod incoming;
mod matcher;
mod message_buffer;
mod message_channel;
mod peer_link;
mod polling;
mod posting;
mod queue;
mod reader;
mod recent;
mod request;
mod requests;
mod scopes;
mod shutdown;
mod sites;
mod snapshot;
mod stream;
mod sweep;
mod withdrawal;
mod writer;

use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Receiver;
use rustix::event::{PollFd, Timespec};
use smallvec::SmallVec;

pub(crate) use buffers::{PostedBuffersGuard, RecvBuf, SendBuf};
pub(crate) use envelope::{Envelope, Key};
pub(crate) use health::{Change, Report, Watch};
pub(crate) use incoming::Claim;
pub(crate) use message_buffer::MessageBuf;
pub(crate) use message_channel::{MAX_WAITING_SENDS, MatchCounts};
pub(crate) use posting::TooManySends;
pub(crate) use recent::RecentMessage;
pub(crate) use request::{
    Delivery, Failure, Interruption, Mode, Outcome, Post, RequestId, Summary,
};
pub(crate) use requests::Notice;
pub(crate) use scopes::ScopeId;
pub(crate) use snapshot::{Pending, Unexpected};
pub(crate) use sweep::Waiting;

use crate::progress::{Interest, activity};
use crate::transport::LinkError;
use crate::types::{ContextId, Group, Member, ProcessId};
use crate::util::{BoundedMap, IdMap, SmallMap};
use matcher::Matcher;
use message_channel::MessageChannel;
use peer_link::{Link, State};
use sites::Sites;
use stream::Stream;

/// A communicator, as the links know it.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub context: ContextId,
    /// This process's rank in it.
    rank: usize,
    message_window: usize,
}

impl Route {
    /// A larger communicator gets smaller windows, to bound what all its peers together can make
    /// this process buffer.
    #[inline]
    pub(crate) fn of(group: &Group) -> Self {
        let message_window = match group.size() {
            // The same result, without a division on every send.
            ..=8 => message_channel::MAX_WINDOW,
            size => ((8 << 20) / size).max(16 << 10),
        };
        Self { context: group.context, rank: group.rank, message_window }
    }

    fn stream_window(self) -> usize {
        self.message_window.min(stream::MAX_WINDOW)
    }
}

#[derive(Default)]
struct Channel {
    stream: Stream,
    messages: MessageChannel,
    /// Whether the channel is in the writer's queue of those that may have a frame to write.
    is_ready: bool,
}

type Channels = SmallMap<ContextId, Channel>;

/// What all links share.
struct SharedLinkState {
    matcher: Matcher,
    /// The communicators that this process has closed. Frames that still arrive for them are
    /// discarded.
    closed: Closed,
    report: Reporter,
    /// How often each link has been reset.
    generations: IdMap<ProcessId, u32>,
    /// The peers whose links may hold frames back: see `burst`.
    held: Vec<ProcessId>,
    is_sweep_due: bool,
    next_sweep: Instant,
    has_reported_unreceived: bool,
}

/// Both maps forget their oldest entries. A communicator that all its ranks have closed moves to the
/// second, so that a loop of short-lived ones pushes out none that a peer may still ask about.
#[derive(Default)]
struct Closed {
    recent: BoundedMap<ContextId, Closing>,
    retired: BoundedMap<ContextId, Closing>,
}

impl Closed {
    fn get(&self, context: &ContextId) -> Option<&Closing> {
        self.recent.get(context).or_else(|| self.retired.get(context))
    }

    fn contains(&self, context: &ContextId) -> bool {
        self.get(context).is_some()
    }
}

impl SharedLinkState {
    fn on_peer_gone(&mut self, peer: ProcessId, context: Option<ContextId>, error: LinkError) {
        self.matcher.on_peer_gone(peer, context, error);
        self.is_sweep_due = true;
        activity::mark_wakeup();
    }

    /// Only a process's first such message is reported.
    fn report_unreceived(&mut self, sender: &Arc<Member>, sites: &Sites, envelope: Envelope) {
        if !std::mem::replace(&mut self.has_reported_unreceived, true) {
            let (sender, location) = (Arc::clone(sender), sites.location(envelope.site));
            self.matcher.requests.notices.push(Notice::Unreceived { sender, envelope, location });
        }
    }
}

type Reporter = Box<dyn Fn(Report) + Send>;

/// How a communicator was closed.
#[derive(PartialEq)]
pub(crate) enum Closing {
    /// Each peer that sends a `CloseQuery` frame gets a `Close` frame.
    Orderly,
    /// Likewise, but messages that were never received are not reported.
    Quiet,
    /// No `Close` frame is sent: it could arrive before the control plane's notice of the failure,
    /// and the peer would report `PeerLeft`, not the cause.
    AfterFailure,
}

/// All the links of a process.
pub(crate) struct Links {
    own: ProcessId,
    links: SmallMap<ProcessId, Link>,
    shared: SharedLinkState,
    changes: Receiver<(ProcessId, Change)>,
    recent: recent::RecentMessages,
}

/// The link to `peer`, made if need be. This is not a method of [`Links`], so that callers can
/// borrow its other fields meanwhile.
#[inline(always)]
fn link_to<'a>(links: &'a mut SmallMap<ProcessId, Link>, peer: &Arc<Member>) -> &'a mut Link {
    links.get_or_insert(peer.id, || Link::new(Arc::clone(peer)))
}

/// Fails with `violation`, which describes what the peer sent, unless the protocol `was_followed`.
#[inline]
fn require(was_followed: bool, violation: &'static str) -> Result<(), LinkError> {
    if was_followed { Ok(()) } else { Err(LinkError::Protocol(violation)) }
}

impl Links {
    pub(crate) fn new(
        own: ProcessId,
        report: Reporter,
        changes: Receiver<(ProcessId, Change)>,
    ) -> Self {
        let shared = SharedLinkState {
            matcher: Matcher::new(),
            closed: Closed::default(),
            report,
            generations: IdMap::default(),
            held: Vec::new(),
            is_sweep_due: false,
            next_sweep: Instant::now(),
            has_reported_unreceived: false,
        };
        Self { own, links: SmallMap::default(), shared, changes, recent: Default::default() }
    }

    /// Moves what can be moved to and from `peer`. Returns why the link has ended, if it has.
    pub(crate) fn progress(&mut self, peer: &Arc<Member>) -> Option<LinkError> {
        let has_exited = peer.has_exited();
        self.apply_changes();
        let link = link_to(&mut self.links, peer);
        link.progress(&mut self.shared, has_exited);
        if let State::Ended(error) = link.state { Some(error) } else { None }
    }

    /// Makes progress on every open link. If the thread `will_park`, also arranges that new traffic
    /// wakes it, and returns the descriptors that it must watch for that.
    pub(crate) fn progress_all(&mut self, will_park: bool) -> Vec<Interest> {
        self.apply_changes();
        self.shared.held.clear();
        let (mut sockets, mut interests) = (SmallVec::<[_; 1]>::new(), Vec::new());
        for link in self.links.values_mut().filter(|link| matches!(link.state, State::Open(_))) {
            link.burst.end();
            if !link.writer.is_blocked() {
                link.flush(&mut self.shared);
            }
            let wants_write = link.has_output(&mut self.shared);
            let State::Open(transport) = &mut link.state else { continue };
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
        // Just trying a lone socket takes one system call, and asking first could take two.
        if sockets.len() > 1 {
            let mut polled: Vec<_> =
                sockets.iter().map(|(_, (socket, events))| PollFd::new(socket, *events)).collect();
            // If a signal interrupts the poll, no socket looks ready, and the next call reads them.
            let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
            let mut ready =
                Vec::from_iter(polled.iter().map(|it| !it.revents().is_empty())).into_iter();
            sockets.retain(|_| ready.next() == Some(true));
        }
        sockets.into_iter().for_each(|(link, _)| link.progress(&mut self.shared, false));
        interests
    }

    /// Forgets a communicator. Afterwards the links hold none of its posted buffers.
    pub(crate) fn close(&mut self, context: ContextId, closing: Closing) {
        for link in self.links.values_mut() {
            let has_queried = link.close(context);
            if has_queried && closing != Closing::AfterFailure {
                link.writer.queue_bare(context, frame::FrameKind::Close);
                link.flush(&mut self.shared);
            }
        }
        if let Some((sender, envelope)) = self.shared.matcher.close(context)
            && let Some(link) = self.links.get(&sender).filter(|_| closing == Closing::Orderly)
        {
            self.shared.report_unreceived(&link.peer, &link.sites, envelope);
        }
        self.shared.closed.recent.insert(context, closing);
    }

    /// Every rank has closed this communicator, so only frames that are on their way can still come.
    pub(crate) fn retire(&mut self, context: ContextId) {
        let Closed { recent, retired } = &mut self.shared.closed;
        recent.remove(&context).map(|closing| retired.insert(context, closing));
    }

    fn channel(&self, peer: ProcessId, context: ContextId) -> Option<&Channel> {
        self.links.get(&peer)?.channels.get(&context)
    }
}
