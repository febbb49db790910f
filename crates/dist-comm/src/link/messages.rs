//! What sends, receives and probes call. Each posts a request, unless it is a send that completes at
//! once, and the caller then polls for that request's outcome.

use std::sync::Arc;
use std::task::Waker;

use super::frame::Frame;
use super::matcher::{Body, Claim, Reply};
use super::peer_link::{Link, State as LinkState};
use super::requests::{Failure, Interruption, Mode, Post, RequestId, State};
use super::{Envelope, Key, LinkError, Links, MessageBuf, Route, link_to, scopes};
use crate::progress::activity;
use crate::types::{ContextId, ErrorKind, Member, ProcessId};

/// What a request that succeeded gives its caller.
pub(crate) struct Delivery {
    /// For a receive or a probe.
    pub envelope: Envelope,
    /// For a receive that allocated it.
    pub buffer: MessageBuf,
    /// For a matched probe.
    pub claim: Claim,
}

pub(crate) type Outcome = Result<Delivery, Box<Failure>>;

/// A send is refused, because too many wait for their receives.
pub(crate) struct TooManySends;

impl Links {
    /// Gives `None` if the send is complete already. Unless its caller `will_wait` next, it may be held
    /// back until then.
    #[inline]
    pub(crate) fn send(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        post: Post<'_>,
        will_wait: bool,
    ) -> Result<Option<RequestId>, TooManySends> {
        let link = link_to(&mut self.links, peer);
        if peer.id == self.own {
            let key = Key::new(Some(route.rank), post.key.tag());
            let site = link.sites.number_locally(post.site);
            let envelope = Envelope { key, element: post.element, bytes: post.buffer.len(), site };
            return Ok(self.send_to_self(envelope, post));
        }
        if link.write_at_once(route, &post).is_some() {
            return Ok(None);
        }
        self.queue_send(peer, route, post, will_wait)
    }

    #[inline]
    fn send_to_self(&mut self, envelope: Envelope, post: Post<'_>) -> Option<RequestId> {
        let (sender, matcher) = ((post.context, self.own), &mut self.shared.matcher);
        let is_closed = !matcher.queues.contains_key(&post.context)
            && self.shared.closed.contains(&post.context);
        // Such a message holds no credit and needs no CTS, so there is never a reply.
        if post.mode == Mode::Send && !is_closed {
            _ = matcher.arrive_whole(sender, envelope, post.buffer.bytes(), false);
            return None;
        }
        let send = matcher.requests.insert(post, State::Sending, 0);
        if is_closed {
            matcher.requests.fail(send, None);
        } else {
            _ = matcher.arrive(sender, envelope, Body::Local { send }, false);
        }
        Some(send)
    }

    #[inline(never)]
    fn queue_send(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        post: Post<'_>,
        will_wait: bool,
    ) -> Result<Option<RequestId>, TooManySends> {
        let (link, shared, len) =
            (link_to(&mut self.links, peer), &mut self.shared, post.buffer.len());
        let messages = link.channels.get(&route.context).map(|channel| &channel.messages);
        if messages.is_some_and(|messages| messages.is_full()) {
            return Err(TooManySends);
        }
        if messages.is_some_and(|messages| messages.is_idle() && messages.lacks_credit(len))
            && !link.burst.is_holding()
        {
            // Returned credit may be waiting to be read, and would save a rendezvous.
            link.read(shared, false);
        }
        let rank = post.key.rank().unwrap_or(0);
        let id = shared.matcher.requests.insert(post, State::Sending, 0);
        let gone = peer.has_exited().then_some(LinkError::Closed).or(link.gone(route.context));
        match (gone, link.channel(route.context, shared)) {
            (_, None) => shared.matcher.requests.fail(id, None),
            (Some(error), _) => {
                shared.matcher.requests.interrupt(id, Interruption::PeerGone(rank, error))
            }
            (None, Some(channel)) => {
                channel.messages.begin(route);
                channel.messages.post(id);
            }
        }
        if will_wait {
            link.flush(shared);
        } else {
            link.flush_or_hold(len, shared);
        }
        if shared.matcher.requests[id].state == State::Succeeded {
            shared.matcher.requests.forget(id);
            return Ok(None);
        }
        // A thread that is asleep may not be watching for room on this link.
        activity::mark_wakeup();
        Ok(Some(id))
    }

