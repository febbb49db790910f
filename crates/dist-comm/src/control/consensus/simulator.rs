//! Runs the consensus protocol under seeded random schedules, with deaths and partitions at every
//! step.
//!
//! The simulated network is harsher than the real one. Paxos messages and failure notices reach
//! each rank in any order, and a message from a rank that dies or is cut off may reach only some
//! ranks.

use super::{Decision, Paxos, PaxosMessage, PeerStatus};

#[derive(Clone, Debug)]
enum Fault {
    Death(usize),
    /// No further message passes between these ranks and the rest.
    Partition(Vec<usize>),
    /// The others wrongly suspect this rank, which goes on sending messages.
    FalseSuspicion(usize),
}

enum Event {
    Call,
    PaxosMessage { from: usize, message: PaxosMessage },
    Loss(usize, PeerStatus),
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = crate::util::digest(&self.0.to_le_bytes());
        self.0 as usize % bound
    }
}

struct World {
    random: Random,
    states: Vec<Paxos>,
    has_called: Vec<bool>,
    is_dead: Vec<bool>,
    sides: Vec<bool>,
    decisions: Vec<Option<Decision>>,
    /// Every value that any leader decided.
    decided: Vec<Vec<usize>>,
    events: Vec<(usize, Event)>,
}

impl World {
    fn new(size: usize, seed: u64) -> Self {
        Self {
            random: Random(seed),
            states: (0..size).map(|rank| Paxos::new(rank, size)).collect(),
            has_called: vec![false; size],
            is_dead: vec![false; size],
            sides: vec![false; size],
            decisions: vec![None; size],
            decided: Vec::new(),
            events: (0..size).map(|rank| (rank, Event::Call)).collect(),
        }
    }

    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.states.len()
    }

    fn inject(&mut self, fault: &Fault) {
        let mut losses = Vec::new();
        match *fault {
            Fault::Death(victim) => {
                self.is_dead[victim] = true;
                let observers = self.ranks().filter(|&rank| self.sides[rank] == self.sides[victim]);
                losses.extend(observers.map(|rank| (rank, Event::Loss(victim, PeerStatus::Dead))));
            }
            Fault::Partition(ref side) => {
                side.iter().for_each(|&rank| self.sides[rank] = true);
                for rank in self.ranks() {
                    let far = self.ranks().filter(|&other| self.sides[other] != self.sides[rank]);
                    losses.extend(far.map(|other| (rank, Event::Loss(other, PeerStatus::Suspect))));
                }
            }
            Fault::FalseSuspicion(victim) => {
                losses.extend(
                    self.ranks().map(|rank| (rank, Event::Loss(victim, PeerStatus::Suspect))),
                );
            }
        }
        let Self { events, random, is_dead, sides, .. } = self;
        events.retain(|(to, event)| match event {
            Event::PaxosMessage { from, .. } if is_dead[*from] || sides[*from] != sides[*to] => {
                random.below(2) == 0
            }
            _ => true,
        });
        events.extend(losses);
    }

    /// Returns false when nothing is left to happen.
    fn step(&mut self) -> bool {
        if self.events.is_empty() {
            return false;
        }
        let (rank, event) = self.events.swap_remove(self.random.below(self.events.len()));
        if self.is_dead[rank] {
            return true;
        }
        match event {
            Event::Call => self.has_called[rank] = true,
            Event::Loss(lost, status) => self.states[rank].mark(lost, status),
            Event::PaxosMessage { message, .. } => {
                // Gossip forwards a decision or a withdrawal before acting on it, so this does too.
                let paxos = &self.states[rank];
                let is_new = match message {
                    PaxosMessage::Decide { .. } => paxos.chosen.is_none(),
                    PaxosMessage::Out { rank, .. } => paxos.statuses[rank] == PeerStatus::Alive,
                    _ => false,
                };
                if is_new {
                    self.gossip(rank, &message);
                }
                self.states[rank].on_message(message);
            }
        }
        if self.has_called[rank] {
            while let Some(message) = self.states[rank].poll_transmit() {
                if let PaxosMessage::Decide { left_out } = &message {
                    self.decided.push(left_out.clone());
                }
                self.gossip(rank, &message);
            }
            self.decisions[rank] = self.decisions[rank].take().or(self.states[rank].decision());
        }
        true
    }

    fn gossip(&mut self, from: usize, message: &PaxosMessage) {
        for to in self.ranks().filter(|&to| to != from && self.sides[to] == self.sides[from]) {
            self.events.push((to, Event::PaxosMessage { from, message: message.clone() }));
        }
    }

    fn living(&self) -> impl Iterator<Item = usize> {
        self.ranks().filter(|&rank| !self.is_dead[rank])
    }

    fn going_on(&self) -> Vec<usize> {
        let goes_on =
            |&rank: &usize| matches!(self.decisions[rank], Some(Decision::Continue { .. }));
        self.living().filter(goes_on).collect()
    }
}

