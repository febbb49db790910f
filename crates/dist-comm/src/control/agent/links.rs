//! The agent's part in the links: it dials them, and finds out why one has ended.
//!
//! A link that closes may have lost its peer, or only its connection. So the end that sees it close asks
//! by gossip, and a peer that still runs answers that the link broke. What was in flight is lost then, so
//! the communicators that have both processes fail. Both ends drop the link's state, and the next
//! communicator gets a new one.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::Agent;
use super::failures::EXIT_GRACE;
use crate::control::Event;
use crate::control::connection::Connection;
use crate::control::event::LinkId;
use crate::control::handshake::Purpose;
use crate::link::{Change, Report, Watch};
use crate::transport::LinkError;
use crate::types::{Cause, ContextId, ExitReason, Member, ProcessId};
use crate::util::{IdMap, lock};

/// A link that breaks so often, each time within a peer timeout of the last, is not made again.
const MAX_BREAKS: u32 = 5;

#[derive(Default)]
pub(super) struct LinkStates {
    /// The open links on which a heartbeat is overdue, and when each last brought anything.
    quiet: Vec<(ProcessId, Duration)>,
    /// The links that have ended while their peers were believed to run: when, and how.
    ended: BTreeMap<ProcessId, (Duration, LinkError)>,
    last_watch: Duration,
    last_heartbeat: Duration,
    /// How often in a row each link has broken, and when last.
    breaks: IdMap<ProcessId, (u32, Duration)>,
}

impl LinkStates {
    /// Whether the link to `peer` has ended, for a reason that is not known yet.
    pub(super) fn is_unexplained(&self, peer: ProcessId) -> bool {
        self.ended.contains_key(&peer)
    }

    pub(super) fn remove(&mut self, peer: ProcessId) {
        self.breaks.remove(&peer);
        self.ended.remove(&peer);
        self.quiet.retain(|(other, _)| *other != peer);
    }
}

impl Agent {
    pub(super) fn on_link_report(&mut self, report: Report) {
        match report {
            Report::Wanted(peer) => self.open_link(peer),
            Report::Ended { peer, generation, .. }
                if generation != self.connections.link_generation(peer) => {}
            Report::Ended { peer, error, .. } => {
                self.links.ended.insert(peer, (self.time.now, error));
            }
            Report::Dropped { peer, context } => {
                self.gossip(Event::Failed(context, broken([self.me.id, peer])), None)
            }
        }
    }

    fn open_link(&mut self, peer: ProcessId) {
        let Some(peer) = self.connections.members.get(&peer).cloned() else { return };
        if self.connections.needs_link(&peer) {
            let on_host =
                self.connections.members.values().filter(|it| it.host == peer.host).count();
            match self.network.allocate(&peer, on_host) {
                Ok(memory) => self.connections.dial(&peer, Purpose::Link, memory.map(Arc::new)),
                Err(error) => self.break_down("allocate shared memory", error),
            }
        }
    }

    pub(super) fn on_link_connected(
        &mut self,
        peer: Arc<Member>,
        connection: Connection,
        memory: Option<Arc<OwnedFd>>,
    ) {
        tracing::debug!(rank = self.me.world_rank, peer = peer.world_rank, "opened a link");
        if let Err(error) = self.network.open_link(peer, connection.stream, expected(memory)) {
            self.break_down("set up a link", error);
        }
        self.runtime.wake();
    }

    pub(super) fn on_segment(&mut self, context: ContextId, memory: Option<Arc<OwnedFd>>) {
        if !lock(&self.control.closed).contains(&context) {
            lock(&self.control.segments).insert(context, expected(memory));
            self.runtime.wake();
        }
    }

