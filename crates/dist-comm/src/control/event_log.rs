//! The facts that this process has learnt: which are old news, and which to tell a new neighbour.
//!
//! Topics are remembered far longer than facts are kept. A fact that a neighbour still keeps is then
//! never taken for news, which would send it, and all that it pushed out, round the job for ever.

use std::collections::VecDeque;

use super::event::{Event, Topic};
use crate::types::ProcessId;
use crate::util::{BoundedMap, IdMap};

/// How many more topics are remembered than facts are kept.
const MEMORY: usize = 16;

pub(super) struct EventLog {
    topics: BoundedMap<Topic, ()>,
    /// The latest facts, oldest first.
    kept: VecDeque<Event>,
    room: usize,
    learnt: usize,
    /// How many facts had been learnt when each guest came. Those are none of its business.
    arrivals: IdMap<ProcessId, usize>,
}

impl EventLog {
    pub(super) fn new(processes: usize) -> Self {
        let (topics, kept, arrivals) = (BoundedMap::new(0), VecDeque::new(), IdMap::default());
        let mut ledger = Self { topics, kept, room: 0, learnt: 0, arrivals };
        ledger.make_room(processes);
        ledger
    }

    /// For a departure of each process, and the notes of a few elections.
    pub(super) fn make_room(&mut self, processes: usize) {
        self.room = self.room.max(8 * processes + 1024);
        self.topics.grow_to(MEMORY * self.room);
    }

    pub(super) fn add_guest(&mut self, guest: ProcessId) {
        self.arrivals.insert(guest, self.learnt);
    }

    pub(super) fn remove_guest(&mut self, guest: ProcessId) {
        self.arrivals.remove(&guest);
    }

    /// Returns whether it is news.
    pub(super) fn record(&mut self, fact: &Event) -> bool {
        let is_news = self.topics.insert(fact.topic(), ());
        if is_news {
            self.kept.drain(..(self.kept.len() + 1).saturating_sub(self.room));
            self.kept.push_back(fact.clone());
            self.learnt += 1;
        }
        is_news
    }

    /// Whether a fact on the same topic has been learnt.
    pub(super) fn knows(&self, fact: &Event) -> bool {
        self.topics.contains(&fact.topic())
    }

    pub(super) fn select(&self, is_wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        self.kept.iter().filter(|fact| is_wanted(fact)).cloned().collect()
    }

    /// What a new neighbour may have missed while the ring was broken.
    pub(super) fn news_for(&self, peer: ProcessId) -> impl Iterator<Item = &Event> {
        let since = self.learnt - self.arrivals.get(&peer).unwrap_or(&0);
        self.kept.iter().skip(self.kept.len().saturating_sub(since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::ExitReason;

    #[test]
    fn a_replay_is_no_news_and_a_guest_hears_nothing_older_than_itself() {
        let fact = |number| Event::Exited(ProcessId(number), ExitReason::Left);
        let (mut small, mut large) = (EventLog::new(2), EventLog::new(200));
        for number in 0..5000 {
            assert!(small.record(&fact(number)) && large.record(&fact(number)));
        }
        assert_eq!(small.news_for(ProcessId(0)).count(), 1040);
        assert!(large.news_for(ProcessId(0)).all(|old| !small.record(old)));

        small.add_guest(ProcessId(7));
        small.record(&fact(5000));
        assert!(small.news_for(ProcessId(7)).map(Event::topic).eq([fact(5000).topic()]));
    }
}
