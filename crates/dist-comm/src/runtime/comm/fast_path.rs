//! Tries the links' short cut for a blocking send or receive. It gives no error: whatever is unusual
//! takes the long way, which knows what to say.

use std::task::Poll;

use super::{CommState, Status};
use crate::progress::activity;
use crate::reduce::{Plain, Writable, bytes_of};
use crate::types::{ElementType, Member};

/// About a microsecond or two.
const SPINS: u32 = 32;

impl CommState {
    #[inline]
    pub(crate) fn send_at_once<T: Plain>(&self, data: &[T], dest: usize, tag: u32) -> Option<()> {
        let (peer, label) = (self.neighbour(dest)?, (tag, ElementType::of::<T>()));
        self.group.process.links().send_at_once(peer.id, self.group.route, label, bytes_of(data))
    }

    #[inline]
    pub(crate) fn receive_at_once<T: Plain>(
        &self,
        buffer: &mut [T],
        source: Option<usize>,
        tag: Option<u32>,
    ) -> Option<Status> {
        let (process, source, count) = (&self.group.process, source?, buffer.len());
        let (peer, label) = (self.neighbour(source)?, (tag, ElementType::of::<T>()));
        let mut buffer = Writable::new(buffer);
        for _ in 0..=if process.me.is_oversubscribed { 0 } else { SPINS } {
            let context = self.group.context();
            let received =
                process.links().receive_at_once(peer.id, context, label, buffer.bytes())?;
            if let Poll::Ready(envelope) = received {
                // Handing credit back may have finished another thread's send.
                if activity::take().is_news() {
                    process.sleep.wake_all();
                }
                return Some(Status { source, tag: envelope.tag, count });
            }
            std::hint::spin_loop();
        }
        None
    }

    /// The member, if it shares memory with this one and all is well.
    #[inline]
    fn neighbour(&self, rank: usize) -> Option<&Member> {
        let (process, member) = (&self.group.process, self.group.members.get(rank)?);
        // The tests' hook must run at each call, and the long way does that.
        let is_well = self.failure().is_none() && process.options.on_call.is_none();
        (is_well && member.shares_memory_with(&process.me) && !member.has_exited())
            .then_some(member)
    }
}
