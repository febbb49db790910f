//! Keeps the control plane informed of the links, and makes the changes that it asks for.
//!
//! A link that crosses a network can stop carrying bytes while both its ends run. So each end writes a
//! heartbeat frame at intervals, and the other notes when it last read anything. A receiver that computes
//! raises no alarm: its control thread reads and writes for it, and credit always leaves room to read.

use std::sync::Arc;
use std::time::Duration;

use super::frame::FrameKind;
use super::peer_link::{Link, State};
use super::{Closing, LinkError, Links, link_to};
use crate::progress::activity;
use crate::transport::Transport;
use crate::types::{ContextId, Member, ProcessId};

/// What the links tell the control plane.
pub(crate) enum Report {
    /// There is something to write to this peer, and no transport. One comes as [`Change::Open`].
    Wanted(ProcessId),
    /// The link has ended that came after `generation` resets.
    Ended { peer: ProcessId, generation: u32, error: LinkError },
    /// A reset has dropped this communicator's channel, so it must fail.
    Dropped { peer: ProcessId, context: ContextId },
}

/// What the control plane asks of the link to one peer.
pub(crate) enum Change {
    Open(Arc<Member>, Box<dyn Transport>),
    /// The link has broken, and these communicators have failed. Forget them, and begin anew.
    Reset(Vec<ContextId>),
    /// The peer has exited, and is in no open communicator.
    Remove,
}

/// The times of one look at the links, on the process's clock.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    pub now: Duration,
    pub is_heartbeat_due: bool,
    pub peer_timeout: Duration,
}

impl Links {
    /// Makes the changes that have been asked for. Returns whether there were any.
    #[inline]
    pub(crate) fn apply_changes(&mut self) -> bool {
        let has_any = !self.changes.is_empty();
        while has_any && let Ok((peer, change)) = self.changes.try_recv() {
            self.apply(peer, change);
        }
        has_any
    }

    #[cold]
    fn apply(&mut self, peer: ProcessId, change: Change) {
        activity::mark_wakeup();
        match change {
            Change::Open(peer, transport) => {
                let link = link_to(&mut self.links, &peer);
                if matches!(link.state, State::Unopened | State::Dialing) {
                    link.state = State::Open(transport);
                }
            }
            Change::Reset(failed) => {
                let channels = self.links.get(&peer).into_iter().flat_map(|it| it.channels.iter());
                for context in Vec::from_iter(channels.map(|(context, _)| *context).chain(failed)) {
                    (self.shared.report)(Report::Dropped { peer, context });
                    self.close(context, Closing::AfterFailure);
                }
                if let Some(link) = self.links.get_mut(&peer) {
                    link.end(LinkError::Closed, &mut self.shared);
                    *link = Link::new(Arc::clone(&link.peer));
                }
                *self.shared.generations.entry(peer).or_default() += 1;
            }
            Change::Remove => {
                if let Some(mut link) = self.links.remove(&peer) {
                    link.end(LinkError::Closed, &mut self.shared);
                }
                self.shared.generations.remove(&peer);
            }
        }
    }

    /// Writes the heartbeats if they are due, and gives when each link last brought anything. The caller
    /// has just made progress on all links.
    pub(crate) fn watch(&mut self, watch: Watch) -> Vec<(ProcessId, Duration)> {
        let mut heard = Vec::new();
        let is_watched =
            |link: &&mut Link| matches!(&link.state, State::Open(it) if it.can_stall());
        for link in self.links.values_mut().filter(is_watched) {
            link.heard.take_if(|_| std::mem::take(&mut link.reader.has_read));
            let since = *link.heard.get_or_insert(watch.now);
            if link.peer.has_exited() {
                // The end of the stream may never get through.
                if watch.now - since >= watch.peer_timeout {
                    link.end(LinkError::Closed, &mut self.shared);
                }
                continue;
            }
            heard.push((link.peer.id, since));
            if watch.is_heartbeat_due && link.writer.is_idle() {
                link.writer.queue_bare(ContextId(0), FrameKind::Heartbeat);
                activity::unnoticed(|| link.flush(&mut self.shared));
            }
        }
        heard
    }
}
