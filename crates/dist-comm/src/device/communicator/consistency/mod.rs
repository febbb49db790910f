//! Checks that all ranks made matching calls, over the host communicator and while the GPU runs
//! them.
//!
//! NCCL checks nothing itself: ranks that disagree hang, or get wrong data. A mismatch found here
//! fails the host communicator, which tells every rank. Nothing here blocks.

mod collectives;
mod transfers;

pub(super) use transfers::TransferInfo;

use crate::api::Communicator;
use crate::types::Call;

/// Whether a call is a collective or a group of sends and receives.
pub(super) enum CallType {
    Collective,
    /// The peer and the description of each send or receive, except those within this rank.
    Transfers(Vec<(usize, TransferInfo)>),
}

#[derive(Default)]
pub(super) struct ConsistencyCheck {
    collectives: collectives::CollectiveCheck,
    transfers: transfers::TransferCheck,
}

impl ConsistencyCheck {
    /// Adds a call to check. Ids must increase from call to call.
    pub(super) fn add(&mut self, id: u64, call: Call, call_type: CallType) {
        match call_type {
            CallType::Collective => {
                self.collectives.add(id, call);
                self.transfers.count_collective();
            }
            CallType::Transfers(infos) => self.transfers.add(id, call, infos),
        }
    }

    pub(super) fn advance(&mut self, host: &Communicator) {
        self.collectives.advance(host);
        self.transfers.advance(host);
    }

    /// Whether the call `id`, and every call before it, is known to match the other ranks' calls.
    pub(super) fn has_passed(&self, id: u64) -> bool {
        let open = [self.collectives.oldest(), self.transfers.oldest()];
        open.into_iter().flatten().all(|oldest| id < oldest)
    }
}
