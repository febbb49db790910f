//! A transport in this process's own memory, on which a test can delay, cut and reset links.
//!
//! A test makes a [`Network`], and joins ranks, as threads, with its [`options`](Network::options). All
//! their links then use this transport. Their control connections stay real, so the faults are those of
//! a data link between two ranks that are both alive.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use dist_env::Backend;
use dist_rdzv::guest::without_forks;

use super::{Connected, Connector, LinkError, LocalEnd, Transport};
use crate::progress::{Doorbell, Interest};
use crate::types::{Member, Options, ProcessId};
use crate::util::lock;

/// The most bytes that one direction of a link holds.
const CAPACITY: usize = 64 << 10;

/// A connector finds its network here, by the job's id.
static NETWORKS: Mutex<Vec<Weak<Network>>> = Mutex::new(Vec::new());

/// The links of one job. Faults name world ranks, and may be set before a link is open.
pub(crate) struct Network {
    job_id: String,
    pipes: Mutex<HashMap<(usize, usize), Pipe>>,
}

/// One direction of a link.
#[derive(Default)]
struct Pipe {
    /// The world that used it last.
    world: ProcessId,
    /// Each write that has not been read in full, with the time at which it arrives.
    writes: VecDeque<(Instant, VecDeque<u8>)>,
    delay: Duration,
    is_cut: bool,
    is_reset: bool,
    is_closed: bool,
    /// The doorbells to ring at the next change.
    parked: Vec<Arc<Doorbell>>,
}

impl Network {
    pub(crate) fn new() -> Arc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let job_id = format!("in memory {}", COUNT.fetch_add(1, Ordering::Relaxed));
        let network = Arc::new(Self { job_id, pipes: Mutex::default() });
        without_forks(|| lock(&NETWORKS).push(Arc::downgrade(&network)));
        network
    }

    /// They turn shared memory off, so that collectives use the links too.
    pub(crate) fn options(&self) -> Options {
        Options::default().backend(Backend::Tcp).job_id(&self.job_id)
    }

    /// What `from` writes to `to` from now on arrives so much later.
    pub(crate) fn delay(&self, from: usize, to: usize, delay: Duration) {
        self.change((from, to), |pipe| pipe.delay = delay);
    }

    /// Nothing gets from `from` to `to`, and neither is told. As on TCP, nothing is lost either.
    pub(crate) fn cut(&self, from: usize, to: usize) {
        self.change((from, to), |pipe| pipe.is_cut = true);
    }

    pub(crate) fn heal(&self, from: usize, to: usize) {
        self.change((from, to), |pipe| pipe.is_cut = false);
    }

    /// Ends the link at both ends, and loses what was in flight.
    pub(crate) fn reset(&self, one: usize, other: usize) {
        for direction in [(one, other), (other, one)] {
            self.change(direction, |pipe| pipe.is_reset = true);
        }
    }

    fn of(local: &LocalEnd) -> Option<Arc<Self>> {
        let networks = without_forks(|| lock(&NETWORKS).clone());
        networks.iter().filter_map(Weak::upgrade).find(|it| it.job_id == local.options.job_id)
    }

    fn with<T>(&self, direction: (usize, usize), work: impl FnOnce(&mut Pipe) -> T) -> T {
        work(lock(&self.pipes).entry(direction).or_default())
    }

    fn change(&self, direction: (usize, usize), change: impl FnOnce(&mut Pipe)) {
        self.with(direction, |pipe| {
            change(pipe);
            pipe.wake();
        });
    }
}

impl Pipe {
    fn wake(&mut self) {
        self.parked.drain(..).for_each(|doorbell| doorbell.ring_own());
    }
}

pub(super) struct MemoryConnector;

impl Connector for MemoryConnector {
    fn reaches(&self, local: &LocalEnd, _: &Member) -> bool {
        Network::of(local).is_some()
    }

    fn open(&self, local: &Arc<LocalEnd>, Connected { peer, .. }: Connected) -> io::Result<()> {
        let network = Network::of(local).ok_or(io::ErrorKind::NotFound)?;
        let (own, theirs) = (local.me.world_rank, peer.world_rank);
        // A test may run one world after another on a network. Its faults stay, but no stream's state.
        for direction in [(own, theirs), (theirs, own)] {
            network.with(direction, |pipe| {
                if std::mem::replace(&mut pipe.world, peer.world) != peer.world {
                    (pipe.writes, pipe.is_closed) = Default::default();
                }
            });
        }
        let doorbell = Arc::clone(&local.doorbell);
        let end = Memory { network, outgoing: (own, theirs), incoming: (theirs, own), doorbell };
        local.owner.add_transport(peer, Box::new(end));
        Ok(())
    }
}

struct Memory {
    network: Arc<Network>,
    outgoing: (usize, usize),
    incoming: (usize, usize),
    doorbell: Arc<Doorbell>,
}

impl Transport for Memory {
    fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        self.network.with(self.outgoing, |pipe| {
            let held: usize = pipe.writes.iter().map(|(_, bytes)| bytes.len()).sum();
            let room = if pipe.is_reset || pipe.is_closed { 0 } else { CAPACITY - held };
            let bytes: VecDeque<_> = head.iter().chain(body).take(room).copied().collect();
            let len = bytes.len();
            if len > 0 {
                pipe.writes.push_back((Instant::now() + pipe.delay, bytes));
                pipe.wake();
            }
            len
        })
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        self.network.with(self.incoming, |pipe| match pipe.writes.front_mut() {
            _ if pipe.is_reset => Err(LinkError::Closed),
            _ if pipe.is_cut => Ok(0),
            None if pipe.is_closed => Err(LinkError::Closed),
            Some((arrival, bytes)) if *arrival <= Instant::now() => {
                let len = io::Read::read(bytes, into).expect("memory can be read");
                pipe.writes.pop_front_if(|(_, bytes)| bytes.is_empty());
                pipe.wake();
                Ok(len)
            }
            _ => Ok(0),
        })
    }

    fn has_buffered(&self) -> bool {
        false
    }

    fn arm_wakeup(&mut self, wants_write: bool, _: &mut Vec<Interest>) {
        let mut directions = vec![self.incoming];
        directions.extend(wants_write.then_some(self.outgoing));
        for direction in directions {
            self.network.with(direction, |pipe| pipe.parked.push(Arc::clone(&self.doorbell)));
        }
        // No timer rings the doorbell when delayed bytes arrive, so the thread must not sleep meanwhile.
        if self.network.with(self.incoming, |pipe| !pipe.is_cut && !pipe.writes.is_empty()) {
            self.doorbell.ring_own();
        }
    }

    fn on_peer_exit(&mut self) {
        self.network.with(self.incoming, |pipe| pipe.is_closed = true);
    }

    fn shutdown_write(&mut self) {
        self.close();
    }

    /// Written bytes belong to the network, which outlives this end.
    fn has_unacked(&self) -> bool {
        false
    }

    fn close(&mut self) {
        self.network.change(self.outgoing, |pipe| pipe.is_closed = true);
    }
}
