//! Learns over the host that the other ranks ran a call to its end, with no abort.
//!
//! An aborted kernel of NCCL's skips its copy and still tells its peers that the data is there. Their
//! calls then end with no error, over stale bytes, perhaps before they hear of the failure. So a rank
//! vouches for what it has run, and a call is confirmed once every rank that had a hand in its result
//! has vouched.
//!
//! Nothing here blocks or has a deadline. Invariant: once all of a rank's calls are confirmed, it has
//! sent all that its peers need of it, and may leave.

mod collectives;
mod tickets;
mod transfers;

use std::panic::Location;

use serde::{Deserialize, Serialize};

use super::audit::Claimed;
use super::post;
use crate::api::{ANY_SOURCE, Communicator, Request};
use crate::types::{Call, Cause, Kind};

#[derive(Serialize, Deserialize)]
enum Voucher {
    Collectives(u64),
    Transfers(transfers::Word),
}

pub(super) struct Completion {
    collectives: collectives::Ledger,
    transfers: transfers::Ledger,
    /// With its sender.
    arriving: Option<(usize, Request<Vec<u8>>)>,
}

impl Completion {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self {
            collectives: collectives::Ledger::new(rank, size),
            transfers: transfers::Ledger::new(size),
            arriving: None,
        }
    }

    /// Tickets rise from call to call.
    pub(super) fn add(&mut self, ticket: u64, claimed: &Claimed) {
        match claimed {
            Claimed::Collective => self.collectives.add(ticket),
            Claimed::Transfers(notes) => {
                notes
                    .iter()
                    .for_each(|(peer, note)| self.transfers.add(ticket, *peer, note.is_send));
            }
        }
    }

    /// Vouches for the calls up to the ticket `ran`, and returns the last of them that is confirmed.
    ///
    /// It also vouches for sends that are known to have arrived. So the caller must have found, since
    /// it last called [`hear`](Self::hear), that nothing has failed here.
    pub(super) fn vouch(&mut self, host: &Communicator, ran: u64) -> u64 {
        let tell = |peer, voucher| post::send(host, peer, post::VOUCHERS, &voucher);
        let open = [
            self.collectives.advance(ran, |peer, count| tell(peer, Voucher::Collectives(count))),
            self.transfers.advance(ran, |peer, word| tell(peer, Voucher::Transfers(word))),
        ];
        open.into_iter().flatten().map(|oldest| oldest - 1).fold(ran, u64::min)
    }

    /// Lets go of the host's request.
    pub(super) fn stop(&mut self) {
        self.arriving = None;
    }

    /// Listens only where the answer is certain to come, since a receive that outlasted the operation
    /// timeout would blame a peer that is only waiting for another.
    pub(super) fn hear(&mut self, host: &Communicator) -> Result<(), Cause> {
        loop {
            if self.arriving.is_none() {
                let Some(peer) = self.find_sender(host) else { return Ok(()) };
                let call = Call::unnumbered(Kind::Recv, Location::caller());
                self.arriving = Some((peer, host.start_recv(call, peer, post::VOUCHERS)));
            }
            let Some((peer, heard)) = self.arriving.take_if(|(_, request)| request.test()) else {
                return Ok(());
            };
            match post::read(heard, peer)? {
                Voucher::Collectives(count) => self.collectives.hear(peer, count),
                Voucher::Transfers(word) => self.transfers.hear(peer, word),
            }
        }
    }

    /// A rank whose voucher has come, or that owes one and has gone.
    fn find_sender(&self, host: &Communicator) -> Option<usize> {
        let mut debtors = self.collectives.debtors().chain(self.transfers.debtors());
        let come = host.try_probe(ANY_SOURCE, post::VOUCHERS).ok()?.map(|status| status.source);
        come.or_else(|| debtors.find(|&peer| host.comm().group.members[peer].has_exited()))
    }
}
