//! What sends, receives and probes call. Each posts a request, unless it is a send that completes at
//! once, and the caller then polls for that request's outcome.

use std::sync::Arc;

use super::frame::Frame;
use super::incoming::{Body, Claim, Reply};
use super::peer_link::{Link, State as LinkState};
use super::request::{Interruption, Mode, Post, Request, RequestId, State};
use super::{Envelope, Key, LinkError, Links, Route, link_to};
use crate::progress::activity;
use crate::types::{ContextId, Member};

/// A send is refused, because too many wait for their receives.
pub(crate) struct TooManySends;

impl Links {
    /// Gives `None` if the send is complete already. Unless its caller `will_wait` next, it may be held
    /// back until then.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        peer: &Arc<Member>,
        route: Route,
        post: &Post<'_>,
        will_wait: bool,
    ) -> Result<Option<RequestId>, TooManySends> {
        let link = link_to(&mut self.links, peer);
        if peer.id == self.own {
            let key = Key::new(Some(route.rank), post.key.tag());
            let site = link.sites.number_locally(post.site);
            let envelope = Envelope { key, element: post.element, bytes: post.buffer.len(), site };
            return Ok(self.send_to_self(envelope, post));
        }
        if link.write_at_once(route, post).is_some() {
            return Ok(None);
        }
        self.queue_send(peer, route, post, will_wait)
    }

    fn send_to_self(&mut self, envelope: Envelope, post: &Post<'_>) -> Option<RequestId> {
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
        post: &Post<'_>,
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
    pub(crate) fn receive(&mut self, post: &Post<'_>, claim: Option<&Claim>) -> RequestId {
        let (context, peer, shared) = (post.context, post.peer, &mut self.shared);
        let (id, reply) = match claim {
            Some(claim) => shared.matcher.post_claimed(post, claim),
            None => shared.matcher.post(post, || shared.closed.contains(&context)),
        };
        if !matches!(reply, Reply::None) {
            self.reply(context, reply);
        } else if let Some(peer) = peer
            && let LinkState::Ended(error) = link_to(&mut self.links, peer).state
            && let Request { state: State::Posted, key, .. } = shared.matcher.requests[id]
        {
            self.interrupt_receive(id, Interruption::PeerGone(key.rank().unwrap_or(0), error));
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

    /// The earliest message that a probe accepts.
    pub(crate) fn try_probe(
        &mut self,
        &Post { context, peer, key, .. }: &Post<'_>,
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
        transport.write_whole(bytemuck::cast_slice(&[frame.encode()]), bytes).then(|| {
            messages.sent.envelopes += 1;
            messages.consume_credit(len);
            messages.return_credit();
        })
    }
}
