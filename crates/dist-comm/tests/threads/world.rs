//! Runs a closure on every rank of a world of threads.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use dist_comm::{Communicator, Options};
use dist_env::Backend;
use dist_rdzv::{MemoryStore, StoreExchange};

const DEADLINE: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Shm,
    Tcp,
    /// Hosts of two neighbouring ranks.
    Pairs,
    /// Ranks dealt to two hosts in turn.
    Dealt,
}

pub const LAYOUTS: [Layout; 4] = [Layout::Shm, Layout::Tcp, Layout::Pairs, Layout::Dealt];

impl Layout {
    pub fn options(self, rank: usize) -> Options {
        match self {
            Self::Shm => Options::default().backend(Backend::Shm),
            Self::Tcp => Options::default().backend(Backend::Tcp),
            Self::Pairs => Options::default().override_host_id(rank / 2),
            Self::Dealt => Options::default().override_host_id(rank % 2),
        }
    }
}

pub fn run<R: Send + 'static>(
    layout: Layout,
    size: usize,
    work: impl Fn(Communicator) -> R + Send + Sync + 'static,
) -> Vec<R> {
    join(size, move |rank| layout.options(rank), move |world| work(world.unwrap()))
}

/// Runs `work` on every layout, for each of `sizes`.
pub fn everywhere(sizes: &[usize], work: impl Fn(Communicator) + Clone + Send + Sync + 'static) {
    for layout in LAYOUTS {
        for &size in sizes {
            println!("{layout:?}, {size} ranks");
            run(layout, size, work.clone());
        }
    }
}

/// `work` gets the outcome of joining.
pub fn join<R: Send + 'static>(
    size: usize,
    options: impl Fn(usize) -> Options,
    work: impl Fn(dist_comm::Result<Communicator>) -> R + Send + Sync + 'static,
) -> Vec<R> {
    let (store, options) = (MemoryStore::new(), Vec::from_iter((0..size).map(options)));
    on_threads(size, move |rank| {
        work(Communicator::join(
            &mut StoreExchange::new(store.clone(), rank, size),
            options[rank].clone(),
        ))
    })
}

/// Runs `work` for each of `size` ranks, and panics if one hangs.
pub fn on_threads<R: Send + 'static>(
    size: usize,
    work: impl Fn(usize) -> R + Send + Sync + 'static,
) -> Vec<R> {
    let (work, (alive, all_ended)) = (Arc::new(work), mpsc::channel::<()>());
    let start = |rank| {
        let (work, alive) = (Arc::clone(&work), alive.clone());
        std::thread::spawn(move || {
            let _alive = alive;
            work(rank)
        })
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    drop(alive);
    assert_eq!(
        all_ended.recv_timeout(DEADLINE),
        Err(mpsc::RecvTimeoutError::Disconnected),
        "the world hangs"
    );
    ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
}

/// Runs `work` on two ranks, in shared memory and then on TCP.
pub fn on_a_pair(work: impl Fn(Communicator) + Clone + Send + Sync + 'static) {
    for layout in [Layout::Shm, Layout::Tcp] {
        println!("{layout:?}");
        run(layout, 2, work.clone());
    }
}
