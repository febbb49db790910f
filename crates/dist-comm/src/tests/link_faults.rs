//! Faults of the link between two live ranks, played on the in-memory transport.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use super::run;
use crate::api::Communicator;
use crate::reduce::Op;
use crate::transport::memory::Network;
use crate::types::ErrorKind;

fn check_sum(world: &Communicator) {
    let mut ones = vec![1; 50_000];
    world.all_reduce(&mut ones, Op::Sum).unwrap();
    assert!(ones.iter().all(|&sum| sum == world.size()));
}

#[test]
fn a_delayed_message_comes_late_and_in_order() {
    const DELAY: Duration = Duration::from_millis(150);
    let network = Network::new();
    run(2, network.options(), move |world| {
        let mut got = [0];
        if world.rank() == 1 {
            for expected in [1, 2] {
                world.recv(&mut got, 0, 0).unwrap();
                assert_eq!(got, [expected]);
            }
            return world.send(&got, 0, 0).unwrap();
        }
        let start = Instant::now();
        for (message, delay) in [(1, DELAY), (2, Duration::ZERO)] {
            network.delay(0, 1, delay);
            world.send(&[message], 1, 0).unwrap();
        }
        world.recv(&mut got, 1, 0).unwrap();
        assert!(start.elapsed() >= DELAY);
    });
}

#[test]
fn a_cut_holds_a_call_up_and_healing_loses_nothing() {
    let network = Network::new();
    run(2, network.options(), move |world| {
        if world.rank() == 0 {
            return check_sum(&world);
        }
        network.cut(0, 1);
        let sum = world.nonblocking().all_reduce(vec![1usize; 50_000], Op::Sum);
        std::thread::sleep(Duration::from_millis(300));
        assert!(!sum.test());
        network.heal(0, 1);
        assert_eq!(sum.wait().unwrap(), vec![2; 50_000]);
    });
}

#[test]
fn a_cut_that_lasts_ends_at_the_operation_timeout() {
    let (network, both_failed) = (Network::new(), Arc::new(Barrier::new(2)));
    run(2, network.options().op_timeout(Duration::from_millis(300)), move |world| {
        let peer = 1 - world.rank();
        network.cut(peer, world.rank());
        let error =
            world.send_recv(&[0u8; 1 << 20], peer, 0, &mut [0u8; 1 << 20], peer, 0).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Timeout { .. }), "{error}");
        both_failed.wait();
    });
}

#[test]
fn a_reset_fails_every_rank_and_names_an_end_of_that_link() {
    let (network, all) = (Network::new(), Arc::new(Barrier::new(3)));
    run(3, network.options(), move |world| {
        check_sum(&world);
        if all.wait().is_leader() {
            network.reset(0, 1);
        }
        all.wait();
        let error = world.all_reduce(&mut [0u8; 1 << 20], Op::Sum).unwrap_err();
        let is_named =
            matches!(error.kind(), ErrorKind::PeerUnreachable { peer, .. } if peer.rank < 2);
        assert!(is_named, "{error}");
        all.wait();
    });
}