/// Injects each fault before the step with its number. Checks that every living rank reaches an
/// outcome, and that all ranks which go on reach the same one. Also returns the number of steps.
fn simulate(size: usize, seed: u64, faults: &[(usize, Fault)]) -> (World, usize) {
    let mut world = World::new(size, seed);
    let last_fault = faults.iter().map(|(step, _)| *step).max().unwrap_or(0);
    let mut steps = 0;
    loop {
        faults.iter().filter(|(step, _)| *step == steps).for_each(|(_, fault)| world.inject(fault));
        if !world.step() && steps >= last_fault {
            break;
        }
        steps += 1;
    }
    let case = || format!("{size} ranks, seed {seed}, {faults:?}: {:?}", world.decisions);
    assert!(world.living().all(|rank| world.decisions[rank].is_some()), "a hang with {}", case());
    let going_on = world.going_on();
    let agree = going_on.iter().all(|&rank| world.decisions[rank] == world.decisions[going_on[0]]);
    assert!(agree, "two worlds with {}", case());
    (world, steps)
}

#[test]
fn every_living_rank_goes_on_whoever_dies_at_whatever_steps() {
    for size in 2..=5 {
        let steps = simulate(size, 0, &[]).1 + size;
        let victims = (0..size).flat_map(|first| (0..size).map(move |second| (first, second)));
        for (seed, (first, second)) in victims.enumerate() {
            for (early, late) in
                (0..steps).flat_map(|early| (early..steps).map(move |late| (early, late)))
            {
                let faults = [(early, Fault::Death(first)), (late, Fault::Death(second))];
                let (world, _) = simulate(size, (seed * steps + late) as u64, &faults);
                assert!(world.going_on().into_iter().eq(world.living()), "{size}: {faults:?}");
            }
        }
    }
}

#[test]
fn a_rank_that_died_before_it_called_is_left_out() {
    for seed in 0..200 {
        let (world, _) = simulate(6, seed, &[(0, Fault::Death(0)), (0, Fault::Death(4))]);
        assert_eq!(world.decisions[1], Some(Decision::Continue { left_out: vec![0, 4] }));
    }
}

#[test]
fn the_majority_goes_on_and_a_tie_goes_to_the_lowest_rank() {
    let check = |size, dead: &[usize], side: &[usize], expected: &[usize]| {
        for seed in 0..50 {
            let mut world = World::new(size, seed);
            for &victim in dead {
                world.is_dead[victim] = true;
                world.states.iter_mut().for_each(|each| each.mark(victim, PeerStatus::Dead));
            }
            world.inject(&Fault::Partition(side.to_vec()));
            while world.step() {}
            assert_eq!(world.going_on(), expected, "{size} ranks, seed {seed}");
        }
    };
    check(5, &[], &[0, 1], &[2, 3, 4]);
    check(4, &[], &[1, 2], &[0, 3]);
    check(2, &[], &[1], &[0]);
    check(5, &[0], &[2, 3], &[1, 4]);
    check(7, &[0, 1, 2, 3], &[4], &[5, 6]);
}

#[test]
fn a_partition_at_any_step_leaves_at_most_one_world() {
    for size in 2..=6 {
        let steps = simulate(size, 0, &[]).1 + size;
        for mask in 1..(1 << size) - 1 {
            let side: Vec<_> = (0..size).filter(|rank| mask >> rank & 1 == 1).collect();
            for step in 0..steps {
                let seed = (mask * steps + step) as u64;
                let death = (seed as usize * 7 % steps, Fault::Death(seed as usize % size));
                let (world, _) = simulate(size, seed, &[(step, Fault::Partition(side.clone()))]);
                assert!(world.decided.iter().all(|value| *value == world.decided[0]));
                simulate(size, seed, &[(step, Fault::Partition(side.clone())), death]);
            }
        }
    }
}

#[test]
fn wrongful_suspicion_and_deaths_never_make_two_worlds() {
    let mut random = Random(0);
    for seed in 0..3000 {
        let size = 2 + random.below(8);
        let fault = |_| {
            let fault = if random.below(2) == 0 { Fault::Death } else { Fault::FalseSuspicion };
            (random.below(3 * size * size), fault(random.below(size)))
        };
        simulate(size, seed, &(0..seed % 5).map(fault).collect::<Vec<_>>());
    }
}
