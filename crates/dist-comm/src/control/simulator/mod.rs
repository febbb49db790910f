//! A deterministic simulator. It runs the real agents of 2 to 16 ranks on one thread, with a virtual clock
//! and network, and strikes them with faults. In half of the runs some ranks are newcomers.
//! Everything follows from a seed, so a run replays exactly.
//!
//! | File | Job |
//! |---|---|
//! | `faults` | Draws the plan of a run |
//! | `network` | The virtual TCP |
//! | `process`, `links`, `program`, `growing` | What stands in for the rest of a rank |
//! | `checks` | The promises |

mod checks;
mod faults;
mod growing;
mod links;
mod network;
mod process;
mod program;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::types::{ContextId, Member, ProcessId};
use faults::{Effect, Fault, Kind, Plan};
use growing::TicketOffice;
use network::{Action, Net, address_of};
use program::{Milestone, Rank};

const PEER_TIMEOUT: Duration = Duration::from_secs(3);
const HEARTBEAT: Duration = Duration::from_millis(600);
/// How long the program computes between two barriers.
const STEP: Duration = Duration::from_millis(400);
/// A rank that has not ended by then hangs.
const HORIZON: Duration = Duration::from_secs(200);

/// Who takes part. The newcomers' hosts come after those of the first members.
struct Roster {
    ids: Vec<ProcessId>,
    first_members: usize,
    ticket: TicketOffice,
}

impl Roster {
    /// Each process has its own copy of a member.
    fn members(&self, hosts: impl Iterator<Item = usize>) -> Vec<Arc<Member>> {
        let member = |host: usize| {
            let first = self.world_of(host).start;
            Arc::new(Member {
                id: self.ids[host],
                world: self.ids[first],
                world_rank: host - first,
                host: host as u64,
                host_name: format!("host{host}").into(),
                addresses: vec![address_of(host)],
                ..Member::default()
            })
        };
        hosts.map(member).collect()
    }

    fn world_of(&self, host: usize) -> Range<usize> {
        if host < self.first_members {
            0..self.first_members
        } else {
            self.first_members..self.ids.len()
        }
    }
}

struct Run {
    plan: Plan,
    roster: Roster,
    net: Rc<RefCell<Net>>,
    world: ContextId,
    ranks: Vec<Rank>,
    /// The pairs of hosts between which a fault that is not harmless has come.
    struck: BTreeSet<(usize, usize)>,
}

impl Run {
    fn of(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self::play(Plan::new(&mut random), random)
    }

    fn play(plan: Plan, mut random: Rng) -> Self {
        let ids = Vec::from_iter((0..plan.size).map(|_| ProcessId(random.u64(..))));
        let roster = Roster { ids, first_members: plan.size - plan.newcomers, ticket: None.into() };
        let net = Rc::new(RefCell::new(Net::new(plan.size, random)));
        let rank = |host| {
            net.borrow_mut().wake(host, Duration::ZERO);
            Rank::new(&net, host, roster.members(roster.world_of(host)), &plan)
        };
        let ranks = (0..plan.size).map(rank).collect();
        for (index, fault) in plan.faults.iter().enumerate() {
            let mut net = net.borrow_mut();
            net.schedule(fault.at, Action::Fault(index, true));
            fault
                .lasts
                .inspect(|lasts| net.schedule(fault.at + *lasts, Action::Fault(index, false)));
        }
        let world = roster.ids[0].world_context();
        let mut run = Self { plan, roster, net, world, ranks, struck: BTreeSet::new() };
        run.run_to_the_end();
        run
    }

