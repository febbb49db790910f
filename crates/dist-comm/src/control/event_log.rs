//! The events that this process has seen.
//!
//! Recent events are kept to replay to new neighbours, and a much longer history of event keys to
//! drop duplicates. If keys expired first, a replayed event would look new and be gossiped again,
//! without end.
//!
//! A rank may call `shrink` any time after the others. So the latest of their messages are also *pinned*,
//! for as long as the communicator is open.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use super::event::{Event, EventKey};
use crate::types::{ContextId, ProcessId};
use crate::util::{BoundedMap, IdMap, lock};

const KEYS_PER_EVENT: usize = 16;

/// How many of the recent events are about each communicator. Any thread may read it.
#[derive(Default)]
pub(super) struct Subjects(Mutex<IdMap<ContextId, usize>>);

impl Subjects {
    pub(super) fn contains(&self, context: ContextId) -> bool {
        lock(&self.0).contains_key(&context)
    }

    fn add(&self, context: ContextId) {
        *lock(&self.0).entry(context).or_default() += 1;
    }

    fn remove(&self, context: ContextId) {
        match lock(&self.0).entry(context) {
            Entry::Occupied(count) if *count.get() == 1 => _ = count.remove(),
            entry => _ = entry.and_modify(|count| *count -= 1),
        }
    }
}

pub(super) struct EventLog {
    subjects: Arc<Subjects>,
    keys: BoundedMap<EventKey, ()>,
    /// Oldest first.
    recent: VecDeque<Event>,
    pinned: IdMap<ContextId, IdMap<EventKey, Event>>,
    capacity: usize,
    /// How many events have ever been recorded.
    recorded: usize,
    /// The value of `recorded` when each peer of a spawn or a grow was added. Earlier events do not concern that
    /// peer, and are not replayed to it.
    added_at: IdMap<ProcessId, usize>,
}

impl EventLog {
    pub(super) fn new(processes: usize, subjects: Arc<Subjects>) -> Self {
        let (keys, (recent, pinned, added_at)) = (BoundedMap::new(0), Default::default());
        let mut log = Self { subjects, keys, recent, pinned, capacity: 0, recorded: 0, added_at };
        log.reserve(processes);
        log
    }

    /// Makes room for an exit of each process, and for the messages of a few shrinks.
    pub(super) fn reserve(&mut self, processes: usize) {
        self.capacity = self.capacity.max(8 * processes + 1024);
        self.keys.grow_to(KEYS_PER_EVENT * self.capacity);
    }

    pub(super) fn add_peer(&mut self, peer: ProcessId) {
        self.added_at.insert(peer, self.recorded);
    }

    pub(super) fn remove_peer(&mut self, peer: ProcessId) {
        self.added_at.remove(&peer);
    }

    /// Returns whether the event is new. A duplicate is not recorded.
    pub(super) fn record(&mut self, event: &Event) -> bool {
        let is_new = self.keys.insert(event.key(), ());
        if is_new {
            let expired =
                self.recent.drain(..(self.recent.len() + 1).saturating_sub(self.capacity));
            expired.filter_map(|old| old.subject()).for_each(|old| self.subjects.remove(old));
            if let Some(context) = event.subject() {
                self.subjects.add(context);
            }
            if let Some((context, key)) = event.subject().zip(event.shrink_key()) {
                self.pinned.entry(context).or_default().insert(key, event.clone());
            }
            self.recent.push_back(event.clone());
            self.recorded += 1;
        }
        is_new
    }

    /// Whether an event with the same key has been recorded.
    pub(super) fn contains(&self, event: &Event) -> bool {
        self.keys.contains(&event.key())
    }

    pub(super) fn select(&self, is_wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        self.recent.iter().filter(|event| is_wanted(event)).cloned().collect()
    }

    /// The recent and the pinned events about a communicator. Some are there twice.
    pub(super) fn about(&self, context: ContextId) -> Vec<Event> {
        let mut events = self.select(|event| event.subject() == Some(context));
        events.extend(self.pinned.get(&context).into_iter().flat_map(IdMap::values).cloned());
        events
    }

    pub(super) fn pinned_contexts(&self) -> Vec<ContextId> {
        self.pinned.keys().copied().collect()
    }

    pub(super) fn unpin(&mut self, context: ContextId) {
        self.pinned.remove(&context);
    }

    /// The events to send to a new neighbour, which may have missed them while the overlay had a
    /// gap.
    pub(super) fn replay_for(&self, peer: ProcessId) -> impl Iterator<Item = &Event> {
        let since = self.recorded - self.added_at.get(&peer).unwrap_or(&0);
        let recent = self.recent.iter().skip(self.recent.len().saturating_sub(since));
        recent.chain(self.pinned.values().flat_map(IdMap::values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Cause, ExitReason};

    #[test]
    fn a_communicator_is_a_subject_while_an_event_about_it_is_kept() {
        let (subjects, context) = (Arc::<Subjects>::default(), ContextId(1));
        let mut log = EventLog::new(2, Arc::clone(&subjects));
        for id in 0..2 {
            log.record(&Event::Failed(
                context,
                Cause::Withdrew(ProcessId(id), String::new(), None),
            ));
        }
        for number in 0..log.capacity as u64 {
            assert!(subjects.contains(context) && !subjects.contains(ContextId(2)));
            log.record(&Event::Exited(ProcessId(number), ExitReason::Left));
        }
        assert!(!subjects.contains(context));
        assert_eq!(log.about(context).len(), 2, "a shrink needs them however old they are");
        log.unpin(context);
        assert!(log.about(context).is_empty());
    }

    #[test]
    fn replayed_events_are_duplicates_and_a_spawned_peer_gets_none_from_before_it() {
        let event = |number| Event::Exited(ProcessId(number), ExitReason::Left);
        let (mut small, mut large) =
            (EventLog::new(2, Arc::default()), EventLog::new(200, Arc::default()));
        for number in 0..5000 {
            assert!(small.record(&event(number)) && large.record(&event(number)));
        }
        assert_eq!(small.replay_for(ProcessId(0)).count(), 1040);
        assert!(large.replay_for(ProcessId(0)).all(|old| !small.record(old)));

        small.add_peer(ProcessId(7));
        small.record(&event(5000));
        assert!(small.replay_for(ProcessId(7)).map(Event::key).eq([event(5000).key()]));
    }
}
