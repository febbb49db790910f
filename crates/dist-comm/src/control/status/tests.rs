//! The search for deadlocks, on services that exchange messages in memory under a virtual clock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use proptest::prelude::*;

use super::graph::{Certainty, Processes, WaitGraph};
use super::*;
use crate::link::MatchCounts;
use crate::progress::TICK;
use crate::types::ContextId;
use crate::util::digest;

const WORLD: ContextId = ContextId(1);
const SECOND: Duration = Duration::from_secs(1);

fn id(rank: usize) -> ProcessId {
    ProcessId(digest(&rank.to_le_bytes()))
}

fn from(rank: usize) -> Need {
    Need::Sender(id(rank))
}

/// A rank with one thread, which waits for all but `spare` of `needs`, or runs if there are none.
fn status(rank: usize, size: usize, needs: &[Need], spare: usize) -> Status {
    let comm = CommStatus {
        has_timed_shrink: false,
        context: WORLD,
        rank,
        size,
        is_open: true,
        has_failed: false,
        has_deadline: false,
        entered: u64::from(needs.contains(&Need::Collective(1))),
        shrinks: 0,
        meetings: None,
        last_finished: None,
    };
    let operations = needs.iter().cloned().map(|need| {
        let (call, location) = (format!("{need:?}"), "main.rs:1".to_owned());
        Operation { context: WORLD, need, count: 1, has_deadline: false, call, location }
    });
    let wait = Wait { waiter: Waiter::Thread, operations: operations.collect(), spare };
    let waits = Vec::from_iter((!needs.is_empty()).then_some(wait));
    let census =
        Census { address_space: rank as u64, threads: 1, waiting: waits.len(), version: 1 };
    Status {
        comms: vec![comm],
        waits,
        census: Some(census),
        traffic: Some(Vec::new()),
        ..Status::default()
    }
}

#[derive(Default)]
struct Process {
    status: RefCell<Status>,
    /// If set, it makes a call between any two looks at it that see a wait.
    is_restless: Cell<bool>,
    deadlock: RefCell<Option<Deadlock>>,
    likely: RefCell<Option<Arc<str>>>,
    warnings: Cell<usize>,
}

impl Inspect for Process {
    fn status(&self, detail: Detail) -> Status {
        let mut status = self.status.borrow_mut();
        status
            .census
            .iter_mut()
            .for_each(|census| census.version += u64::from(self.is_restless.get()));
        Status {
            traffic: status.traffic.clone().filter(|_| detail == Detail::Traffic),
            ..status.clone()
        }
    }

    fn stall(&self) -> Option<Stall> {
        let status = self.status.borrow();
        let may_be_certain = status.census.is_some_and(|it| it.threads == it.waiting);
        (!status.waits.is_empty()).then_some(Stall { version: 0, may_be_certain })
    }

    fn on_deadlock(&self, deadlock: &Deadlock) {
        self.deadlock.replace(Some(deadlock.clone()));
        self.status.borrow_mut().comms[0].has_failed = true;
    }

    fn on_likely_deadlock(&self, waits: &Arc<str>) {
        self.likely.replace(Some(Arc::clone(waits)));
    }

    fn warn(&self, _: &str) {
        self.warnings.set(self.warnings.get() + 1);
    }

    fn on_post_mortem(&self, _: String) {}
}

/// Each rank's neighbours are at distances 1, 4, 16, ... and a token is a rank.
struct Job {
    members: Members,
    ranks: Vec<(StatusService, Process)>,
    now: Duration,
    queries: usize,
    is_cut: bool,
}

impl Job {
    fn new(size: usize, needs: impl Fn(usize) -> Vec<Need>) -> Self {
        let member = |rank| {
            (id(rank), Arc::new(Member { id: id(rank), world_rank: rank, ..Member::default() }))
        };
        let rank = |rank| {
            let status = RefCell::new(status(rank, size, &needs(rank), 0));
            (StatusService::new(id(rank)), Process { status, ..Process::default() })
        };
        let (members, ranks) = ((0..size).map(member).collect(), (0..size).map(rank).collect());
        Self { members, ranks, now: Duration::ZERO, queries: 0, is_cut: false }
    }

    fn cycle(size: usize) -> Self {
        Self::new(size, |rank| vec![from((rank + 1) % size)])
    }

    fn status(&mut self, rank: usize) -> &mut Status {
        self.ranks[rank].1.status.get_mut()
    }

    /// All ranks take their turns before any message arrives, which is the worst case for a herd.
    fn run(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f64(TICK) as usize {
            self.now += TICK;
            let mut queue = VecDeque::from_iter((0..self.ranks.len()).map(|rank| (rank, None)));
            while let Some((rank, message)) = queue.pop_front() {
                let sent = self.turn(rank, message).into_iter().filter(|_| !self.is_cut);
                queue.extend(sent.map(|(to, bytes)| (to, Some((rank, bytes)))));
            }
        }
    }

