//! Ends requests early: when their caller takes them back, their peer goes, or their communicator closes.

use super::incoming::{Body, Claim, Message, Reply};
use super::matcher::{Matcher, Queues, meet};
use super::queue::Entry;
use super::request::{Interruption, Mode, RequestId, State};
use super::{Envelope, LinkError};
use crate::types::{ContextId, ProcessId};

/// How many posted receives that it does not fit a message passes over when it is put back.
const MOST_PASSED: usize = 64;

impl Matcher {
    /// Undoes all that a receive has done, so that it holds neither a place in the queue nor a message.
    /// The caller must then end or remove it.
    pub(super) fn withdraw(&mut self, id: RequestId) -> Reply {
        let request = &self.requests[id];
        match request.state {
            State::Posted => {
                if let Some(queues) = self.queues.get_mut(&request.context) {
                    queues.posted.remove(request.key, request.order);
                }
                Reply::None
            }
            State::Matched => {
                let (message, bytes) = (request.message, request.buffer.bytes());
                let body = &mut self.messages[message as usize].body;
                match *body {
                    Body::Receiving { filled: 0, .. } => *body = Body::EMPTY,
                    Body::Receiving { filled, .. } => {
                        let mut data = vec![0; bytes.len()];
                        data[..filled].copy_from_slice(&bytes[..filled]);
                        *body = Body::Buffered { data, filled, receive: None };
                    }
                    Body::Buffered { ref mut receive, .. } => *receive = None,
                    _ => {}
                }
                self.put_back(message)
            }
            State::Succeeded if request.mode == Mode::MatchedProbe => {
                self.unclaim(Claim { message: request.message, order: request.order })
            }
            // Without queues, the communicator has been closed since.
            State::Succeeded
                if request.mode != Mode::Probe && self.queues.contains_key(&request.context) =>
            {
                let message = self.messages.insert(Message {
                    context: request.context,
                    from: request.peer,
                    envelope: request.envelope(),
                    order: request.order,
                    holds_credit: false,
                    body: Body::copy_of(request.buffer.bytes()),
                });
                self.put_back(message as u32)
            }
            _ => Reply::None,
        }
    }

    pub(super) fn unclaim(&mut self, claim: Claim) -> Reply {
        if self.claimed(&claim).is_some() { self.put_back(claim.message) } else { Reply::None }
    }

    /// Gives a message to the earliest posted receive that it fits, or else its old place in the queue. A
    /// receive that it does not fit was posted for a later message, so that is no mismatch.
    fn put_back(&mut self, id: u32) -> Reply {
        self.taken.remove(&id);
        let (message, requests) = (&self.messages[id as usize], &mut self.requests);
        let Queues { posted, unexpected } =
            self.queues.get_or_insert(message.context, Queues::default);
        let (mut passed, mut taker) = (Vec::new(), None);
        while taker.is_none()
            && passed.len() < MOST_PASSED
            && let Some(found) = posted.find(message.envelope.key).map(RequestId)
        {
            let entry =
                Entry { key: requests[found].key, order: requests[found].order, id: found.0 };
            posted.remove(entry.key, entry.order);
            if !requests[found].fits(&message.envelope) {
                passed.push(entry);
            } else if meet(requests, found, message.from, &message.envelope) {
                taker = Some(found);
            }
        }
        passed.into_iter().for_each(|entry| posted.insert(entry));
        match taker {
            Some(receive) => self.bind(receive, id),
            None => {
                unexpected.insert(message.entry(id));
                Reply::None
            }
        }
    }

    /// Nothing more will pass between this process and `peer`, on one communicator or on all. Interrupts
    /// the sends to it, and the receives of its unfinished messages. The link must hold none of their
    /// buffers any more. Posted receives stay, since what has arrived whole can still be put back.
    pub(super) fn on_peer_gone(
        &mut self,
        peer: ProcessId,
        context: Option<ContextId>,
        error: LinkError,
    ) {
        let is_affected = |other, from| from == peer && context.is_none_or(|it| it == other);
        let mut ended =
            self.requests.select(|it| it.mode.is_send() && is_affected(it.context, it.peer));
        self.messages.retain(|id, message| match message.body {
            _ if !is_affected(message.context, message.from) => true,
            ref body if body.receive().is_some() => {
                ended.extend(body.receive());
                self.taken.remove(&(id as u32));
                false
            }
            Body::Buffered { filled, .. } if filled == message.envelope.bytes => true,
            Body::Short(_) => true,
            _ => {
                message.body = Body::Lost(error);
                true
            }
        });
        for id in ended {
            let rank = self.requests[id].key.rank().unwrap_or(0);
            self.requests.interrupt(id, Interruption::PeerGone(rank, error));
        }
    }

    /// Fails all the requests of a communicator, and drops its messages. The links must hold none of
    /// their buffers any more. Returns the first message that no receive had matched.
    pub(super) fn close(&mut self, context: ContextId) -> Option<(ProcessId, Envelope)> {
        let mut ended = Vec::new();
        if self.requests.sends.contains_key(&context) {
            ended = self.requests.select(|it| it.context == context && it.mode.is_send());
        }
        let mut unreceived = None;
        if let Some(Queues { posted, unexpected }) = self.queues.remove(&context) {
            ended.extend(posted.into_ids().into_iter().map(RequestId));
            let taken = self.taken.extract_if(|&id| self.messages[id as usize].context == context);
            for id in Vec::from_iter(taken) {
                ended.extend(self.messages.remove(id as usize).body.receive());
            }
            for id in unexpected.into_ids() {
                let Message { from, envelope, .. } = self.messages.remove(id as usize);
                unreceived.get_or_insert((from, envelope));
            }
        }
        ended.into_iter().for_each(|id| self.requests.fail(id, None));
        unreceived
    }
}
