//! Tries the links' short cut for a blocking send or receive. It gives no error: whatever is unusual
//! takes the long way, which knows what to say.

use std::task::Poll;

use super::{Group, Status};
use crate::call::ElementType;
use crate::plain::{Plain, Writable, bytes_of};
use crate::process::Member;
use crate::progress::pace;

/// About a microsecond or two.
const SPINS: u32 = 32;

impl Group {
    #[inline]
    pub(crate) fn send_at_once<T: Plain>(&self, data: &[T], dest: usize, tag: u32) -> Option<()> {
        let (peer, label) = (self.neighbour(dest)?, (tag, ElementType::of::<T>()));
        self.roster.node.links().send_at_once(peer.id, self.roster.route, label, bytes_of(data))
    }

    #[inline]
    pub(crate) fn receive_at_once<T: Plain>(
        &self,
        buffer: &mut [T],
        source: Option<usize>,
        tag: Option<u32>,
    ) -> Option<Status> {
        let (node, source, count) = (&self.roster.node, source?, buffer.len());
        let (peer, label) = (self.neighbour(source)?, (tag, ElementType::of::<T>()));
        let mut buffer = Writable::new(buffer);
        for _ in 0..=if node.me.is_crowded { 0 } else { SPINS } {
            let context = self.roster.context();
            let received = node.links().receive_at_once(peer.id, context, label, buffer.bytes())?;
            if let Poll::Ready(envelope) = received {
                // Handing credit back may have finished another thread's send.
                if pace::take().is_news() {
                    node.sleep.wake_all();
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
        let (node, member) = (&self.roster.node, self.roster.members.get(rank)?);
        // The tests' hook must run at each call, and the long way does that.
        let is_well = self.failure().is_none() && node.options.on_call.is_none();
        (is_well && member.shares_memory_with(&node.me) && !member.has_departed()).then_some(member)
    }
}
