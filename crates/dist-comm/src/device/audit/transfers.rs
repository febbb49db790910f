//! Pairs each send with its receive. Both ends send the other a note, so both learn the verdict.
//!
//! The two must also come between the same collectives, since a GPU runs a communicator's calls in
//! order and neither could go on.

use std::collections::{BTreeMap, VecDeque};
use std::panic::Location;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::api::{ANY_SOURCE, Communicator, Request};
use crate::device::post;
use crate::types::{Call, CallDescription, Cause, ElementType, Kind};

/// How often to look for notes that no call of this rank's is waiting for.
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// One end of a transfer.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Note {
    pub is_send: bool,
    element: u64,
    count: usize,
    collectives_before: u64,
    place: String,
}

#[derive(Default)]
pub(super) struct Audit {
    collectives: u64,
    /// Only the peers with which something is open.
    peers: BTreeMap<usize, Pairing>,
    looked_at: Option<Instant>,
}

/// Queues are indexed by whether this rank is the sender.
#[derive(Default)]
struct Pairing {
    ours: [VecDeque<(u64, Call, Note)>; 2],
    theirs: [VecDeque<Note>; 2],
    unsent: Vec<Note>,
    listening: Option<Request<Vec<u8>>>,
}

impl Note {
    pub(crate) fn new(is_send: bool, element: ElementType, count: usize) -> Self {
        let element = element.encode();
        Self { is_send, element, count, collectives_before: 0, place: String::new() }
    }

    /// Whether `other` describes the same data.
    pub(crate) fn fits(&self, other: &Self) -> bool {
        (self.element, self.count, self.collectives_before)
            == (other.element, other.count, other.collectives_before)
    }

    fn claim(&self, rank: usize, peer: usize) -> CallDescription {
        let data = ElementType::decode(self.element).describe(self.count);
        let (verb, way) = if self.is_send { ("send", "to") } else { ("recv", "from") };
        let before = self.collectives_before;
        CallDescription {
            rank,
            action: format!("called {verb}({data}, {way} rank {peer}) after {before} collectives"),
            location: Some(self.place.clone()),
            call: None,
        }
    }
}

impl Audit {
    pub(super) fn count_collective(&mut self) {
        self.collectives += 1;
    }

    pub(super) fn add(&mut self, ticket: u64, call: Call, notes: Vec<(usize, Note)>) {
        for (peer, note) in notes {
            let note =
                Note { collectives_before: self.collectives, place: call.location(), ..note };
            let pairing = self.peers.entry(peer).or_default();
            pairing.unsent.push(note.clone());
            pairing.ours[usize::from(note.is_send)].push_back((ticket, call, note));
        }
    }

    pub(super) fn oldest(&self) -> Option<u64> {
        self.peers.values().filter_map(|pairing| Some(pairing.oldest()?.0)).min()
    }

    pub(super) fn advance(&mut self, host: &Communicator) {
        if let Some(peer) = self.look_for_stray_notes(host) {
            let call = Call::unnumbered(Kind::Recv, Location::caller());
            let listen = || host.start_recv(call, peer, post::NOTES);
            self.peers.entry(peer).or_default().listening.get_or_insert_with(listen);
        }
        for (&peer, pairing) in &mut self.peers {
            if !pairing.unsent.is_empty() {
                post::send(host, peer, post::NOTES, &std::mem::take(&mut pairing.unsent));
            }
            if let Err(cause) = pairing.advance(host, peer, self.collectives) {
                host.comm().fail(cause);
            }
        }
        self.peers.retain(|_, pairing| !pairing.is_idle());
    }

    fn look_for_stray_notes(&mut self, host: &Communicator) -> Option<usize> {
        if host.size() == 1 || self.looked_at.is_some_and(|at| at.elapsed() < LOOK_EVERY) {
            return None;
        }
        self.looked_at = Some(Instant::now());
        Some(host.try_probe(ANY_SOURCE, post::NOTES).ok()??.source)
    }
}

impl Pairing {
    fn oldest(&self) -> Option<(u64, Call)> {
        let fronts = self.ours.iter().filter_map(VecDeque::front);
        fronts.map(|(ticket, call, _)| (*ticket, *call)).min_by_key(|(ticket, _)| *ticket)
    }

    fn is_idle(&self) -> bool {
        self.oldest().is_none()
            && self.listening.is_none()
            && self.theirs.iter().all(VecDeque::is_empty)
    }

    fn advance(&mut self, host: &Communicator, peer: usize, collectives: u64) -> Result<(), Cause> {
        loop {
            self.compare(host.rank(), peer, collectives)?;
            if let (None, Some((_, call))) = (&self.listening, self.oldest()) {
                self.listening = Some(host.start_recv(call, peer, post::NOTES));
            }
            let Some(heard) = self.listening.take_if(|request| request.test()) else {
                return Ok(());
            };
            for note in post::read::<Vec<Note>>(heard, peer)? {
                self.theirs[usize::from(!note.is_send)].push_back(note);
            }
        }
    }

    fn compare(&mut self, rank: usize, peer: usize, collectives: u64) -> Result<(), Cause> {
        let mismatch =
            |ours, theirs: &Note| Err(Cause::Mismatch(Box::new([ours, theirs.claim(peer, rank)])));
        for (ours, theirs) in self.ours.iter_mut().zip(&mut self.theirs) {
            while let Some(their) = theirs.front() {
                match ours.front() {
                    Some((_, _, our)) if our.fits(their) => (ours.pop_front(), theirs.pop_front()),
                    Some((_, _, our)) => return mismatch(our.claim(rank, peer), their),
                    None if their.collectives_before < collectives => {
                        let action = "went on to the next collective without matching it".into();
                        return mismatch(
                            CallDescription { rank, action, location: None, call: None },
                            their,
                        );
                    }
                    None => break,
                };
            }
        }
        Ok(())
    }
}
