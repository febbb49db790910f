//! The bytes of one communicator's collectives, between this process and one peer.
//!
//! Both sides post transfers in the same order, so no matching is needed. A sender may be at most a
//! window ahead of the receives that its peer has posted, which bounds what must be buffered. The
//! limit rides on data going the other way, so a symmetric exchange sends no frame for it.

use std::collections::VecDeque;

use bytemuck::Zeroable;

use super::frame::{FrameKind, MAX_PAYLOAD};
use super::{LinkError, MAX_WINDOW, RecvBuf, SendBuf};
use crate::transport::Transport;
use crate::types::Fingerprint;

pub(super) struct Stream {
    /// The call that the posted transfers belong to.
    call: Fingerprint,
    window: u64,
    /// The first frame that belonged to another call. Nothing is delivered after it.
    pub mismatch: Option<Fingerprint>,

    sends: VecDeque<SendBuf>,
    // Positions in the outgoing direction.
    send_posted: u64,
    framed: u64,
    pub sent: u64,
    limit: u64,

    receives: VecDeque<RecvBuf>,
    /// Arrived before its receive was posted. Empty whenever `receives` is not.
    early: VecDeque<Early>,
    // Positions in the incoming direction.
    receive_posted: u64,
    arrived: u64,
    pub received: u64,
    granted: u64,
}

struct Early {
    call: Fingerprint,
    bytes: Vec<u8>,
    taken: usize,
}

impl Default for Stream {
    fn default() -> Self {
        Self {
            call: Fingerprint::zeroed(),
            window: 0,
            mismatch: None,
            sends: VecDeque::new(),
            send_posted: 0,
            framed: 0,
            sent: 0,
            limit: 0,
            receives: VecDeque::new(),
            early: VecDeque::new(),
            receive_posted: 0,
            arrived: 0,
            received: 0,
            granted: 0,
        }
    }
}

impl Stream {
    /// Precedes each post. Both sides start from a limit of one window.
    pub(super) fn begin(&mut self, call: Fingerprint, window: usize) {
        (self.call, self.window) = (call, window as u64);
        (self.limit, self.granted) = (self.limit.max(self.window), self.granted.max(self.window));
    }

    /// The send is over when `sent` reaches the returned position.
    pub(super) fn post_send(&mut self, source: SendBuf) -> u64 {
        self.send_posted += source.len() as u64;
        self.sends.push_back(source);
        self.send_posted
    }

    /// The receive is over when `received` reaches the returned position.
    pub(super) fn post_receive(&mut self, mut sink: RecvBuf) -> u64 {
        self.receive_posted += sink.len() as u64;
        while sink.len() > 0
            && let Some(early) = self.early.front_mut()
        {
            if early.call != self.call {
                self.mismatch.get_or_insert(early.call);
                break;
            }
            let copied = sink.copy_from(&early.bytes[early.taken..]);
            early.taken += copied;
            self.received += copied as u64;
            if early.taken == early.bytes.len() {
                self.early.pop_front();
            }
        }
        if sink.len() > 0 && self.mismatch.is_none() {
            self.receives.push_back(sink);
        }
        self.receive_posted
    }

    /// The next frame to write, with its credit and payload.
    pub(super) fn next_frame(&mut self) -> Option<(FrameKind, u64, SendBuf)> {
        let allowed = self.limit.saturating_sub(self.framed).min(MAX_PAYLOAD as u64) as usize;
        let (kind, payload) = match self.sends.front_mut().filter(|_| allowed > 0) {
            Some(source) => {
                let payload = source.take(allowed);
                if source.len() == 0 {
                    self.sends.pop_front();
                }
                self.framed += payload.len() as u64;
                (FrameKind::Stream(self.call), payload)
            }
            None if self.receive_posted + self.window / 2 > self.granted => {
                (FrameKind::Grant, SendBuf::EMPTY)
            }
            None => return None,
        };
        self.granted = self.receive_posted + self.window;
        Some((kind, self.granted, payload))
    }

    /// Takes in the header of a `Stream` or `Grant` frame.
    pub(super) fn on_header(&mut self, limit: u64, len: usize) -> Result<(), LinkError> {
        self.limit = self.limit.max(limit);
        self.arrived += len as u64;
        if self.arrived > self.receive_posted + MAX_WINDOW as u64 {
            return Err(LinkError::Protocol("more data than was granted"));
        }
        Ok(())
    }

    /// Reads up to `left` bytes of a frame of `call`. Returns how many, and whether a receive ended.
    pub(super) fn read(
        &mut self,
        wire: &mut dyn Transport,
        call: Fingerprint,
        left: usize,
    ) -> Result<(usize, bool), LinkError> {
        if !self.receives.is_empty() && call != self.call {
            self.mismatch = Some(call);
            self.receives.clear();
        }
        let Some(sink) = self.receives.front_mut() else {
            let mut bytes = vec![0; left.min(32 << 10)];
            let read = wire.read(&mut bytes)?;
            if read > 0 {
                bytes.truncate(read);
                bytes.shrink_to_fit();
                self.early.push_back(Early { call, bytes, taken: 0 });
            }
            return Ok((read, false));
        };
        let read = sink.fill(left, |room| wire.read(room))?;
        self.received += read as u64;
        let is_over = sink.len() == 0;
        if is_over {
            self.receives.pop_front();
        }
        Ok((read, is_over))
    }

    /// Returns every loan. What arrived early can still be received.
    pub(super) fn return_loans(&mut self) {
        self.sends.clear();
        self.receives.clear();
    }
}