    fn turn(&mut self, rank: usize, message: Option<(usize, Vec<u8>)>) -> Vec<(usize, Vec<u8>)> {
        let (size, members) = (self.ranks.len(), &self.members);
        let (service, process) = &mut self.ranks[rank];
        let mut context = Context {
            now: self.now,
            me: &members[&id(rank)],
            members,
            process,
            outputs: Vec::new(),
        };
        if let Some((sender, bytes)) = message {
            service.on_message(postcard::from_bytes(&bytes).unwrap(), Token(sender), &mut context);
        }
        service.poll(&mut context);
        let distances = (0..8).map(|power| 1 << (2 * power)).filter(|&distance| distance < size);
        let neighbours = distances.flat_map(|it| [(rank + it) % size, (rank + size - it) % size]);
        let mut sent = Vec::new();
        for output in context.outputs {
            match output {
                Output::Send(message, Token(to)) => {
                    sent.push((to, postcard::to_stdvec(&message).unwrap()))
                }
                Output::Broadcast(message, except) => {
                    let is_query = matches!(message.0, Message::Flood { news: News::Query(_), .. });
                    self.queries += usize::from(is_query && except.is_none());
                    let bytes = postcard::to_stdvec(&message).unwrap();
                    sent.extend(
                        neighbours
                            .clone()
                            .filter(|&to| Some(Token(to)) != except)
                            .map(|to| (to, bytes.clone())),
                    );
                }
                Output::Answer(..) | Output::Wake => {}
            }
        }
        sent
    }

    /// How many ranks have been told that they are stuck.
    fn stuck(&self) -> usize {
        let is_told = |(rank, (_, process)): &(usize, &(_, Process))| {
            process.deadlock.borrow().as_ref().is_some_and(|it| it.stuck.contains(&id(*rank)))
        };
        self.ranks.iter().enumerate().filter(is_told).count()
    }

    fn warnings(&self) -> usize {
        self.ranks.iter().map(|(_, process)| process.warnings.get()).sum()
    }
}

#[test]
fn a_cycle_of_any_size_is_found_within_five_seconds_by_a_few_queries() {
    for size in [1, 2, 3, 64, 1024] {
        let mut job = Job::cycle(size);
        job.run(5 * SECOND);
        assert_eq!(job.stuck(), size);
        assert!(job.queries <= 16, "{} queries among {size} ranks", job.queries);
        let report = job.ranks[0].1.deadlock.take().unwrap().report;
        assert!(report.len() < 4096, "{report}");
    }
}

#[test]
fn ranks_that_wait_for_one_that_computes_soon_ask_only_once_a_minute() {
    let mut job = Job::new(128, |rank| Vec::from_iter((rank > 0).then_some(Need::Collective(1))));
    job.run(30 * SECOND);
    let early = std::mem::take(&mut job.queries);
    job.run(600 * SECOND);
    assert!(early <= 12 && job.queries <= 40, "{early} queries, then {}", job.queries);
    assert_eq!((job.stuck(), job.warnings()), (0, 0));

    *job.status(0) = status(0, 128, &[from(5)], 0);
    job.run(5 * SECOND);
    assert_eq!(job.stuck(), 128);
}

#[test]
fn a_message_on_a_slow_link_is_no_deadlock_until_it_has_arrived() {
    let one = MatchCounts { envelopes: 1, cts: 0 };
    let traffic = |peer, sent, received| {
        Some(vec![Traffic { context: WORLD, peer: id(peer), sent, received }])
    };
    for need in
        [from(1), Need::AnySender { first: 0, end: 2, gone: Vec::new() }, Need::Receiver(id(1))]
    {
        let mut job = Job::new(2, |rank| vec![if rank == 0 { need.clone() } else { from(0) }]);
        job.status(1).traffic = traffic(0, one, MatchCounts::default());
        job.run(100 * SECOND);
        assert_eq!((job.stuck(), job.warnings()), (0, 0));

        job.status(0).traffic = traffic(1, MatchCounts::default(), one);
        job.run(5 * SECOND);
        assert_eq!(job.stuck(), 2);
    }
}

#[test]
fn waits_that_never_hold_together_are_no_deadlock() {
    let mut job = Job::cycle(3);
    job.ranks[1].1.is_restless.set(true);
    job.run(15 * SECOND);
    assert!(job.queries > 0);
    assert_eq!(job.stuck(), 0);
}

#[test]
fn lost_messages_only_delay_the_error() {
    let mut job = Job::cycle(4);
    job.is_cut = true;
    job.run(30 * SECOND);
    assert_eq!((job.stuck(), job.warnings()), (0, 0));
    job.is_cut = false;
    job.run(65 * SECOND);
    assert_eq!(job.stuck(), 4);
}

