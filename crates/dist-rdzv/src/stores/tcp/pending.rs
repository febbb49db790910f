//! The server's *pending* clients: those that have not finished the access handshake, and so may be
//! strangers. Decides how many may hold a descriptor, and which must give one up.
//!
//! Owns no socket and reads no clock. The server shares its process's descriptors with a rank or a
//! supervisor, so strangers must never be able to take them all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::sessions::ClientId;

/// How long a new connection has to finish the handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The most pending clients, however many files the process may open.
const MAX_PENDING: u64 = 4096;
/// How long a client that has sent nothing keeps its place when there are too many. Ours send as
/// soon as they have connected, and dial again if they are cut off.
const SILENT_GRACE: Duration = Duration::from_millis(50);
/// The same for a client that has begun the handshake, which takes it a further round trip.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(1);

struct Pending {
    accepted: Instant,
    grace: Duration,
}

/// Ids grow, so the map has the oldest client first.
#[derive(Default)]
pub(super) struct PendingClients(BTreeMap<ClientId, Pending>);

impl PendingClients {
    pub fn insert(&mut self, id: ClientId, now: Instant) {
        self.0.insert(id, Pending { accepted: now, grace: SILENT_GRACE });
    }

    pub fn heard_from(&mut self, id: ClientId) {
        self.0.entry(id).and_modify(|client| client.grace = HANDSHAKE_GRACE);
    }

    /// Returns whether the client was pending.
    pub fn remove(&mut self, id: ClientId) -> bool {
        self.0.remove(&id).is_some()
    }

    /// The client whose time for the handshake ends first, and when.
    pub fn next_deadline(&self) -> Option<(ClientId, Instant)> {
        self.0.first_key_value().map(|(&id, client)| (id, client.accepted + HANDSHAKE_TIMEOUT))
    }

    /// Whether they hold more than an eighth of the `open_files` that the process may have.
    pub fn is_over_limit(&self, open_files: Option<u64>) -> bool {
        self.0.len() as u64 > open_files.map_or(MAX_PENDING, |most| MAX_PENDING.min(most / 8))
    }

    /// The oldest client that has used up its grace.
    pub fn stalled(&self, now: Instant) -> Option<ClientId> {
        self.0.iter().find(|(_, client)| client.accepted + client.grace <= now).map(|(&id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_client_gives_way_before_an_older_one_that_has_spoken() {
        let (mut pending, start) = (PendingClients::default(), Instant::now());
        (1..=9).for_each(|id| pending.insert(id, start));
        pending.heard_from(1);
        assert!(pending.is_over_limit(Some(64)) && !pending.is_over_limit(None));
        let stalled = [Duration::ZERO, SILENT_GRACE, HANDSHAKE_GRACE];
        assert_eq!(stalled.map(|after| pending.stalled(start + after)), [None, Some(2), Some(1)]);
    }
}
