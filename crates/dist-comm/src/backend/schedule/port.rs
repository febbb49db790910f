//! Gives the executor the real links.

use super::executor::{Port, Region, Transfer};
use crate::backend::OpError;
use crate::link::{Links, PostedBuffersGuard, RecvBuf, SendBuf};
use crate::types::{Fingerprint, Group};

pub(super) struct LinkPort<'a> {
    group: &'a Group,
    call: Fingerprint,
    /// Takes the transfers back if the collective is dropped halfway.
    pub loans: PostedBuffersGuard<'a>,
}

impl<'a> LinkPort<'a> {
    pub(super) fn new(group: &'a Group, call: Fingerprint) -> Self {
        Self { group, call, loans: PostedBuffersGuard::new(group) }
    }

    /// Removes the transfers that are over. Returns whether there were any.
    fn retire(&self, links: &Links, transfers: &mut Vec<Transfer>) -> Result<bool, OpError> {
        let (before, mut mismatch) = (transfers.len(), None);
        transfers.retain(|transfer| {
            let state =
                links.stream_state(self.group.members[transfer.peer].id, self.group.context());
            mismatch = mismatch
                .take()
                .or(state.mismatch.map(|theirs| OpError::Mismatch { rank: transfer.peer, theirs }));
            transfer.mark > if transfer.is_receive { state.received } else { state.sent }
        });
        mismatch.map_or(Ok(transfers.len() < before), Err)
    }
}

impl Port for LinkPort<'_> {
    unsafe fn post(&mut self, peer: usize, is_receive: bool, Region { ptr, len }: Region) -> u64 {
        let (peer, route) = (&self.group.members[peer], self.group.route);
        let mut links = self.group.process.links();
        if is_receive {
            // SAFETY: the caller's promise; dropping the port drops `loans`.
            links.stream_receive(peer, route, self.call, unsafe { RecvBuf::new(ptr, len) })
        } else {
            // SAFETY: as above.
            links.stream_send(peer, route, self.call, unsafe { SendBuf::new(ptr, len) })
        }
    }

    fn advance(&mut self, transfers: &mut Vec<Transfer>) -> Result<(), OpError> {
        let mut links = self.group.process.links();
        if self.retire(&links, transfers)? {
            return Ok(());
        }
        let mut ended = Vec::new();
        for (index, transfer) in transfers.iter().enumerate() {
            if transfers[..index].iter().all(|earlier| earlier.peer != transfer.peer) {
                ended.extend(
                    links
                        .progress(&self.group.members[transfer.peer])
                        .map(|link| (transfer.peer, link)),
                );
            }
        }
        self.retire(&links, transfers)?;
        let needed = ended
            .into_iter()
            .find(|(rank, _)| transfers.iter().any(|transfer| transfer.peer == *rank));
        needed.map_or(Ok(()), |(rank, link)| Err(OpError::Gone { rank, link }))
    }
}