#[test]
fn a_further_thread_makes_it_one_warning_until_that_thread_ends() {
    let mut job = Job::cycle(8);
    job.status(3).census.as_mut().unwrap().threads = 2;
    job.run(19 * SECOND);
    assert_eq!(job.warnings(), 0);
    job.run(5 * SECOND);
    assert_eq!(job.warnings(), 1);
    job.run(300 * SECOND);
    assert_eq!((job.stuck(), job.warnings()), (0, 1));

    job.status(3).census.as_mut().unwrap().threads = 1;
    job.run(5 * SECOND);
    assert_eq!(job.stuck(), 8);
}

#[test]
fn a_cycle_with_deadlines_is_soon_known_to_its_ranks_and_then_warned_of() {
    let mut job = Job::new(4, |rank| Vec::from_iter((rank < 3).then(|| from((rank + 1) % 3))));
    (0..3).for_each(|rank| job.status(rank).waits[0].operations[0].has_deadline = true);
    job.run(3 * SECOND);
    let knows = |(_, process): &(_, Process)| process.likely.borrow().is_some();
    assert_eq!(Vec::from_iter(job.ranks.iter().map(knows)), [true, true, true, false]);
    assert_eq!(job.warnings(), 0);
    job.run(25 * SECOND);
    assert_eq!((job.stuck(), job.warnings()), (0, 1));
}

#[test]
fn ranks_of_one_process_are_stuck_only_together() {
    for (third, stuck) in [(from(0), 3), (from(3), 0)] {
        let needs = [vec![from(1)], vec![from(0)], vec![third], Vec::new()];
        let mut job = Job::new(4, |rank| needs[rank].clone());
        for rank in 0..3 {
            job.status(rank).census =
                Some(Census { address_space: 9, threads: 3, waiting: 1, version: 1 });
        }
        job.run(25 * SECOND);
        assert_eq!(job.stuck(), stuck);
    }
}

#[test]
fn an_answer_for_a_tool_is_cut_to_fit_and_names_who_holds_up_a_chain() {
    let mut job = Job::new(2000, |rank| Vec::from_iter(rank.checked_sub(1).map(from)));
    let statuses = Statuses::from_iter((0..2000).map(|rank| (id(rank), job.status(rank).clone())));
    let answer = job_status::answer(World::new(&job.members[&id(0)], &job.members, &statuses));
    let world: serde_json::Value = serde_json::from_str(&answer.json).unwrap();
    assert_eq!(world["most_awaited"], serde_json::json!({ "rank": 0, "by": 1999 }));
    assert!(answer.json.len() <= 160 << 10 && world["is_truncated"] == true);
}

proptest! {
    /// The model frees, over and over, each rank whose wait the free ones could end.
    #[test]
    fn the_graph_agrees_with_a_plain_model(
        ranks in prop::collection::vec((prop::collection::vec(0..8usize, 0..4), 0..3usize), 1..7),
    ) {
        let size = ranks.len();
        let need = |&choice: &usize| match choice {
            6 => Need::Collective(1),
            7 => Need::AnySender { first: 0, end: size, gone: Vec::new() },
            peer => from(peer % size),
        };
        let statuses = Statuses::from_iter(ranks.iter().enumerate().map(|(rank, (choices, spare))| {
            (id(rank), status(rank, size, &Vec::from_iter(choices.iter().map(need)), *spare))
        }));
        let mut is_free = Vec::from_iter(ranks.iter().map(|(choices, _)| choices.is_empty()));
        for rank in (0..size).cycle().take(size * size) {
            let is_blocked = |&&choice: &&usize| match choice {
                6 => (0..size).any(|other| !is_free[other] && !ranks[other].0.contains(&6)),
                7 => !is_free.contains(&true),
                peer => !is_free[peer % size],
            };
            let blocked = ranks[rank].0.iter().filter(is_blocked).count();
            is_free[rank] |= blocked <= ranks[rank].1;
        }
        let graph = WaitGraph::new(&statuses);
        let expected = Processes::from_iter((0..size).filter(|&rank| !is_free[rank]).map(id));
        prop_assert_eq!(graph.stuck(graph.wholly_waiting(None), Certainty::Certain), expected);
    }
}

#[test]
fn a_deadline_on_any_ranks_shrink_ends_it_for_all() {
    for is_timed in [false, true] {
        let mut job =
            Job::new(3, |rank| [vec![Need::Shrink(1)], vec![from(0)], vec![]][rank].clone());
        let other = CommStatus { context: ContextId(2), ..job.status(0).comms[0].clone() };
        (0..2).for_each(|rank| job.status(rank).comms.push(other.clone()));
        job.status(0).comms[0].shrinks = 1;
        job.status(1).waits[0].operations[0].context = other.context;
        job.status(2).comms[0].has_timed_shrink = is_timed;
        job.run(5 * SECOND);
        assert_eq!(job.ranks[0].1.deadlock.borrow().is_none(), is_timed);
    }
}
