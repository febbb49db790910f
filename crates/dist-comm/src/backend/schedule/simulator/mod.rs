//! Runs the real generators and the real executor for any number of ranks, on one thread.
//!
//! Its network buffers nothing: a transfer happens at a random moment after both ends have posted it.
//! So a schedule that needs buffering deadlocks here, and one that touches memory in flight goes wrong.

mod costs;
mod properties;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::pin::Pin;
use std::task::Poll;

use super::choose::Chooser;
use super::executor::{PeerIo, Region, Transfer, Workspace};
use crate::backend::{Collective, OpError};
use crate::progress::poll_once;

/// The result of a simulation.
#[derive(Default)]
struct Outcome {
    /// The longest chain of messages in which each was sent after the last had arrived.
    rounds: usize,
    /// How many ranks returned.
    finished: usize,
}

/// A transfer's request number, its memory, and the round that its rank was in when it was posted.
type Posted = (u64, Region, usize);

#[derive(Default)]
struct Network {
    /// The unmatched sends and receives of each ordered pair.
    queues: HashMap<(usize, usize), [VecDeque<Posted>; 2]>,
    /// A sender and a receiver, once for each transfer that has both its ends posted.
    matched: Vec<(usize, usize)>,
    /// For each completed request, the round that its rank has reached by it.
    completed: HashMap<u64, usize>,
    requests: u64,
}

struct SimulatedIo<'a> {
    network: &'a RefCell<Network>,
    rank: usize,
    round: usize,
}

impl PeerIo for SimulatedIo<'_> {
    unsafe fn post(&mut self, peer: usize, is_receive: bool, region: Region) -> u64 {
        assert!(peer != self.rank && region.len > 0);
        let network = &mut *self.network.borrow_mut();
        let pair = if is_receive { (peer, self.rank) } else { (self.rank, peer) };
        let queues = network.queues.entry(pair).or_default();
        network.requests += 1;
        queues[usize::from(is_receive)].push_back((network.requests, region, self.round));
        if queues[usize::from(is_receive)].len() <= queues[usize::from(!is_receive)].len() {
            network.matched.push(pair);
        }
        network.requests
    }

    fn advance(&mut self, transfers: &mut Vec<Transfer>) -> Result<(), OpError> {
        let completed = &mut self.network.borrow_mut().completed;
        transfers.retain(|transfer| {
            completed
                .remove(&transfer.request)
                .map(|round| self.round = self.round.max(round))
                .is_none()
        });
        Ok(())
    }
}

impl Network {
    /// Moves the bytes that the first send and the first receive of `pair` have in common, as a stream does.
    fn deliver(&mut self, pair: (usize, usize)) {
        let [sends, receives] = self.queues.get_mut(&pair).unwrap();
        let matched = sends.len().min(receives.len());
        let ((_, from, round), (_, into, _)) = (sends[0], receives[0]);
        let len = from.len.min(into.len);
        // SAFETY: both executors keep their regions valid until they see these requests complete,
        // and both are suspended now.
        unsafe { std::ptr::copy_nonoverlapping(from.ptr, into.ptr, len) };
        for (queue, round) in [(&mut *sends, 0), (&mut *receives, round + 1)] {
            let (request, region, _) = &mut queue[0];
            *region = Region { ptr: region.ptr.wrapping_add(len), len: region.len - len };
            if region.len == 0 {
                self.completed.insert(*request, round);
                queue.pop_front();
            }
        }
        // The rest of the longer end may meet a transfer that is posted already.
        if sends.len().min(receives.len()) == matched {
            self.matched.push(pair);
        }
        if sends.is_empty() && receives.is_empty() {
            self.queues.remove(&pair);
        }
    }
}

/// Runs `work[rank]` on each rank until nothing more can happen. The rank that is `absent` never
/// starts. With no `seed`, every transfer takes the same time.
fn simulate(
    choose: &Chooser<'_>,
    work: &mut [Collective<'_>],
    seed: Option<u64>,
    absent: Option<usize>,
) -> Outcome {
    let network = RefCell::new(Network::default());
    let start = |(rank, work)| {
        let io = SimulatedIo { network: &network, rank, round: 0 };
        let program = async move {
            let workspace = &mut Workspace::default();
            super::execute(io, rank, choose, workspace, work).await.ok().unwrap().round
        };
        (absent != Some(rank)).then(|| Box::pin(program) as Program<'_>)
    };
    drive(&network, work.iter_mut().enumerate().map(start).collect(), seed)
}

/// One rank's execution, which returns the last round that it reached.
type Program<'a> = Pin<Box<dyn Future<Output = usize> + 'a>>;

fn drive(
    network: &RefCell<Network>,
    mut ranks: Vec<Option<Program<'_>>>,
    seed: Option<u64>,
) -> Outcome {
    let (mut outcome, mut random) = (Outcome::default(), seed.unwrap_or(0));
    let mut awake: BTreeSet<_> = (0..ranks.len()).collect();
    while !awake.is_empty() {
        for rank in std::mem::take(&mut awake) {
            if let Some(Poll::Ready(round)) =
                ranks[rank].as_mut().map(|program| poll_once(program.as_mut()))
            {
                ranks[rank] = None;
                (outcome.finished, outcome.rounds) =
                    (outcome.finished + 1, outcome.rounds.max(round));
            }
        }
        let network = &mut *network.borrow_mut();
        let due =
            if seed.is_some() { network.matched.len().div_ceil(8) } else { network.matched.len() };
        for _ in 0..due {
            random = mix(random, 1);
            let pair = network.matched.swap_remove(random as usize % network.matched.len());
            network.deliver(pair);
            awake.extend([pair.0, pair.1]);
        }
    }
    outcome
}

/// An operator that is neither commutative nor associative, so its result shows a tree's shape.
fn mix(left: u64, right: u64) -> u64 {
    let mixed = (left.rotate_left(23) ^ right)
        .wrapping_add(0x9e37_79b9_7f4a_7c15)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed ^ mixed >> 29
}
