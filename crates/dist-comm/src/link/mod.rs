//! Ordered links between processes, one for each pair, shared by all communicators.
//!
//! Knows processes and contexts, never ranks. Nothing here waits: operations post transfers, and
//! whichever thread pumps a link moves everybody's bytes.

mod at_once;
mod courier;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod leaving;
mod loan;
mod mail;
mod messages;
mod peer_link;
mod reader;
mod stream;
mod wire;
mod writer;

use std::sync::Arc;

use crossbeam_channel::Receiver;
use rustix::event::{PollFd, PollFlags, Timespec};

pub(crate) use courier::Letter;
pub(crate) use loan::{Loans, Sink, Source};
pub(crate) use mail::{Arrival, Envelope, Filter, Outcome, Ticket};
pub(crate) use wire::{Pipe, Rdma, Tcp, Wire};

use crate::call::Fingerprint;
use crate::control::{Command, Control};
use crate::id::{ContextId, IdMap, ProcessId};
use crate::process::Member;
use crate::progress::{Interest, pace};
use crate::recent::Recent;
use courier::Courier;
use mail::Mail;
use peer_link::{Link, State};
use stream::Stream;

/// The most that a peer may send unasked on one communicator, for collectives and for messages each.
const MAX_WINDOW: usize = 256 << 10;

/// A wire that the control thread has opened, and to whom.
pub(crate) type Opened = (Arc<Member>, Wire);

/// Why a link ended, or a communicator's part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Broken {
    #[error("its connection closed")]
    Closed,
    #[error("it closed the communicator")]
    Left,
    #[error("it sent {0}")]
    Protocol(&'static str),
    #[error("RDMA to it failed ({0}); see the cables, and DIST_RDMA_DEVICES")]
    Rdma(&'static str),
}

/// A communicator, as the links know it.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub context: ContextId,
    window: usize,
}

impl Route {
    /// The window shrinks in a large communicator, so that all its peers together cost little memory.
    pub(crate) fn new(context: ContextId, size: usize) -> Self {
        Self { context, window: ((8 << 20) / size).clamp(16 << 10, MAX_WINDOW) }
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
    courier: Courier,
    is_ready: bool,
}

type Channels = IdMap<ContextId, Channel>;

/// What all links share.
struct Office {
    mail: Mail,
    /// Frames that were under way when their communicator closed are dropped.
    closed: Recent<ContextId, Closing>,
    control: Option<Control>,
}

#[derive(PartialEq)]
pub(crate) enum Closing {
    /// Peers that inquire are told.
    Orderly,
    /// The control plane tells the peers why, and a farewell must not overtake that.
    AfterFailure,
}

impl Office {
    fn dial(&self, peer: &Member) {
        if let Some(control) = &self.control {
            control.send(Command::OpenLink(peer.id));
        }
    }
}

pub(crate) struct Links {
    own: ProcessId,
    links: IdMap<ProcessId, Link>,
    office: Office,
    opened: Receiver<Opened>,
}

/// The link to `peer`, made if need be. No method, so that the other fields stay free to borrow.
#[inline]
fn link_to<'a>(links: &'a mut IdMap<ProcessId, Link>, peer: &Arc<Member>) -> &'a mut Link {
    links.entry(peer.id).or_insert_with(|| Link::new(Arc::clone(peer)))
}

impl Links {
    pub(crate) fn new(own: ProcessId, control: Option<Control>, opened: Receiver<Opened>) -> Self {
        let office = Office { mail: Mail::default(), closed: Recent::new(4096), control };
        Self { own, links: IdMap::default(), office, opened }
    }

    /// Moves what can be moved to and from `peer`. Returns why the link has ended, if it has.
    pub(crate) fn pump(&mut self, peer: &Arc<Member>) -> Option<Broken> {
        let has_departed = peer.has_departed();
        self.adopt();
        let link = link_to(&mut self.links, peer);
        link.pump(&mut self.office, has_departed);
        if let State::Ended(broken) = link.state { Some(broken) } else { None }
    }

    /// Pumps every link that has something to do. Before a sleep, it also arranges for each to end
    /// that sleep, and returns the sockets to watch.
    pub(crate) fn sweep(&mut self, before_sleep: bool) -> Vec<Interest> {
        self.adopt();
        let (mut sockets, mut interests) = (Vec::new(), Vec::new());
        for link in self.links.values_mut() {
            match &mut link.state {
                State::Open(Wire::Tcp(tcp)) => {
                    let socket = Arc::clone(&tcp.socket);
                    if !link.writer.is_blocked() {
                        link.flush(&mut self.office);
                    }
                    let can_write =
                        matches!(&link.state, State::Open(Wire::Tcp(tcp)) if !tcp.is_write_closed);
                    let output = if can_write && link.writer.is_blocked() {
                        PollFlags::OUT
                    } else {
                        PollFlags::empty()
                    };
                    sockets.push((link, (socket, PollFlags::IN | output)));
                }
                State::Open(Wire::Pipe(pipe)) => {
                    if before_sleep {
                        pipe.ask_to_be_woken(link.writer.has_output(&mut link.channels));
                    }
                    link.pump(&mut self.office, link.peer.has_departed());
                }
                State::Open(Wire::Rdma(rdma)) => {
                    rdma.look_around(before_sleep.then_some(&mut interests));
                    link.pump(&mut self.office, false);
                }
                State::Unopened | State::Dialing | State::Ended(_) => {}
            }
        }
        let mut polled: Vec<_> =
            sockets.iter().map(|(_, (socket, events))| PollFd::new(socket, *events)).collect();
        if !polled.is_empty() {
            // After an interruption no socket looks ready, and the next sweep makes up for it.
            let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
        }
        let ready: Vec<_> = polled.iter().map(|socket| !socket.revents().is_empty()).collect();
        for ((link, (socket, events)), is_ready) in sockets.into_iter().zip(ready) {
            if is_ready {
                link.pump(&mut self.office, false);
            }
            interests.push((socket, events));
        }
        interests
    }

    /// Forgets a communicator. Afterwards no loan made on it is held.
    pub(crate) fn close(&mut self, context: ContextId, closing: Closing) {
        for link in self.links.values_mut() {
            let has_inquired = link.close(context);
            if has_inquired && closing == Closing::Orderly {
                link.writer.bid_farewell(context);
                link.flush(&mut self.office);
            }
        }
        self.office.mail.close(context);
        self.office.closed.insert(context, closing);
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
                pace::news();
            }
        }
        has_news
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
        source: Source,
    ) -> u64 {
        let link = link_to(&mut self.links, peer);
        let Some(Channel { stream, .. }) = link.channel(route.context, &self.office) else {
            return u64::MAX;
        };
        stream.begin(call, route.window);
        let end = stream.post_send(source);
        link.flush(&mut self.office);
        end
    }

    /// Fills `sink`, which is not empty. It is over when `received` reaches the returned position.
    pub(crate) fn stream_receive(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        call: Fingerprint,
        sink: Sink,
    ) -> u64 {
        let link = link_to(&mut self.links, peer);
        let Some(Channel { stream, .. }) = link.channel(route.context, &self.office) else {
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
