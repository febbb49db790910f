//! A *rail* carries messages to and from a peer over one queue pair, with credit-based flow
//! control.
//!
//! Invariant: no message is sent unless the peer has a buffer posted for it. A message with data
//! costs one credit, which the peer returns after it has read the data. Credits return as the
//! immediate data of the peer's next message, or of an empty one if it has nothing to send. An
//! empty message costs no credit, but returns so many that at most `SPARE` can be in flight, and
//! that many buffers are set aside for them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::queue::{BUFFERS, CompletionChannel, MAX_MESSAGE, QueuePair, Received};
use crate::progress::activity;
use crate::transport::LinkError;

const SPARE: usize = 4;
const CREDITS: usize = BUFFERS - SPARE;
/// The fewest credits for which an empty message is sent.
const RETURN_THRESHOLD: usize = CREDITS.div_ceil(SPARE);

pub(crate) struct Rail {
    qp: QueuePair,
    arrived: VecDeque<Received>,
    credits: usize,
    /// Credits for messages that have been read, which the peer has yet to get back.
    to_return: usize,
    /// The first error. Messages that had arrived before it can still be read.
    pub error: Option<LinkError>,
}

impl Rail {
    pub(super) fn new(qp: QueuePair) -> Self {
        let arrived = VecDeque::with_capacity(BUFFERS);
        Self { qp, arrived, credits: CREDITS, to_return: 0, error: None }
    }

    /// Sends as much of `head` and then `body` as one message holds, and advances them past it.
    /// Returns false if nothing could be sent. They must not both be empty.
    pub(crate) fn send(&mut self, head: &mut &[u8], body: &mut &[u8]) -> bool {
        if !self.can_send() {
            self.poll();
        }
        if self.can_send() {
            let (first, rest_of_head) = head.split_at(head.len().min(MAX_MESSAGE));
            let (second, rest_of_body) = body.split_at(body.len().min(MAX_MESSAGE - first.len()));
            if self.post(first, second) {
                self.credits -= 1;
                (*head, *body) = (rest_of_head, rest_of_body);
                return true;
            }
        }
        false
    }

    /// The oldest message that has not been popped. It is never empty.
    pub(crate) fn front(&mut self) -> Option<&[u8]> {
        if self.arrived.is_empty() {
            self.poll();
        }
        // SAFETY: `arrived` is filled from this queue pair alone.
        self.arrived.front().map(|received| unsafe { self.qp.bytes(received) })
    }

    pub(crate) fn pop(&mut self) {
        let Some(received) = self.arrived.pop_front() else { return };
        let released = self.qp.release(received);
        self.record(released);
        self.to_return += 1;
        self.return_credits();
    }

    pub(crate) fn poll(&mut self) {
        let known = self.arrived.len();
        let polled = self.qp.poll(|received| self.arrived.push_back(received));
        if polled == Ok(false) {
            return;
        }
        // Another thread may be asleep waiting for one of these completions. Now that they are
        // consumed, the completion channel will not wake it, so this thread must.
        activity::mark_wakeup();
        self.record(polled.map(drop));
        for index in (known..self.arrived.len()).rev() {
            self.credits = self.credits.saturating_add(self.arrived[index].immediate as usize);
            if self.arrived[index].len == 0
                && let Some(empty) = self.arrived.remove(index)
            {
                let released = self.qp.release(empty);
                self.record(released);
            }
        }
        if self.credits > CREDITS {
            self.record(Err(LinkError::Protocol("more credit than it was owed")));
        }
        self.return_credits();
    }

    /// Returns a descriptor that the next completion makes readable. Poll once more before
    /// sleeping.
    pub(crate) fn arm_wakeup(&mut self) -> Arc<CompletionChannel> {
        let armed = self.qp.arm_wakeup();
        self.record(armed);
        Arc::clone(&self.qp.channel)
    }

    /// The number of the oldest send that the peer's device has yet to acknowledge.
    pub(crate) fn unacknowledged(&self) -> Option<u64> {
        (self.qp.in_flight() > 0).then_some(self.qp.acknowledged)
    }

    fn can_send(&self) -> bool {
        self.credits > 0 && self.can_post()
    }

    fn can_post(&self) -> bool {
        self.error.is_none() && self.qp.in_flight() < BUFFERS
    }

    fn return_credits(&mut self) {
        if self.to_return >= RETURN_THRESHOLD && self.can_post() {
            self.post(&[], &[]);
        }
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> bool {
        let posted = self.qp.send(head, body, std::mem::take(&mut self.to_return) as u32);
        self.record(posted);
        posted.is_ok()
    }

    fn record(&mut self, outcome: Result<(), LinkError>) {
        self.error = self.error.or(outcome.err());
    }
}
