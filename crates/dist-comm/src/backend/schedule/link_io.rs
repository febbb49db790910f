//! Carries the executor's transfers over the real links.

use super::executor::{PeerIo, Region, Transfer};
use crate::backend::OpError;
use crate::link::{Links, PostedBuffersGuard, RecvBuf, Route, SendBuf};
use crate::types::{Fingerprint, Group};
use crate::util::SpinLock;

pub(super) struct LinkIo<'a> {
    links: &'a SpinLock<Links>,
    group: &'a Group,
    route: Route,
    call: Fingerprint,
    /// Takes the posted buffers back if the collective is dropped halfway.
    pub guard: PostedBuffersGuard<'a>,
}

impl<'a> LinkIo<'a> {
    pub(super) fn new(links: &'a SpinLock<Links>, group: &'a Group, call: Fingerprint) -> Self {
        let guard = PostedBuffersGuard(links, group.context);
        Self { links, group, route: Route::of(group), call, guard }
    }

    /// Removes the transfers that are over. Returns whether there were any.
    fn retire(&self, links: &Links, transfers: &mut Vec<Transfer>) -> Result<bool, OpError> {
        let (before, mut mismatch) = (transfers.len(), None);
        transfers.retain(|transfer| {
            let state =
                links.stream_state(self.group.members[transfer.peer].id, self.group.context);
            mismatch = mismatch
                .take()
                .or(state.mismatch.map(|theirs| OpError::Mismatch { rank: transfer.peer, theirs }));
            transfer.request > if transfer.is_receive { state.received } else { state.sent }
        });
        mismatch.map_or(Ok(transfers.len() < before), Err)
    }
}

impl PeerIo for LinkIo<'_> {
    unsafe fn post(&mut self, peer: usize, is_receive: bool, Region { ptr, len }: Region) -> u64 {
        let (peer, route) = (&self.group.members[peer], self.route);
        let mut links = self.links.lock();
        if is_receive {
            // SAFETY: the caller keeps the region until the transfer is over or `self` is dropped,
            // and dropping `self` drops `guard`, which takes the region back.
            links.stream_receive(peer, route, self.call, unsafe { RecvBuf::new(ptr, len) })
        } else {
            // SAFETY: as above.
            links.stream_send(peer, route, self.call, unsafe { SendBuf::new(ptr, len) })
        }
    }

    fn advance(&mut self, transfers: &mut Vec<Transfer>) -> Result<(), OpError> {
        let mut links = self.links.lock();
        if self.retire(&links, transfers)? {
            return Ok(());
        }
        let mut ended = Vec::new();
        for (index, transfer) in transfers.iter().enumerate() {
            if transfers[..index].iter().all(|earlier| earlier.peer != transfer.peer) {
                let error = links.progress(&self.group.members[transfer.peer]);
                ended.extend(error.map(|link| (transfer.peer, link)));
            }
        }
        self.retire(&links, transfers)?;
        // A link that has ended matters only if a transfer on it is still unfinished.
        let needed = ended
            .into_iter()
            .find(|(rank, _)| transfers.iter().any(|transfer| transfer.peer == *rank));
        needed.map_or(Ok(()), |(rank, link)| Err(OpError::PeerGone { rank, link }))
    }
}
