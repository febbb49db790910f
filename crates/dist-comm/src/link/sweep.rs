//! What the runtime needs to end the requests that no frame ever will.
//!
//! A *sweep* is its look at all waiting requests: now and then, and at once when a peer has gone. Sweeps
//! come further apart the larger the table is, so they take a fixed small share of the time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::request::{Interruption, RequestId, State, Summary};
use super::requests::{Notice, Requests};
use super::{LinkError, Links, link_to};
use crate::progress::{TICK, activity};
use crate::types::{ContextId, ErrorKind, Member, ProcessId};
use crate::util::IdMap;

/// What each slot of the table adds to the time between sweeps: some hundred times what it costs.
const PER_SLOT: Duration = Duration::from_micros(1);

/// The requests of one communicator that wait for one rank, or for any.
pub(crate) struct Waiting {
    /// The one that has waited longest, and for how many ticks of the process's clock.
    pub oldest: (Summary, u32),
    /// How long the oldest has waited of those to which the job's timeout applies.
    pub unlimited: Option<u32>,
}

impl Links {
    /// Whether the runtime has something to do before this thread goes on.
    #[inline]
    pub(crate) fn needs_upkeep(&self) -> bool {
        !self.shared.matcher.requests.notices.is_empty() || self.shared.is_sweep_due
    }

    /// Whether anything is left that needs a thread's attention, now or later.
    pub(crate) fn has_work(&self) -> bool {
        let Requests { pending, notices, released, .. } = &self.shared.matcher.requests;
        *pending + notices.len() + released.len() + self.shared.held.len() > 0
    }

    /// Interrupts the requests whose deadline has passed, and gives all notices.
    pub(crate) fn take_notices(&mut self, now: Instant) -> Vec<Notice> {
        while let Some((id, timeout)) = self.shared.matcher.requests.next_expired(now) {
            let request = self.shared.matcher.requests[id].summary(id);
            if request.mode.is_send() {
                self.shared.matcher.requests.notices.push(Notice::TimedOut(request, timeout));
            } else {
                self.interrupt_receive(id, Interruption::TimedOut(timeout));
            }
        }
        std::mem::take(&mut self.shared.matcher.requests.notices)
    }

    /// Keeps a notice for the next call of [`take_notices`](Self::take_notices).
    pub(crate) fn postpone(&mut self, notice: Notice) {
        self.shared.matcher.requests.notices.push(notice);
    }

    /// Ends an interrupted request. With no `kind`, it fails as its communicator has.
    pub(crate) fn fail(&mut self, id: RequestId, kind: Option<ErrorKind>) {
        self.shared.matcher.requests.fail(id, kind);
    }

    /// Who waits for whom, if a sweep is due or `is_forced`. `tick` is the process's clock, from 1.
    pub(crate) fn sweep(&mut self, now: Instant, tick: u32, is_forced: bool) -> Vec<Waiting> {
        let (shared, mut found) = (&mut self.shared, IdMap::<_, Waiting>::default());
        if !(std::mem::take(&mut shared.is_sweep_due) || is_forced || now >= shared.next_sweep) {
            return Vec::new();
        }
        let requests = &mut shared.matcher.requests;
        requests.trim();
        shared.next_sweep = now + TICK / 2 + PER_SLOT * requests.capacity() as u32;
        let pending = requests.pending;
        for (id, request) in requests.iter_mut().filter(|(_, it)| !it.is_over()).take(pending) {
            if request.first_seen == 0 {
                request.first_seen = tick;
            }
            let waited = tick.saturating_sub(request.first_seen);
            let is_discarded =
                request.is_abandoned && request.is_detached && !request.mode.is_send();
            let is_unlimited = !(request.has_deadline() || is_discarded);
            let oldest = || (request.summary(id), waited);
            let waiting = found
                .entry((request.context, request.key.rank()))
                .or_insert_with(|| Waiting { oldest: oldest(), unlimited: None });
            if waited > waiting.oldest.1 {
                waiting.oldest = oldest();
            }
            waiting.unlimited = waiting.unlimited.max(is_unlimited.then_some(waited));
        }
        found.into_values().collect()
    }

    /// Why nothing more will come from `peer` on this communicator, if that is so. Otherwise asks the peer
    /// to say when it closes the communicator, which it would not do unasked.
    pub(crate) fn check_peer(
        &mut self,
        peer: &Arc<Member>,
        context: ContextId,
    ) -> Option<LinkError> {
        if peer.has_exited() {
            self.progress(peer);
        }
        let link = link_to(&mut self.links, peer);
        let gone = link.gone(context);
        if gone.is_none()
            && !peer.has_exited()
            && let Some(channel) = link.channel(context, &self.shared)
        {
            channel.messages.query_close();
            link.flush(&mut self.shared);
        }
        gone
    }

    /// Interrupts the posted receives from `source`, or the wildcard ones, because the rank `gone` is.
    pub(crate) fn give_up(
        &mut self,
        context: ContextId,
        source: Option<usize>,
        gone: (usize, LinkError),
    ) {
        let posted = (State::Posted, context, source);
        for id in self
            .shared
            .matcher
            .requests
            .select(|it| (it.state, it.context, it.key.rank()) == posted)
        {
            self.interrupt_receive(id, Interruption::PeerGone(gone.0, gone.1));
        }
    }

    #[cold]
    pub(super) fn interrupt_receive(&mut self, id: RequestId, why: Interruption) {
        let matcher = &mut self.shared.matcher;
        let (context, reply) = (matcher.requests[id].context, matcher.withdraw(id));
        matcher.requests.interrupt(id, why);
        self.reply(context, reply);
    }

    /// Whether a communicator's sends are all over, and the errors of dropped ones reported.
    pub(crate) fn is_flushed(&mut self, context: ContextId) -> bool {
        self.flush_held();
        let requests = &self.shared.matcher.requests;
        requests.unreported == 0 && !requests.sends.contains_key(&context)
    }

    /// See [`Notice::Unclaimed`].
    pub(crate) fn on_reported(&mut self) {
        self.shared.matcher.requests.unreported -= 1;
        activity::mark_wakeup();
    }

    /// One of the sends that are not over.
    pub(crate) fn a_pending_send(&mut self, context: ContextId) -> Option<Summary> {
        let mut requests = self.shared.matcher.requests.iter_mut();
        let found =
            requests.find(|(_, it)| it.context == context && it.mode.is_send() && !it.is_over());
        found.map(|(id, request)| request.summary(id))
    }

    /// The file and line that an envelope from `sender` names.
    pub(crate) fn location(&self, sender: ProcessId, site: u16) -> Option<String> {
        self.links.get(&sender)?.sites.location(site)
    }
}
