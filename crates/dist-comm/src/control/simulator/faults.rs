//! The plan of one run, drawn from its seed: how many ranks, how long they work, and what goes wrong.

use std::time::Duration;

use fastrand::Rng;

use super::network::{Net, Path};
use super::{PEER_TIMEOUT, STEP};

/// A fault no longer than this must go unnoticed, even when several follow each other.
const BRIEF: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Plan {
    pub size: usize,
    /// How many of those ask to join, and from when on.
    pub newcomers: usize,
    pub arrival: Duration,
    /// How many barriers the first world passes, and the most that a later one does.
    pub steps: u32,
    pub steps_after_shrink: u32,
    /// The longest that a program computes between a failure and its call of `shrink`.
    pub longest_reaction: Duration,
    pub shrink_timeout: Option<Duration>,
    pub faults: Vec<Fault>,
}

#[derive(Debug)]
pub(super) struct Fault {
    pub at: Duration,
    /// `None` if it never heals.
    pub lasts: Option<Duration>,
    pub kind: Kind,
}

#[derive(Debug)]
pub(super) enum Kind {
    /// On the paths from each host of one list to each of the other, and back too if it `is_mutual`.
    Paths {
        effect: Effect,
        from: Vec<usize>,
        to: Vec<usize>,
        is_mutual: bool,
    },
    /// One end of one of this host's connections is reset.
    Reset {
        host: usize,
        is_link: bool,
    },
    /// One of this host's connections carries nothing any more, as when a firewall has forgotten it.
    BlackHole(usize),
    Pause(usize),
    Kill(usize),
    Exit(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Effect {
    Delay,
    Cut,
    DropLargePackets,
    /// No plan has this by chance, since it breaks what the promise assumes.
    Reject,
}

impl Plan {
    pub(super) fn new(random: &mut Rng) -> Self {
        let most = [3, 5, 8, 16][random.usize(..4)];
        let size = random.usize(2..=most);
        // Faults of one kind make for runs whose outcome is known exactly.
        let only = random.bool().then(|| random.u32(..KINDS));
        let (count, start) = (random.usize(1..=4), STEP.mul_f64(4.0 * random.f64()));
        let spread = [BRIEF, PEER_TIMEOUT, PEER_TIMEOUT * 2][random.usize(..3)];
        let faults = Vec::from_iter((0..count).map(|index| {
            let at = start + spread.mul_f64(random.f64()) * index.min(1) as u32;
            let choice = only.unwrap_or_else(|| random.u32(..KINDS));
            Fault::new(choice, size, at, random)
        }));
        // A shrink's deadline leaves ranks out without waiting for a lease, so it is safe only if no cut heals.
        let can_time_out =
            faults.iter().all(|it| matches!(it.kind, Kind::Kill(_)) || it.lasts.is_none());
        // A grow is over within a few trips, so most arrivals are aimed at the first fault.
        let lead = STEP.mul_f64([0.01, 1.0, 8.0][random.usize(..3)] * random.f64());
        Self {
            size,
            newcomers: if random.bool() { random.usize(1..size.min(5)) } else { 0 },
            arrival: if random.u32(..4) == 0 { start + lead } else { start.saturating_sub(lead) },
            steps: random.u32(2..(start + spread + PEER_TIMEOUT).div_duration_f32(STEP) as u32),
            steps_after_shrink: [1, 3, 12][random.usize(..3)],
            longest_reaction: [Duration::ZERO, BRIEF, PEER_TIMEOUT * 3][random.usize(..3)],
            shrink_timeout: (can_time_out && random.u32(..4) == 0).then_some(PEER_TIMEOUT / 4),
            faults,
        }
    }
}

const KINDS: u32 = 16;

impl Fault {
    fn new(choice: u32, size: usize, at: Duration, random: &mut Rng) -> Self {
        let mut hosts = Vec::from_iter(0..size);
        random.shuffle(&mut hosts);
        let (host, split) = (hosts[0], random.usize(1..size));
        let (brief, is_mutual) = (Some(BRIEF.mul_f64(random.f64())), random.u32(..3) > 0);
        let long = (random.u32(..3) > 0).then(|| PEER_TIMEOUT.mul_f64(0.2 + 2.0 * random.f64()));
        let paths = |effect, split: usize, end: usize| {
            let (from, to) = (hosts[..split].to_vec(), hosts[split..end].to_vec());
            Kind::Paths { effect, from, to, is_mutual }
        };
        let (kind, lasts) = match choice {
            0..=3 => (paths(Effect::Cut, split, size), long),
            4 => (paths(Effect::Cut, 1, 2), long),
            5 => (paths(Effect::Cut, random.usize(1..=split), split + 1), long),
            6 => (paths(Effect::Cut, split, size), brief),
            7 => (paths(Effect::DropLargePackets, 1, size), long),
            8 => (paths(Effect::Delay, split, size), long),
            9 | 10 => (Kind::Reset { host, is_link: choice == 10 }, None),
            11 => (Kind::BlackHole(host), None),
            12 => (Kind::Pause(host), long.or(brief)),
            13 | 14 => (Kind::Kill(host), None),
            _ => (Kind::Exit(host), None),
        };
        Self { at, lasts, kind }
    }

    /// Whether no rank may get an error from it.
    pub(super) fn is_harmless(&self) -> bool {
        match self.kind {
            Kind::Paths { effect: Effect::Delay, .. } | Kind::Reset { is_link: false, .. } => true,
            _ => self.lasts.is_some_and(|lasts| lasts <= BRIEF),
        }
    }

    /// Begins or ends it, if it is the network's. Returns the pairs of hosts between which it has struck.
    pub(super) fn strike(&self, net: &mut Net, is_beginning: bool) -> Vec<(usize, usize)> {
        let mut pick = |host, is_link: Option<bool>| {
            let is_wanted = |id: &usize| {
                let socket = &net.sockets[*id];
                net.is_open(*id)
                    && socket.hosts.0 == host
                    && is_link.is_none_or(|it| it == socket.is_link)
            };
            let candidates = Vec::from_iter((0..net.sockets.len()).filter(is_wanted));
            net.random.choice(candidates)
        };
        match self.kind {
            Kind::Paths { effect, ref from, ref to, is_mutual } => {
                let mut pairs =
                    Vec::from_iter(from.iter().flat_map(|a| to.iter().map(|b| (*a, *b))));
                pairs.extend(pairs.clone().into_iter().filter(|_| is_mutual).map(|(a, b)| (b, a)));
                for &(from, to) in &pairs {
                    *effect.count(&mut net.hosts[from].paths[to]) +=
                        if is_beginning { 1 } else { -1 };
                }
                pairs
            }
            Kind::Reset { host, is_link } => {
                if let Some(socket) = pick(host, Some(is_link)) {
                    net.abort(socket);
                    net.reset.push(socket);
                }
                Vec::new()
            }
            Kind::BlackHole(host) => Vec::from_iter(pick(host, None).map(|socket| {
                net.sockets[socket].is_black_holed = true;
                net.sockets[socket].hosts
            })),
            Kind::Pause(_) | Kind::Kill(_) | Kind::Exit(_) => Vec::new(),
        }
    }
}

impl Effect {
    fn count(self, path: &mut Path) -> &mut i32 {
        match self {
            Self::Delay => &mut path.delays,
            Self::Cut => &mut path.cuts,
            Self::DropLargePackets => &mut path.mtu_black_holes,
            Self::Reject => &mut path.rejections,
        }
    }
}