    /// Moves the links' traffic, watches those that are open, and looks into those that have ended.
    pub(super) fn review_links(&mut self) {
        let (now, timing, links) = (self.time.now, self.timing, &mut self.links);
        if now - links.last_watch < timing.heartbeat / 4 && links.quiet.is_empty() {
            self.runtime.progress_links();
        } else {
            let is_heartbeat_due = now - links.last_heartbeat >= timing.heartbeat * 3 / 4;
            if is_heartbeat_due {
                links.last_heartbeat = now;
            }
            let watch = Watch { now, is_heartbeat_due, peer_timeout: timing.timeout };
            (links.quiet, links.last_watch) = (self.runtime.watch_links(watch), now);
            links.quiet.retain(|(_, heard)| now - *heard >= timing.overdue());
        }
        let members = &self.connections.members;
        links.ended.retain(|peer, _| members.get(peer).is_some_and(|it| !it.has_exited()));
        for (peer, (since, error)) in links.ended.clone() {
            let link = LinkId {
                ends: [self.me.id, peer],
                generation: self.connections.link_generation(peer),
            };
            match error {
                _ if now - since < EXIT_GRACE => {}
                // Neither is known to be the peer's fault, and a new link may do better.
                LinkError::Closed | LinkError::Altered => {
                    self.gossip(Event::LinkClosed(link), None)
                }
                _ => self.give_up(peer, |_| ExitReason::Unreachable(format!("failed: {error}"))),
            }
        }
    }

    /// A relayed link's counts for less. It falls silent with any rank on its way, which is then the one
    /// that must be given up first.
    pub(super) fn link_silences(&self) -> impl Iterator<Item = (ProcessId, Duration)> {
        let ended = self.links.ended.iter().map(|(peer, (since, _))| (*peer, *since));
        let all = ended.chain(self.links.quiet.iter().copied());
        all.map(|(peer, since)| {
            let allowance =
                if self.is_relayed(peer) { self.timing.suspicion() } else { Duration::ZERO };
            (peer, (self.time.now - since).saturating_sub(allowance))
        })
    }

    /// A rank has been given up. The relayed links that are silent may have led through it, so they are
    /// made again, by whichever way works.
    pub(super) fn reroute_links(&mut self) {
        let quiet = self.links.quiet.iter().map(|&(peer, _)| peer);
        for peer in Vec::from_iter(quiet.filter(|&peer| self.is_relayed(peer))) {
            let generation = self.connections.link_generation(peer);
            let ends = [self.me.id.min(peer), self.me.id.max(peer)];
            self.gossip(Event::LinkBroken(LinkId { ends, generation }), None);
        }
    }

    fn is_relayed(&self, peer: ProcessId) -> bool {
        self.connections.members.get(&peer).is_some_and(|it| it.is_relayed && !it.has_exited())
    }

    pub(super) fn on_link_closed(&mut self, mut link: LinkId) {
        // A process that has stopped closes its links on purpose, and its exit is about to explain that.
        if link.ends[1] == self.me.id && !self.runtime.has_stopped() {
            link.ends.sort_unstable();
            self.gossip(Event::LinkBroken(link), None);
        }
    }

    pub(super) fn on_link_broken(&mut self, LinkId { ends, generation }: LinkId) {
        let Some(own) = ends.iter().position(|end| *end == self.me.id) else { return };
        let (peer, now) = (ends[1 - own], self.time.now);
        if generation != self.connections.link_generation(peer) {
            return;
        }
        self.connections.next_link_generation(peer);
        self.links.ended.remove(&peer);
        self.links.quiet.retain(|(other, _)| *other != peer);
        let (count, last) = self.links.breaks.entry(peer).or_default();
        (*count, *last) = (if now - *last < self.timing.timeout { *count + 1 } else { 1 }, now);
        if *count >= MAX_BREAKS {
            self.give_up(peer, |_| ExitReason::Unreachable(format!("broke {MAX_BREAKS} times")));
        }
        let failed = self.fail_shared(peer, &broken(ends));
        self.runtime.change_link(peer, Change::Reset(failed));
    }
}

fn broken(ends: [ProcessId; 2]) -> Cause {
    Cause::Link(ends, ExitReason::Unreachable("broke, and a shrink makes a new one".to_owned()))
}

/// If memory was expected and none came, this process had no descriptor free for it: the kernel then
/// drops the descriptor in transit.
fn expected(memory: Option<Arc<OwnedFd>>) -> io::Result<Arc<OwnedFd>> {
    memory.ok_or(io::Error::from_raw_os_error(libc::EMFILE))
}
