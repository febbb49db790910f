//! Seeded rounds of faults on a real network, several at once. In every other round the job also grows.
//! `cargo xtask soak --network` runs many.

use std::time::{Duration, Instant};

use dist_tests::Signal;
use dist_tests::hosts::{Connection, Network};
use dist_tests::soak::{many_seeds, soak};

use super::endurance::{Ended, Job};
use crate::peers::need;

#[derive(Debug)]
struct Round {
    /// Each rank's host.
    layout: Vec<usize>,
    /// When each of the last ranks is started, as a newcomer.
    arrivals: Vec<Duration>,
    ends_soon: bool,
    /// Each with its start and, unless it stays, its end.
    faults: Vec<(Fault, Duration, Option<Duration>)>,
}

#[derive(Debug)]
enum Fault {
    Cut { from: Vec<usize>, to: Vec<usize>, is_mutual: bool },
    DropLargePackets(usize),
    Reset(usize, usize, Connection),
    Pause(usize),
    Kill(usize),
}

impl Round {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = random.usize(2..=5);
        let layout = Vec::from_iter((0..count).chain(random.bool().then(|| random.usize(..count))));
        let faults = Vec::from_iter((0..random.u32(1..=3)).map(|index| {
            let mut hosts = Vec::from_iter(0..count);
            random.shuffle(&mut hosts);
            let (split, is_mutual, rank) =
                (random.usize(1..count), random.bool(), random.usize(..layout.len()));
            let start = Duration::from_millis(random.u64(..4000) * u64::from(index.min(1)));
            let end = start + Duration::from_millis(random.u64(300..5000));
            let maybe_end = (random.u32(..3) > 0).then_some(end);
            let cut = |from: &[usize], to: &[usize]| Fault::Cut {
                from: from.into(),
                to: to.into(),
                is_mutual,
            };
            match random.u32(..10) {
                0..=2 => (cut(&hosts[..split], &hosts[split..]), start, maybe_end),
                3 | 4 => (cut(&hosts[..1], &hosts[1..2]), start, maybe_end),
                5 => (Fault::DropLargePackets(hosts[0]), start, maybe_end),
                6 => (Fault::Reset(hosts[0], hosts[1], Connection::Control), start, None),
                7 => (Fault::Reset(hosts[0], hosts[1], Connection::Link), start, None),
                8 => (Fault::Pause(rank), start, Some(end)),
                _ => (Fault::Kill(rank), start, None),
            }
        }));
        let ends_soon = random.bool();
        // A grow is soon over, so newcomers are aimed at the faults. For that they start before the first.
        let newcomers = if seed % 2 == 1 { random.usize(1..layout.len().min(3)) } else { 0 };
        let lead = Duration::from_millis(if newcomers > 0 { 200 } else { 0 });
        let faults = Vec::from_iter(
            faults
                .into_iter()
                .map(|(it, start, end)| (it, start + lead, end.map(|end| end + lead))),
        );
        let arrive = |_| faults[random.usize(..faults.len())].1 - lead.mul_f64(random.f64());
        let mut arrivals = Vec::from_iter((0..newcomers).map(arrive));
        arrivals.sort_unstable();
        Self { layout, arrivals, ends_soon, faults }
    }

    fn play(&self) -> String {
        let network = Network::new(1 + *self.layout.iter().max().unwrap() as u8).unwrap();
        let first = &self.layout[..self.layout.len() - self.arrivals.len()];
        let mut job = match self.arrivals[..] {
            [] => Job::start(&network, first, self.ends_soon),
            _ => Job::start_growing(&network, first),
        };
        let (mut cuts, start) = (Vec::new(), Instant::now());
        let mut moments =
            Vec::from_iter(self.arrivals.iter().map(|&arrival| (arrival, None, true)));
        for (index, (_, begins, ends)) in self.faults.iter().enumerate() {
            moments.push((*begins, Some(index), true));
            moments.extend(ends.map(|ends| (ends, Some(index), false)));
        }
        moments.sort_unstable();
        for (moment, index, is_beginning) in moments {
            std::thread::sleep(moment.saturating_sub(start.elapsed()));
            let Some(index) = index else {
                job.add_newcomer(&network, self.layout[job.ranks.len()]);
                continue;
            };
            // A rank that has exited is not reaped before `finish`, so its id is still its own.
            match (&self.faults[index].0, is_beginning) {
                (Fault::Cut { from, to, is_mutual }, true) => {
                    cuts.push((index, network.cut(from, to, *is_mutual)))
                }
                (&Fault::DropLargePackets(host), true) => {
                    cuts.push((index, network.drop_large_packets(host)))
                }
                (Fault::Cut { .. } | Fault::DropLargePackets(_), false) => {
                    cuts.retain(|(other, _)| *other != index)
                }
                (&Fault::Reset(host, peer, which), _) => _ = network.reset(host, peer, which),
                (&(Fault::Pause(rank) | Fault::Kill(rank)), _) if rank >= job.ranks.len() => {}
                (&Fault::Pause(rank), true) => job.ranks[rank].signal(Signal::STOP),
                (&Fault::Pause(rank), false) => job.ranks[rank].signal(Signal::CONT),
                (&Fault::Kill(rank), _) => job.ranks[rank].signal(Signal::KILL),
            }
        }
        if !self.arrivals.is_empty() {
            std::thread::sleep(Duration::from_millis(500));
            return self.judge_growing(first.len(), &job.finish());
        }
        let ended = job.finish();
        let (size, finishers) = (self.layout.len(), ended.finishers().len());
        // A later world is smaller, so the ranks that were a majority of the first need not be one of it.
        let went_on = ended.worlds.get(1).map_or(size * finishers.min(1), Vec::len);
        let due = self.largest_sound_set(size);
        let has_finished_first =
            ended.ranks.iter().any(|it| it.status.success() && !it.stdout.contains("world 1"));
        assert!(2 * due <= size || went_on >= due || has_finished_first, "{}", ended.story());
        match (finishers, ended.worlds.len()) {
            (0, _) => "no majority was left",
            (_, 1) => "the first world finished",
            _ if finishers == size => "all ranks went on",
            _ => "a smaller world went on",
        }
        .to_owned()
    }

    /// Whichever newcomers were in when a lone fault struck, the `first` ranks that it spared must finish if they
    /// outnumber all the others.
    fn judge_growing(&self, first: usize, ended: &Ended) -> String {
        let is_due =
            self.faults.len() == 1 && 2 * self.largest_sound_set(first) > self.layout.len();
        assert!(!is_due || !ended.finishers().is_empty(), "{}", ended.story());
        let has_grown = ended.worlds.iter().flatten().any(|&name| name >= first);
        let ending =
            if ended.finishers().is_empty() { "no majority was left" } else { "a world finished" };
        format!("{ending}, {}", if has_grown { "after a grow" } else { "without the newcomers" })
    }

    /// The most of the `first` ranks that no lasting fault has struck or come between.
    fn largest_sound_set(&self, first: usize) -> usize {
        let is_sound = |set: &u32| {
            let has_rank = |rank: usize| set >> rank & 1 == 1;
            let is_on = |hosts: &[usize]| {
                self.layout
                    .iter()
                    .enumerate()
                    .any(|(rank, host)| has_rank(rank) && hosts.contains(host))
            };
            self.faults.iter().all(|(fault, ..)| match fault {
                Fault::Cut { from, to, .. } => !(is_on(from) && is_on(to)),
                Fault::DropLargePackets(host) => !is_on(&[*host]),
                Fault::Reset(..) => true,
                Fault::Pause(rank) | Fault::Kill(rank) => !has_rank(*rank),
            })
        };
        (0..1 << first).filter(is_sound).map(u32::count_ones).max().unwrap() as usize
    }
}

#[test]
fn a_few_rounds() {
    need!(Network::new(1));
    soak(0..4, 4, Round::new, Round::play);
}

#[test]
#[ignore = "cargo xtask soak --network"]
fn many_rounds() {
    // `interop --full` runs the ignored tests too, and sets no number of rounds.
    need!(Network::new(1));
    soak(many_seeds(4..28), 8, Round::new, Round::play);
}
