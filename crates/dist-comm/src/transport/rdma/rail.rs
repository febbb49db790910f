//! Messages to and from a peer over one queue pair, under credits.
//!
//! Invariant: no message is sent unless the peer has a buffer posted for it. A message with bytes
//! costs a credit, which the peer hands back once it has read them: on its own next message, or
//! else on an empty one. Empty ones are worth so many credits that a few spare buffers hold all
//! that can be under way.

use std::collections::VecDeque;
use std::sync::Arc;

use super::queue::{Arrival, BUFFERS, Bell, MAX_MESSAGE, Queue};
use crate::progress::activity;
use crate::transport::LinkError;

const SPARE: usize = 4;
const CREDITS: usize = BUFFERS - SPARE;
/// The fewest credits that an empty message carries.
const WORTH_A_MESSAGE: usize = CREDITS.div_ceil(SPARE);

pub(crate) struct Rail {
    queue: Queue,
    arrived: VecDeque<Arrival>,
    credits: usize,
    owed: usize,
    /// The first thing that went wrong. What had arrived by then can still be read.
    pub fault: Option<LinkError>,
}

impl Rail {
    pub(super) fn new(queue: Queue) -> Self {
        let arrived = VecDeque::with_capacity(BUFFERS);
        Self { queue, arrived, credits: CREDITS, owed: 0, fault: None }
    }

    /// Sends as much of `head` and then `body` as one message holds, and takes that off them.
    /// Returns whether it could. They are not both empty.
    pub(crate) fn send(&mut self, head: &mut &[u8], body: &mut &[u8]) -> bool {
        if !self.can_send() {
            self.poll();
        }
        if self.can_send() {
            let (first, rest_of_head) = head.split_at(head.len().min(MAX_MESSAGE));
            let (second, rest_of_body) = body.split_at(body.len().min(MAX_MESSAGE - first.len()));
            if self.post([first, second]) {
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
        // SAFETY: `arrived` is filled from this queue alone.
        self.arrived.front().map(|arrival| unsafe { self.queue.bytes(arrival) })
    }

    pub(crate) fn pop(&mut self) {
        let Some(arrival) = self.arrived.pop_front() else { return };
        let released = self.queue.release(arrival);
        self.note(released);
        self.owed += 1;
        self.repay();
    }

    pub(crate) fn poll(&mut self) {
        let known = self.arrived.len();
        let polled = self.queue.poll(|arrival| self.arrived.push_back(arrival));
        if polled == Ok(false) {
            return;
        }
        // Whichever thread it was meant for, the bell will not ring for it again.
        activity::mark_wakeup();
        self.note(polled.map(drop));
        for index in (known..self.arrived.len()).rev() {
            self.credits = self.credits.saturating_add(self.arrived[index].note as usize);
            if self.arrived[index].len == 0
                && let Some(empty) = self.arrived.remove(index)
            {
                let released = self.queue.release(empty);
                self.note(released);
            }
        }
        if self.credits > CREDITS {
            self.note(Err(LinkError::Protocol("more credit than it was owed")));
        }
        self.repay();
    }

    /// Has the next completion ring the bell. Poll afterwards.
    pub(crate) fn arm_wakeup(&mut self) -> Arc<Bell> {
        let asked = self.queue.arm_wakeup();
        self.note(asked);
        Arc::clone(&self.queue.bell)
    }

    /// The number of the oldest send that the peer's device has yet to acknowledge.
    pub(crate) fn unacknowledged(&self) -> Option<u64> {
        (self.queue.under_way() > 0).then_some(self.queue.acknowledged)
    }

    fn can_send(&self) -> bool {
        self.credits > 0 && self.can_post()
    }

    fn can_post(&self) -> bool {
        self.fault.is_none() && self.queue.under_way() < BUFFERS
    }

    fn repay(&mut self) {
        if self.owed >= WORTH_A_MESSAGE && self.can_post() {
            self.post([&[], &[]]);
        }
    }

    fn post(&mut self, parts: [&[u8]; 2]) -> bool {
        let posted = self.queue.send(parts, std::mem::take(&mut self.owed) as u32);
        self.note(posted);
        posted.is_ok()
    }

    fn note(&mut self, outcome: Result<(), LinkError>) {
        self.fault = self.fault.or(outcome.err());
    }
}
