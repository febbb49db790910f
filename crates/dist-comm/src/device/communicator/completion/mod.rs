//! Confirms, over the host communicator, that the other ranks ran a call to its end without an
//! abort.
//!
//! When NCCL aborts a kernel, the kernel skips its copy but still signals its peers that the data
//! is there. Their calls then finish with stale data and no error, perhaps before they learn of the
//! failure. So each rank *acknowledges* the calls that it has run without a failure, and a call is
//! *confirmed* once every rank that contributed to its result has acknowledged.
//!
//! Nothing here blocks or has a deadline. Invariant: once all of a rank's calls are confirmed, it
//! has sent every acknowledgement that its peers need, so it may exit.

mod call_ids;
mod collectives;
mod transfers;

use serde::{Deserialize, Serialize};

use super::consistency::CallType;
use super::host_messages::{self, ACK_TAG, Receive};
use crate::api::{ANY_SOURCE, Communicator};
use crate::types::{Call, Cause, Kind, Site};

#[derive(Serialize, Deserialize)]
enum Ack {
    Collectives(u64),
    Transfers(transfers::AckMessage),
}

pub(super) struct Completion {
    collectives: collectives::AckTracker,
    transfers: transfers::AckTracker,
    /// The receive of an acknowledgement that is in progress, and its sender.
    arriving: Option<(usize, Receive)>,
}

impl Completion {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self {
            collectives: collectives::AckTracker::new(rank, size),
            transfers: transfers::AckTracker::new(size),
            arriving: None,
        }
    }

    /// Adds a call to confirm. Ids must increase from call to call.
    pub(super) fn add(&mut self, id: u64, call_type: &CallType) {
        match call_type {
            CallType::Collective => self.collectives.add(id),
            CallType::Transfers(ends) => {
                ends.iter().for_each(|(peer, info)| self.transfers.add(id, *peer, info.is_send));
            }
        }
    }

    /// Acknowledges the calls with ids up to `ran`. Returns the id up to which all are confirmed.
    ///
    /// This also acknowledges sends that their receivers have reported as arrived, which is right
    /// only if this rank had not aborted by then. So the caller must have checked that nothing has
    /// failed here, after its last call to [`receive_acks`](Self::receive_acks).
    pub(super) fn acknowledge(&mut self, host: &Communicator, ran: u64) -> u64 {
        let send = |peer, ack| host_messages::send(host, peer, ACK_TAG, &ack);
        let open = [
            self.collectives.advance(ran, |peer, count| send(peer, Ack::Collectives(count))),
            self.transfers.advance(ran, |peer, message| send(peer, Ack::Transfers(message))),
        ];
        open.into_iter().flatten().map(|oldest| oldest - 1).fold(ran, u64::min)
    }

    /// Drops the pending receive, which holds the host communicator open.
    pub(super) fn stop(&mut self) {
        self.arriving = None;
    }

    /// Takes in the acknowledgements that have arrived. A receive is posted only when it is certain
    /// to finish. Otherwise it could reach the operation timeout, and blame a peer that is itself
    /// only waiting for another rank.
    pub(super) fn receive_acks(&mut self, host: &Communicator) -> Result<(), Cause> {
        loop {
            if self.arriving.is_none() {
                let Some(peer) = self.find_sender(host) else { return Ok(()) };
                let call = Call::unnumbered(Kind::Recv, Site::caller());
                self.arriving = Some((peer, host.start_recv(call, peer, ACK_TAG)));
            }
            let Some((peer, receive)) = self.arriving.take_if(|(_, request)| request.test()) else {
                return Ok(());
            };
            match host_messages::read(receive, peer)? {
                Ack::Collectives(count) => self.collectives.on_ack(peer, count),
                Ack::Transfers(message) => self.transfers.on_ack(peer, message),
            }
        }
    }

    /// A rank whose acknowledgement has arrived, or which has exited without sending one.
    fn find_sender(&self, host: &Communicator) -> Option<usize> {
        let mut unacked = self.collectives.unacked_peers().chain(self.transfers.unacked_peers());
        let arrived = host.try_probe(ANY_SOURCE, ACK_TAG).ok()?.map(|status| status.source);
        arrived.or_else(|| unacked.find(|&peer| host.group().members[peer].has_exited()))
    }
}
