//! Matches tagged messages with receives, by MPI's rule: the earliest message goes to the earliest
//! receive that accepts it. Touches no transport.
//!
//! Each communicator has a *posted queue* of receives that no message has matched yet, and an
//! *unexpected queue* of messages that no receive has matched yet. A message is matched by its
//! envelope, so its bytes may still be on their way. It stays a thing apart from its receive until the
//! last of them has come, which lets a withdrawn receive put it back at any moment.

use slab::Slab;

use super::incoming::{Body, Claim, Message, Reply};
use super::queue::{Entry, PostedQueue, UnexpectedQueue};
use super::request::{Interruption, Mode, Post, Request, RequestId, State};
use super::requests::Requests;
use super::{Envelope, Key, LinkError};
use crate::types::{ContextId, ElementType, ProcessId};
use crate::util::{IdSet, SmallMap};

#[derive(Default)]
pub(super) struct Queues {
    pub posted: PostedQueue,
    pub unexpected: UnexpectedQueue,
}

pub(super) struct Matcher {
    pub requests: Requests,
    pub messages: Slab<Message>,
    pub queues: SmallMap<ContextId, Queues>,
    /// The messages that are in no queue, because they are being received or have been claimed.
    pub taken: IdSet<u32>,
    /// The order of the last receive or message.
    last_order: u64,
}

impl Request {
    /// Whether this receive can take the message. An empty message has no elements to be of a wrong type.
    #[inline(always)]
    pub(super) fn fits(&self, &Envelope { element, bytes, .. }: &Envelope) -> bool {
        if (element, bytes) == (self.element, self.buffer.len()) {
            return true;
        }
        let is_whole = || bytes.is_multiple_of(ElementType::decode(element).size);
        let has_room = match self.mode {
            Mode::Probe | Mode::MatchedProbe => return true,
            _ if self.buffer.is_allocated() => is_whole(),
            Mode::PartialReceive => bytes <= self.buffer.len() && is_whole(),
            _ => bytes == self.buffer.len(),
        };
        has_room && (element == self.element || bytes == 0)
    }

    #[inline]
    fn adopt(&mut self, from: ProcessId, envelope: &Envelope, order: u64) {
        (self.peer, self.key, self.element) = (from, envelope.key, envelope.element);
        (self.order, self.message_site) = (order, envelope.site);
    }
}

impl Matcher {
    pub(super) fn new() -> Self {
        let (messages, queues, taken, last_order) = Default::default();
        Self { requests: Requests::new(), messages, queues, taken, last_order }
    }

    #[inline]
    fn next_order(&mut self) -> u64 {
        self.last_order += 1;
        self.last_order
    }

