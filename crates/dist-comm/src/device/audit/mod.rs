//! Checks over the host, behind the GPU's back, that all ranks made matching calls.
//!
//! NCCL checks nothing: ranks that disagree hang, or get wrong data. Nothing here blocks. What is
//! found fails the host communicator, which tells every rank.

mod collectives;
mod transfers;

pub(super) use transfers::Note;

use crate::api::Communicator;
use crate::types::Call;

/// What peers must agree on about one call.
pub(super) enum Claimed {
    Collective,
    /// Each with its peer.
    Transfers(Vec<(usize, Note)>),
}

#[derive(Default)]
pub(super) struct Audit {
    collectives: collectives::Audit,
    transfers: transfers::Audit,
}

impl Audit {
    /// Tickets rise from call to call.
    pub(super) fn add(&mut self, ticket: u64, call: Call, claimed: Claimed) {
        match claimed {
            Claimed::Collective => {
                self.collectives.add(ticket, call);
                self.transfers.count_collective();
            }
            Claimed::Transfers(notes) => self.transfers.add(ticket, call, notes),
        }
    }

    pub(super) fn advance(&mut self, host: &Communicator) {
        self.collectives.advance(host);
        self.transfers.advance(host);
    }

    /// Whether this call and all before it are known to match their peers'.
    pub(super) fn has_passed(&self, ticket: u64) -> bool {
        let open = [self.collectives.oldest(), self.transfers.oldest()];
        open.into_iter().flatten().all(|oldest| ticket < oldest)
    }
}
