//! Gives the executor the real links.

use super::executor::{Port, Region, Transfer};
use crate::call::Fingerprint;
use crate::engine::Stop;
use crate::link::{Links, Loans, Sink, Source};
use crate::process::Roster;

pub(super) struct LinkPort<'a> {
    roster: &'a Roster,
    call: Fingerprint,
    /// Takes the transfers back if the collective is dropped halfway.
    pub loans: Loans<'a>,
}

impl<'a> LinkPort<'a> {
    pub(super) fn new(roster: &'a Roster, call: Fingerprint) -> Self {
        Self { roster, call, loans: Loans::new(roster) }
    }

    /// Removes the transfers that are over. Returns whether there were any.
    fn retire(&self, links: &Links, transfers: &mut Vec<Transfer>) -> Result<bool, Stop> {
        let (before, mut mismatch) = (transfers.len(), None);
        transfers.retain(|transfer| {
            let state =
                links.stream_state(self.roster.members[transfer.peer].id, self.roster.context());
            mismatch = mismatch
                .take()
                .or(state.mismatch.map(|theirs| Stop::Mismatch { rank: transfer.peer, theirs }));
            transfer.mark > if transfer.is_receive { state.received } else { state.sent }
        });
        mismatch.map_or(Ok(transfers.len() < before), Err)
    }
}

impl Port for LinkPort<'_> {
    unsafe fn post(&mut self, peer: usize, is_receive: bool, Region { ptr, len }: Region) -> u64 {
        let (peer, route) = (&self.roster.members[peer], self.roster.route);
        let mut links = self.roster.node.links();
        if is_receive {
            // SAFETY: the caller's promise; dropping the port drops `loans`.
            links.stream_receive(peer, route, self.call, unsafe { Sink::new(ptr, len) })
        } else {
            // SAFETY: as above.
            links.stream_send(peer, route, self.call, unsafe { Source::new(ptr, len) })
        }
    }

    fn advance(&mut self, transfers: &mut Vec<Transfer>) -> Result<(), Stop> {
        let mut links = self.roster.node.links();
        if self.retire(&links, transfers)? {
            return Ok(());
        }
        let mut ended = Vec::new();
        for (index, transfer) in transfers.iter().enumerate() {
            if transfers[..index].iter().all(|earlier| earlier.peer != transfer.peer) {
                ended.extend(
                    links
                        .pump(&self.roster.members[transfer.peer])
                        .map(|link| (transfer.peer, link)),
                );
            }
        }
        self.retire(&links, transfers)?;
        let needed = ended
            .into_iter()
            .find(|(rank, _)| transfers.iter().any(|transfer| transfer.peer == *rank));
        needed.map_or(Ok(()), |(rank, link)| Err(Stop::Gone { rank, link }))
    }
}
