//! Tests that need both whole worlds and the crate's insides. Ranks are threads.

mod backends;
mod forming;
mod link_faults;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use dist_env::{Backend, Endpoint};
use dist_rdzv::{MemoryStore, StoreExchange};

use crate::api::Communicator;
use crate::types::{Fault, Options};

const DEADLINE: Duration = Duration::from_secs(120);

/// Runs `work` on each rank of a world. With [`Backend::MlxRing`] in `options`, the world is such a ring.
fn run(size: usize, options: Options, work: impl Fn(Communicator) + Send + Sync + 'static) {
    let (store, work, (alive, all_ended)) =
        (MemoryStore::new(), Arc::new(work), mpsc::channel::<()>());
    let ring = (options.backend == Backend::MlxRing)
        .then(|| Vec::from_iter((0..size).map(|_| free_port())));
    let start = |rank| {
        let (store, options, ring, work, alive) =
            (store.clone(), options.clone(), ring.clone(), work.clone(), alive.clone());
        std::thread::spawn(move || {
            let _alive = alive;
            let world = match ring {
                Some(hosts) => Communicator::join_mlx_ring(&hosts, rank, options),
                None => Communicator::join(&mut StoreExchange::new(store, rank, size), options),
            };
            work(world.unwrap());
        })
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    drop(alive);
    assert_eq!(
        all_ended.recv_timeout(DEADLINE),
        Err(mpsc::RecvTimeoutError::Disconnected),
        "a rank hangs"
    );
    ranks.into_iter().for_each(|rank| rank.join().unwrap());
}

/// A row of a ring's host file. The port is below those that the system gives to other tests' sockets.
fn free_port() -> Vec<Endpoint> {
    static USED: AtomicU16 = AtomicU16::new(0);
    // The process id keeps two runs at once from choosing the same ports.
    let next =
        || 29_000 + (std::process::id() as u16 % 30) * 100 + USED.fetch_add(1, Ordering::Relaxed);
    let port = std::iter::repeat_with(next)
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok());
    vec![format!("127.0.0.1:{}", port.unwrap()).parse().unwrap()]
}

#[test]
fn the_fault_hook_sees_each_message_once_and_a_short_send_is_born_complete() {
    const SENDS: u64 = 100;
    thread_local!(static SEEN: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    let hook = |earlier| {
        SEEN.set(earlier + 1);
        Fault::None
    };
    run(2, Options::default().backend(Backend::Shm).on_call(hook), |world| {
        let (peer, links) = (1 - world.rank(), &world.comm().process.links);
        world.send_recv(&[0u8], peer, 0, &mut [0u8], peer, 0).unwrap();
        let calls = SEEN.get();
        for number in 0..SENDS {
            let _request = world.nonblocking().send([number], peer, 1);
            assert!(!links.lock().has_work(), "a send is pending");
        }
        for number in 0..SENDS {
            let mut got = [0];
            world.recv(&mut got, peer, 1).unwrap();
            assert_eq!(got, [number]);
        }
        assert_eq!(SEEN.get(), calls + 2 * SENDS);
        world.barrier().unwrap();
    });
}

#[cfg(feature = "nccl")]
#[test]
fn ranks_that_encrypt_may_start_nccl_only_on_one_host() {
    use crate::types::{Call, ErrorKind, Kind, Site};

    let store = MemoryStore::new();
    let rank = |rank: usize| {
        let options = Options::default().key(dist_env::Key::new("key")).encrypt(true);
        let options = options.override_host_id(rank / 2).op_timeout(DEADLINE);
        let world =
            Communicator::join(&mut StoreExchange::new(store.clone(), rank, 4), options).unwrap();
        let (deadline, call) =
            (std::time::Instant::now() + DEADLINE, Call::unnumbered(Kind::Join, Site::caller()));
        let error = world.all_gather_by(deadline, call, &[1]).unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Unsupported(what) if what.contains("rank 2")),
            "{error}"
        );
        assert_eq!(
            world.split_by_host().unwrap().all_gather_by(deadline, call, &[1]).unwrap(),
            [1, 1]
        );
    };
    std::thread::scope(|scope| (0..4).for_each(|index| _ = scope.spawn(move || rank(index))));
}