    fn run_to_the_end(&mut self) {
        let mut pauses = vec![0; self.plan.size];
        loop {
            let mut net = self.net.borrow_mut();
            let Some(action) = net.next(HORIZON) else { return };
            match action {
                Action::Turn(host) if pauses[host] == 0 && !net.hosts[host].has_exited => {
                    drop(net);
                    self.ranks[host].turn(&self.plan, &self.roster);
                }
                Action::Fault(index, is_beginning) => {
                    let fault = &self.plan.faults[index];
                    let pairs = fault.strike(&mut net, is_beginning);
                    self.struck.extend(pairs.into_iter().filter(|_| !fault.is_harmless()));
                    match fault.kind {
                        Kind::Pause(host) => {
                            pauses[host] += if is_beginning { 1 } else { -1 };
                            net.wake(host, Duration::ZERO);
                        }
                        Kind::Kill(host) => net.exit(host),
                        Kind::Exit(host) => {
                            drop(net);
                            self.ranks[host].end(Milestone::GaveUp("told to exit".to_owned()));
                        }
                        _ => {}
                    }
                }
                _ => {}
            }
        }
    }

    /// The plan, and all that the programs did, in order of time.
    fn story(&self) -> String {
        let mut lines = Vec::new();
        for (rank, it) in self.ranks.iter().enumerate() {
            lines.extend(it.history.iter().map(|(time, _, milestone)| (time, rank, milestone)));
        }
        lines.sort_by_key(|line| line.0);
        let mut story = format!("{:?}", self.plan);
        for (time, rank, milestone) in lines {
            let _ = match milestone {
                Milestone::Failed(error) => write!(story, "\n{time:.4?}: rank {rank}: {error}"),
                Milestone::GaveUp(why) => write!(story, "\n{time:.4?}: rank {rank} gave up: {why}"),
                other => write!(story, "\n{time:.4?}: rank {rank} {other:?}"),
            };
        }
        story
    }
}

/// Returns how many runs ended in each way.
fn simulate(seeds: Range<u64>) -> BTreeMap<String, usize> {
    let (mut tally, mut failed) = (BTreeMap::new(), Vec::new());
    for seed in seeds {
        let run = Run::of(seed);
        match run.check() {
            Ok(outcome) => *tally.entry(outcome).or_default() += 1,
            Err(broken) => {
                println!("seed {seed}: {broken}\n{}\n", run.story());
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    tally
}

#[test]
fn a_few_seeds() {
    assert_eq!(simulate(0..400).len(), 10, "not every outcome came up");
}

#[test]
#[ignore = "cargo xtask simulate"]
fn many_seeds() {
    let number = |name| std::env::var(name).map_or(0, |text| text.parse::<u64>().unwrap());
    let (first, count) = (number("SIMULATE_SEED"), number("SIMULATE_SEEDS"));
    let threads = std::thread::available_parallelism().map_or(1, |it| it.get() as u64);
    let part = |index| first + count * index / threads..first + count * (index + 1) / threads;
    let mut tally = BTreeMap::<_, usize>::new();
    for thread in
        Vec::from_iter((0..threads).map(part).map(|it| std::thread::spawn(|| simulate(it))))
    {
        thread
            .join()
            .unwrap()
            .into_iter()
            .for_each(|(it, count)| *tally.entry(it).or_default() += count);
    }
    tally.iter().for_each(|(outcome, count)| println!("{count:7} {outcome}"));
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| {
        let run = Run::of(seed);
        (run.story(), run.net.borrow().random.get_seed())
    };
    (0..20).for_each(|seed| assert_eq!(trace(seed), trace(seed)));
}

/// This is why the promise assumes that only a peer's own host refuses a connection.
#[test]
fn a_firewall_that_rejects_makes_two_worlds_and_the_checks_see_it() {
    let kind =
        Kind::Paths { effect: Effect::Reject, from: vec![0], to: vec![1, 2], is_mutual: true };
    let faults = vec![Fault { at: STEP, lasts: None, kind }];
    let (longest_reaction, shrink_timeout, newcomers, arrival) = Default::default();
    let plan = Plan {
        size: 3,
        newcomers,
        arrival,
        steps: 9,
        steps_after_shrink: 9,
        longest_reaction,
        shrink_timeout,
        faults,
    };
    let verdict = Run::play(plan, Rng::with_seed(0)).check();
    assert!(verdict.as_ref().is_err_and(|it| it.starts_with("two worlds")), "{verdict:?}");
}