    /// Matches a new receive or probe with an unexpected message, or else queues it. `is_closed` says
    /// whether a communicator that has no queues has been closed, or just not used yet.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        post: &Post<'_>,
        is_closed: impl FnOnce() -> bool,
    ) -> (RequestId, Reply) {
        let (context, key, order) = (post.context, post.key, self.next_order());
        let id = self.requests.insert(post, State::Posted, order);
        let make = || (!is_closed()).then(Queues::default);
        let Some(queues) = self.queues.get_or_try_insert(context, make) else {
            self.requests.fail(id, None);
            return (id, Reply::None);
        };
        let Some(found) = queues.unexpected.find(key) else {
            queues.posted.push(Entry { key, order, id: id.0 });
            return (id, Reply::None);
        };
        let Message { from, ref envelope, order, .. } = self.messages[found as usize];
        if !meet(&mut self.requests, id, from, envelope) {
            return (id, Reply::None);
        }
        queues.unexpected.remove(envelope.key, order);
        (id, self.bind(id, found))
    }

    /// Starts to receive a claimed message. If it does not fit, it stays out of the queue, since the
    /// mismatch fails its communicator.
    pub(super) fn post_claimed(&mut self, post: &Post<'_>, claim: &Claim) -> (RequestId, Reply) {
        let id = self.requests.insert(post, State::Matched, 0);
        let Some(&Message { from, envelope, .. }) = self.claimed(claim) else {
            self.requests.fail(id, None);
            return (id, Reply::None);
        };
        if !meet(&mut self.requests, id, from, &envelope) {
            return (id, Reply::None);
        }
        self.taken.remove(&claim.message);
        (id, self.bind(id, claim.message))
    }

    pub(super) fn claimed(&self, claim: &Claim) -> Option<&Message> {
        self.messages.get(claim.message as usize).filter(|message| message.order == claim.order)
    }

    /// The earliest unexpected message that `key` accepts.
    #[inline]
    pub(super) fn peek(&mut self, context: ContextId, key: Key) -> Option<Envelope> {
        let found = self.queues.get_mut(&context)?.unexpected.find(key)?;
        Some(self.messages[found as usize].envelope)
    }

    /// Takes a message whose bytes are all at hand. If its receive is posted, that is one copy and no
    /// more. Also returns whether that was the last receive that any message is likely to be near.
    #[inline(always)]
    pub(super) fn arrive_whole(
        &mut self,
        (context, from): (ContextId, ProcessId),
        envelope: Envelope,
        bytes: &[u8],
        holds_credit: bool,
    ) -> (Reply, bool) {
        let order = self.next_order();
        let queues = self.queues.get_or_insert(context, Queues::default);
        let receive = take_receive(&mut queues.posted, &mut self.requests, from, &envelope);
        if let Some(id) = receive
            && let request = &mut self.requests[id]
            && request.mode != Mode::MatchedProbe
            && request.buffer.resize(bytes.len())
        {
            request.adopt(from, &envelope, order);
            request.buffer.bytes_mut().copy_from_slice(bytes);
            self.requests.succeed(id);
            let reply = if holds_credit { Reply::Credit(from, bytes.len()) } else { Reply::None };
            return (reply, !queues.posted.has_fresh());
        }
        let message = Message { context, from, envelope, order, holds_credit, body: Body::EMPTY };
        (self.keep(message, bytes, receive), receive.is_some())
    }

    /// The rest of [`arrive_whole`](Self::arrive_whole), for a message that must be stored.
    #[inline(never)]
    fn keep(&mut self, mut message: Message, bytes: &[u8], receive: Option<RequestId>) -> Reply {
        message.body = Body::copy_of(bytes);
        let (context, entry) = (message.context, message.entry(self.messages.vacant_key() as u32));
        self.messages.insert(message);
        receive.map(|receive| self.bind(receive, entry.id)).unwrap_or_else(|| {
            self.queues.get_or_insert(context, Queues::default).unexpected.push(entry);
            Reply::None
        })
    }

    /// Takes a message whose bytes are yet to come. Returns its id.
    pub(super) fn arrive(
        &mut self,
        (context, from): (ContextId, ProcessId),
        envelope: Envelope,
        body: Body,
        holds_credit: bool,
    ) -> (u32, Reply) {
        let order = self.next_order();
        let message = Message { context, from, envelope, order, holds_credit, body };
        let id = self.messages.insert(message) as u32;
        (id, self.offer(id))
    }

    /// Gives a message that is in no queue to the earliest posted receive, or else queues it.
    fn offer(&mut self, id: u32) -> Reply {
        let message = &self.messages[id as usize];
        let Queues { posted, unexpected } =
            self.queues.get_or_insert(message.context, Queues::default);
        match take_receive(posted, &mut self.requests, message.from, &message.envelope) {
            Some(receive) => self.bind(receive, id),
            None => {
                unexpected.push(message.entry(id));
                Reply::None
            }
        }
    }

    /// Joins a receive and a message that fit each other, and that are in no queue.
    #[inline]
    pub(super) fn bind(&mut self, receive: RequestId, id: u32) -> Reply {
        let (request, message) = (&mut self.requests[receive], &mut self.messages[id as usize]);
        request.adopt(message.from, &message.envelope, message.order);
        (request.state, request.message) = (State::Matched, id);
        let (bytes, mut reply) = (message.envelope.bytes, Reply::None);
        if !request.buffer.resize(bytes) || request.mode == Mode::MatchedProbe {
            self.taken.insert(id);
            match request.mode {
                Mode::MatchedProbe => self.requests.succeed(receive),
                _ => self.requests.interrupt(receive, Interruption::OutOfMemory),
            }
            return reply;
        }
        let filled = match message.body {
            Body::Short(ref data) => {
                request.buffer.bytes_mut().copy_from_slice(&data[..bytes]);
                bytes
            }
            Body::Buffered { filled, receive: ref mut waiting, .. }
                if (1..bytes).contains(&filled) =>
            {
                *waiting = Some(receive);
                self.taken.insert(id);
                return reply;
            }
            Body::Buffered { ref data, filled, .. } => {
                request.buffer.bytes_mut()[..filled].copy_from_slice(&data[..filled]);
                filled
            }
            Body::Announced { send } => {
                reply = Reply::Cts { to: message.from, send, message: id };
                0
            }
            Body::Local { send } => {
                let payload = self.requests[send].buffer.payload();
                self.requests[receive].buffer.bytes_mut().copy_from_slice(payload.bytes());
                self.requests.succeed(send);
                bytes
            }
            Body::Lost(error) => {
                let rank = self.messages.remove(id as usize).envelope.status().source;
                self.requests.interrupt(receive, Interruption::PeerGone(rank, error));
                return reply;
            }
            Body::Receiving { .. } => unreachable!("a message has one receive at a time"),
        };
        if filled < bytes {
            message.body = Body::Receiving { receive, filled };
            self.taken.insert(id);
            return reply;
        }
        self.requests.succeed(receive);
        let message = self.messages.remove(id as usize);
        if message.holds_credit { message.credit() } else { reply }
    }

    /// Whether `len` more bytes of this message may come from `from` in `Data` frames.
    pub(super) fn awaits_data(
        &self,
        id: u32,
        (context, from): (ContextId, ProcessId),
        len: usize,
    ) -> bool {
        self.messages.get(id as usize).is_some_and(|message| match message.body {
            Body::Buffered { filled, .. } | Body::Receiving { filled, .. } => {
                (message.context, message.from) == (context, from)
                    && len <= message.envelope.bytes - filled
            }
            _ => false,
        })
    }

    /// Lets `read` add up to `most` of the bytes that a message awaits. Returns how many it did, and a
    /// reply if they completed a receive.
    pub(super) fn fill(
        &mut self,
        id: u32,
        most: usize,
        read: impl FnOnce(&mut [u8]) -> Result<usize, LinkError>,
    ) -> Result<(usize, Option<Reply>), LinkError> {
        let Message { envelope: Envelope { bytes, .. }, body, .. } =
            &mut self.messages[id as usize];
        let (whole, filled, receive) = match body {
            Body::Buffered { data, filled, receive } => {
                if data.is_empty() {
                    *data = vec![0; *bytes];
                }
                (&mut data[..], filled, *receive)
            }
            Body::Receiving { receive, filled } => {
                (self.requests[*receive].buffer.bytes_mut(), filled, Some(*receive))
            }
            _ => return Err(LinkError::Protocol("bytes that were not asked for")),
        };
        let read = read(&mut whole[*filled..][..most])?;
        *filled += read;
        let reply = receive.filter(|_| *filled == *bytes).map(|receive| {
            let message = self.messages.remove(id as usize);
            if let Body::Buffered { data, .. } = &message.body {
                self.requests[receive].buffer.bytes_mut().copy_from_slice(data);
            }
            self.requests.succeed(receive);
            self.taken.remove(&id);
            message.credit()
        });
        Ok((read, reply))
    }
}

/// Removes the earliest posted receive that takes this message. On the way it ends the probes, and the
/// receives that the message does not fit.
#[inline(always)]
fn take_receive(
    posted: &mut PostedQueue,
    requests: &mut Requests,
    from: ProcessId,
    envelope: &Envelope,
) -> Option<RequestId> {
    loop {
        let id = RequestId(posted.find(envelope.key)?);
        posted.remove(requests[id].key, requests[id].order);
        if meet(requests, id, from, envelope) {
            return Some(id);
        }
    }
}

/// Returns whether a request takes the message that it has matched. If not, the request is ended.
#[inline(always)]
pub(super) fn meet(
    requests: &mut Requests,
    id: RequestId,
    from: ProcessId,
    envelope: &Envelope,
) -> bool {
    let request = &mut requests[id];
    if !request.fits(envelope) {
        requests.interrupt(id, Interruption::Mismatch(from, *envelope));
    } else if request.mode == Mode::Probe {
        request.adopt(from, envelope, 0);
        request.buffer.resize(envelope.bytes);
        requests.succeed(id);
    } else {
        return true;
    }
    false
}
