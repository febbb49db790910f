//! Links and control connections, and the settings with which ranks refuse to join.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_comm::{Communicator, ErrorKind, Op, Options};
use dist_env::{Backend, Cabling, Key};
use dist_rdzv::{MemoryStore, StoreExchange};

use super::{LONG, TEXT, assert_caught, options, transfer};
use crate::errors::assert_mismatch;
use crate::proxy::{Forged, MEDDLINGS, Proxy, join_through};
use crate::world::{LAYOUTS, join, on_threads};

fn proxied_pair(options: Options) -> ([Arc<Proxy>; 2], Vec<Communicator>) {
    let proxies = [(); 2].map(|()| Proxy::start(Some([0, 0])));
    let worlds = join_through(&proxies, options.backend(Backend::Tcp));
    (proxies, worlds)
}

fn eventually(what: &str, is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_so() {
        assert!(Instant::now() < deadline, "not in time: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn sums_are_right_on_every_layout() {
    for layout in LAYOUTS {
        let options = |rank| layout.options(rank).key(super::key()).encrypt(true);
        join(5, options, |world| {
            let world = world.unwrap();
            for len in [0, 1, 8191, 1 << 20] {
                let mut data = Vec::from_iter((0..len).map(|index| index + world.rank() as u32));
                world.all_reduce(&mut data, Op::Sum).unwrap();
                assert!((0..len).map(|index| 5 * index + 10).eq(data));
            }
        });
    }
}

#[test]
fn neither_a_link_nor_a_control_connection_shows_what_it_carries() {
    for encrypts in [false, true] {
        let proxies = [(); 2].map(|()| Proxy::start(None));
        let worlds = join_through(&proxies, options(encrypts).backend(Backend::Tcp));
        transfer(&worlds).unwrap();
        // A mismatch is gossiped, with the name of this file as the place of the call.
        let errors = on_threads(2, move |rank| {
            worlds[rank].all_reduce(&mut vec![0_u8; 1 + rank], Op::Sum).unwrap_err()
        });
        assert!(matches!(errors[0].kind(), ErrorKind::Mismatch { .. }), "{}", errors[0]);
        for text in [TEXT, file!().as_bytes()] {
            assert_eq!(proxies.iter().any(|proxy| proxy.has_seen(text)), !encrypts);
        }
    }
}

#[test]
fn meddling_with_a_link_is_an_error_that_names_the_sender() {
    for meddling in MEDDLINGS {
        let (proxies, worlds) = proxied_pair(options(true));
        // Either rank may have dialled the link.
        proxies.iter().for_each(|it| *it.plan.lock().unwrap() = Some((meddling, LONG)));
        assert_caught(&transfer(&worlds).unwrap_err(), meddling);

        proxies.iter().for_each(|it| *it.plan.lock().unwrap() = None);
        let shrunk = on_threads(2, move |rank| worlds[rank].shrink().unwrap());
        transfer(&shrunk).unwrap();
    }
}

#[test]
fn a_control_connection_that_was_meddled_with_is_made_again() {
    // A heartbeat of the control plane is shorter than any frame of a link.
    let (proxies, worlds) = proxied_pair(options(true).peer_timeout(Duration::from_secs(5)));
    let connections = || proxies.iter().map(|proxy| proxy.recordings().len()).sum::<usize>();
    transfer(&worlds).unwrap();
    let before = connections();
    proxies.iter().for_each(|it| *it.plan.lock().unwrap() = Some((MEDDLINGS[0], 28..36)));
    eventually("a rank dials again", || connections() > before);
    assert!(proxies.iter().any(|proxy| proxy.plan.lock().unwrap().is_none()));
    transfer(&worlds).unwrap();
}

#[test]
fn ranks_that_disagree_on_encrypting_all_say_so() {
    for outcome in join(3, |rank| options(rank != 2), |world| world.map(drop)) {
        assert_mismatch(&outcome.unwrap_err(), ["DIST_ENCRYPT=on", "DIST_ENCRYPT=off"]);
    }
}

#[test]
fn it_refuses_to_start_with_no_key_or_on_rdma() {
    let cables = Cabling::new(vec![vec!["mlx5_0".parse().unwrap()]; 2]);
    for (options, why) in [
        (Options::default().encrypt(true), "the same long random DIST_KEY"),
        (options(true).key(Key::new(" ")), "the same long random DIST_KEY"),
        (options(true).backend(Backend::Rdma), "RDMA while DIST_ENCRYPT is on"),
        (options(true).cabling(cables), "RDMA while DIST_ENCRYPT is on"),
    ] {
        for outcome in join(2, |_| options.clone(), |world| world.map(drop)) {
            let error = outcome.unwrap_err();
            assert!(error.to_string().contains(why), "{error}");
        }
    }
}

#[test]
fn ranks_do_not_connect_if_a_store_has_told_one_of_them_other_ranks() {
    let store = MemoryStore::new();
    let outcomes = on_threads(4, move |rank| {
        let swap = |records: &mut [Vec<u8>]| {
            if rank == 3 {
                records.swap(1, 2);
            }
        };
        let options = options(true).backend(Backend::Tcp).peer_timeout(Duration::from_secs(1));
        let mut exchange = Forged(StoreExchange::new(store.clone(), rank, 4), swap);
        Communicator::join(&mut exchange, options).map(drop)
    });
    for outcome in outcomes {
        let error = outcome.unwrap_err();
        assert!(error.culprit().is_some(), "{error}");
    }
}
