//! The clients that are blocked in a wait or a barrier. A wait is answered when its keys are set,
//! and fails early when a rank that it depends on has exited or disconnected. A joining rank's is
//! *interrupted* when its rank may have been started twice, so that it looks without having to poll.

use std::collections::BTreeSet;

use super::{ClientId, Sessions};
use crate::reserved;
use crate::stores::counter_sum;
use crate::stores::tcp::database::Refused;
use crate::stores::tcp::wire;

/// What a blocked client waits for. It watches one key at a time: the last of `keys`.
pub(super) struct Wait {
    pub keys: Vec<Vec<u8>>,
    /// For a barrier: the count that the key must reach.
    pub count: Option<i64>,
}

impl Sessions {
    pub(super) fn begin_wait(&mut self, id: ClientId, wait: Wait) -> Result<(), Refused> {
        if self.is_waiting(id) {
            return Err(Refused("the client is already waiting"));
        }
        self.advance(id, wait);
        Ok(())
    }

    /// Answers a wait if it can, or else registers the client as a watcher of the next missing key.
    fn advance(&mut self, id: ClientId, mut wait: Wait) {
        let database = &self.database;
        let is_ready = |key: &mut Vec<u8>| match wait.count {
            None => database.has(key),
            Some(count) => counter_sum(database.get(key), 0).is_some_and(|sum| sum >= count),
        };
        while wait.keys.pop_if(is_ready).is_some() {}
        let reply = match wait.keys.last() {
            None => vec![wire::READY],
            Some(key) => match self.interruption(id, key).or_else(|| self.failure_reply(key)) {
                Some(reply) => reply,
                None => {
                    self.watchers.entry(key.clone()).or_default().push(id);
                    return self.session(id).wait = Some(wait);
                }
            },
        };
        self.session(id).output.extend(reply);
        self.woken.push(id);
    }

    /// Interrupts the other ranks that must know that the client `setter` has set `key`.
    pub(super) fn interrupt_for(&mut self, setter: ClientId, key: &[u8]) {
        let contested = reserved::claimed_rank(key).filter(|rank| self.ranks.get(rank) > Some(&1));
        if contested.is_none() && !reserved::is_duplicate_notice(key) {
            return;
        }
        let mut awaited = BTreeSet::new();
        for (_, session) in self.sessions.iter_mut().filter(|&(&id, _)| id != setter) {
            if session.rank.is_some() && (contested.is_none() || session.rank == contested) {
                session.is_interrupted = true;
                awaited.extend(session.wait.as_ref().and_then(|wait| wait.keys.last().cloned()));
            }
        }
        awaited.iter().for_each(|key| self.wake(key));
    }

    /// The reply to an interrupted client that waits for `key`. Only the generation handshake expects
    /// one, and it waits for no key of a round.
    fn interruption(&mut self, id: ClientId, key: &[u8]) -> Option<Vec<u8>> {
        let is_due = reserved::round_owner(key).is_none()
            && std::mem::take(&mut self.session(id).is_interrupted);
        is_due.then(|| vec![wire::INTERRUPTED])
    }

    /// The reply that fails a joining rank's wait for `key`, if the join can no longer succeed.
    fn failure_reply(&self, key: &[u8]) -> Option<Vec<u8>> {
        if key.starts_with(reserved::JOIN.as_bytes())
            && self.database.has(reserved::EXITED.as_bytes())
        {
            return Some(vec![wire::RANK_EXITED]);
        }
        // A rank keeps one connection from the handshake through the last round. So if the rank
        // that owns this key was connected and no longer is, it will never set the key.
        let gone = reserved::round_owner(key).filter(|owner| self.ranks.get(owner) == Some(&0))?;
        Some([&[wire::RANK_DISCONNECTED][..], &(gone as u32).to_le_bytes()].concat())
    }

    pub(super) fn wake(&mut self, key: &[u8]) {
        let watchers = if key == reserved::EXITED.as_bytes() {
            self.watchers.drain().flat_map(|(_, watchers)| watchers).collect()
        } else {
            self.watchers.remove(key).unwrap_or_default()
        };
        for id in watchers {
            if let Some(wait) = self.session(id).wait.take() {
                self.advance(id, wait);
            }
        }
    }

    pub(super) fn cancel_wait(&mut self, id: ClientId) {
        if let Some(wait) = self.session(id).wait.take()
            && let Some(key) = wait.keys.last()
            && let Some(watchers) = self.watchers.get_mut(key)
        {
            watchers.retain(|&watcher| watcher != id);
            if watchers.is_empty() {
                self.watchers.remove(key);
            }
        }
    }
}