    /// Posts a receive or a probe. With a `claim`, it receives that message and no other.
    #[inline(always)]
    pub(crate) fn receive(&mut self, post: Post<'_>, claim: Option<Claim>) -> RequestId {
        let (context, peer, shared) = (post.context, post.peer, &mut self.shared);
        let (id, reply) = match claim {
            Some(claim) => shared.matcher.post_claimed(post, claim),
            None => shared.matcher.post(post, || shared.closed.contains(&context)),
        };
        if !matches!(reply, Reply::None) {
            self.reply(context, reply);
        } else if let Some(peer) = peer
            && matches!(link_to(&mut self.links, peer).state, LinkState::Ended(_))
        {
            shared.is_sweep_due |= shared.matcher.requests[id].state == State::Posted;
        }
        id
    }

    #[inline]
    pub(super) fn reply(&mut self, context: ContextId, reply: Reply) {
        let (Reply::Credit(to, _) | Reply::Cts { to, .. }) = reply else { return };
        let Some(link) = self.links.get_mut(&to) else { return };
        if let Some(channel) = link.channels.get_mut(&context)
            && channel.messages.reply(reply)
        {
            link.writer.mark_ready(context, channel);
            link.flush_or_hold(0, &mut self.shared);
            activity::mark_wakeup();
        }
    }

    /// The earliest message from `peer`, or from any rank, that `key` accepts.
    #[inline]
    pub(crate) fn try_probe(
        &mut self,
        context: ContextId,
        peer: Option<&Arc<Member>>,
        key: Key,
    ) -> Option<Envelope> {
        self.shared.matcher.peek(context, key).or_else(|| {
            self.flush_held();
            match peer {
                Some(peer) => _ = self.progress(peer),
                None => _ = self.progress_all(false),
            }
            self.shared.matcher.peek(context, key)
        })
    }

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
    pub(crate) fn poll(&mut self, id: RequestId) -> Option<Outcome> {
        self.advance(id).then(|| self.take(id))
    }

    /// Removes a request that is over.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: RequestId) -> Outcome {
        let request = self.shared.matcher.requests.take(id)?;
        let claim = Claim { message: request.message, order: request.order };
        Ok(Delivery { envelope: request.envelope(), claim, buffer: request.buffer })
    }

    /// Has `waker` woken when the request ends. Returns the waker that this replaces, since dropping
    /// one runs the user's code.
    pub(crate) fn set_waker(&mut self, id: RequestId, waker: Waker) -> Option<Waker> {
        self.shared.matcher.requests[id].waker.replace(waker)
    }

    /// Whether a sweep has found that the request has waited a while.
    pub(crate) fn has_stalled(&self, id: RequestId) -> bool {
        self.shared.matcher.requests[id].is_listed_as_stalled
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
        if request.scope == 0 && !is_discarded && !request.mode.is_send() {
            self.withdraw(id);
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
        let scope = requests.scopes.remove(number);
        if scope.has_failed_requests {
            // Their handles may be dropped later, when another scope has this number.
            let failed = requests.iter_mut().filter(|(_, request)| request.scope == number);
            failed.for_each(|(_, request)| request.scope = scopes::ENDED);
        }
        Some(scope.unclaimed)
    }

    /// Cancels every receive of a scope.
    pub(crate) fn cancel_scope(&mut self, number: u32) {
        let requests = &mut self.shared.matcher.requests;
        let ids = requests.iter_mut().filter(|(_, it)| it.scope == number && !it.is_over());
        for id in Vec::from_iter(ids.map(|(id, _)| id)) {
            self.cancel(id);
        }
    }

    /// See [`Notice::Release`](super::Notice::Release).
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

impl Link {
    /// Writes an eager message as one piece, if nothing is ahead of it and the transport has room. Such
    /// a send needs no request.
    #[inline(always)]
    fn write_at_once(&mut self, route: Route, post: &Post<'_>) -> Option<()> {
        let (LinkState::Open(transport), bytes) = (&mut self.state, post.buffer.bytes()) else {
            return None;
        };
        let messages = &mut self.channels.get_mut(&route.context)?.messages;
        messages.begin(route);
        let is_next = messages.is_idle() && !self.writer.is_blocked() && !self.peer.has_exited();
        if !(is_next && post.mode == Mode::Send && messages.can_send_eager(bytes.len())) {
            return None;
        }
        let (len, site) = (bytes.len(), self.sites.number(post.site)?);
        let kind = messages.eager(messages.envelope(post.key, post.element, len, site));
        let frame = Frame { context: route.context, len, credit: messages.credit_due(), kind };
        transport.write_whole(&frame.encode(), bytes).then(|| {
            messages.consume_credit(len);
            messages.return_credit();
        })
    }
}
