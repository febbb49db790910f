//! What follows the posting of a request: waiting for it, giving it up, and ending its scope.

use std::sync::Arc;
use std::task::Waker;

use super::incoming::Claim;
use super::peer_link::{Link, State as LinkState};
use super::request::{Failure, RequestId, State};
use super::{Delivery, Links, Outcome, scopes};
use crate::progress::activity;
use crate::types::{ContextId, ErrorKind, ProcessId};

impl Links {
    #[inline]
    pub(crate) fn is_over(&self, id: RequestId) -> bool {
        self.shared.matcher.requests[id].is_over()
    }

    /// Moves the traffic that a request waits for. Returns whether it is over.
    #[inline]
    pub(crate) fn advance(&mut self, id: RequestId) -> bool {
        self.flush_held();
        let request = &self.shared.matcher.requests[id];
        match request.key.rank() {
            _ if request.is_over() => return true,
            Some(_) => self.progress_known(request.peer),
            None => _ = self.progress_all(false),
        }
        self.is_over(id)
    }

    /// Advances a request, and removes it if it is over.
    #[inline(always)]
    pub(crate) fn poll(&mut self, id: RequestId, into: &mut Delivery) -> Option<Outcome> {
        self.advance(id).then(|| self.shared.matcher.requests.take(id, into))
    }

    /// Has `waker` woken when the request ends. Returns the waker that this replaces, since dropping
    /// one runs the user's code.
    pub(crate) fn set_waker(&mut self, id: RequestId, waker: Waker) -> Option<Waker> {
        let requests = &mut self.shared.matcher.requests;
        let replaced = requests[id].waker.replace(waker);
        requests.awaited += usize::from(replaced.is_none());
        replaced
    }

    /// Gives up on a receive, which ends as cancelled unless it has matched a message. Returns false for
    /// a send.
    pub(crate) fn cancel(&mut self, id: RequestId) -> bool {
        let matcher = &mut self.shared.matcher;
        let request = &mut matcher.requests[id];
        let is_receive = !request.mode.is_send();
        request.is_abandoned |= is_receive;
        if request.state == State::Posted {
            _ = matcher.withdraw(id);
            matcher.requests.fail(id, Some(ErrorKind::Cancelled));
        }
        is_receive
    }

    /// A request's handle is gone. A receive outside a scope is withdrawn, unless it `is_discarded`, and
    /// any other request goes on. `owner` is called if the links still need the buffer, and gives what
    /// keeps it alive.
    #[inline]
    pub(crate) fn release(
        &mut self,
        id: RequestId,
        is_discarded: bool,
        owner: impl FnOnce() -> Option<Box<dyn Send>>,
    ) {
        let requests = &mut self.shared.matcher.requests;
        let request = &mut requests[id];
        request.is_abandoned |= is_discarded;
        match (request.mode.is_send(), is_discarded) {
            (false, false) if request.scope == 0 => self.withdraw(id),
            // It is there to take its message, however late that comes.
            (false, true) => requests.remove_deadline(id),
            _ => {}
        }
        let requests = &mut self.shared.matcher.requests;
        if requests[id].is_over() { requests.forget(id) } else { requests.detach(id, owner()) }
    }

    fn withdraw(&mut self, id: RequestId) {
        let matcher = &mut self.shared.matcher;
        let reply = matcher.withdraw(id);
        let request = &mut matcher.requests[id];
        let context = request.context;
        request.is_abandoned = true;
        if request.is_waiting() {
            matcher.requests.fail(id, None);
        }
        self.reply(context, reply);
    }

    /// Puts a claimed message back in its place.
    pub(crate) fn unclaim(&mut self, context: ContextId, claim: Claim) {
        let reply = self.shared.matcher.unclaim(claim);
        self.reply(context, reply);
    }

    /// Moves the traffic that a scope's requests wait for. Once all are over, ends the scope and gives
    /// the first failure that nobody waited for.
    #[inline]
    pub(crate) fn poll_scope(&mut self, number: u32) -> Option<Option<Box<Failure>>> {
        self.flush_held();
        let mut next = 0;
        loop {
            let scope = self.shared.matcher.requests.scopes.get(number)?;
            match scope.peers.get(next) {
                _ if scope.pending == 0 => break,
                _ if scope.needs_all_links && next == 0 => _ = self.progress_all(false),
                Some(&peer) if !scope.needs_all_links => self.progress_known(peer),
                _ => return None,
            }
            next += 1;
        }
        let requests = &mut self.shared.matcher.requests;
        let (failed, unclaimed) = requests.scopes.remove(number);
        if failed > 0 {
            // Their handles may be dropped later, when another scope has this number.
            let failed = requests.iter_mut().filter(|(_, request)| request.scope == number);
            failed.for_each(|(_, request)| request.scope = scopes::ENDED);
        }
        Some(unclaimed)
    }

    /// Cancels every receive of a scope.
    pub(crate) fn cancel_scope(&mut self, number: u32) {
        let requests = &mut self.shared.matcher.requests;
        let ids = requests.iter_mut().filter(|(_, it)| it.scope == number && !it.is_over());
        for id in Vec::from_iter(ids.map(|(id, _)| id)) {
            self.cancel(id);
        }
    }

    /// What owned the buffers of detached requests that have ended. The caller drops each outside the
    /// lock, and then passes the number beside it to [`leave_scope`](Self::leave_scope).
    #[inline]
    pub(crate) fn take_released(&mut self) -> Vec<(Box<dyn Send>, u32)> {
        std::mem::take(&mut self.shared.matcher.requests.released)
    }

    pub(crate) fn leave_scope(&mut self, number: u32) {
        self.shared.matcher.requests.scopes.leave(number);
        activity::mark_wakeup();
    }

    /// Writes the frames that wait for company, since this thread is about to wait.
    #[inline]
    pub(crate) fn flush_held(&mut self) {
        while let Some(peer) = self.shared.held.pop() {
            if let Some(link) = self.links.get_mut(&peer) {
                link.burst.end();
                link.flush(&mut self.shared);
            }
        }
    }

    /// [`progress`](Self::progress), with a peer that has a link already.
    #[inline]
    fn progress_known(&mut self, peer: ProcessId) {
        match self.links.get_mut(&peer) {
            _ if peer == self.own => {}
            Some(Link { peer, state: LinkState::Unopened | LinkState::Dialing, .. }) => {
                let peer = Arc::clone(peer);
                self.progress(&peer);
            }
            Some(link) => link.progress(&mut self.shared, link.peer.has_exited()),
            None => {}
        }
    }
}
