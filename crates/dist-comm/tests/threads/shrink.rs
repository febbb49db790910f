//! Survivors that go on. Real deaths, stops and partitions are in the multi-process tests.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use dist_comm::{Communicator, ErrorKind, Fault, Op, Options};

use crate::world::{LAYOUTS, everywhere, join};

/// Shrinks until a call works. Returns the survivors' first ranks, or `None` on a rank that died.
fn survive(mut world: Communicator, calls: usize) -> Option<Vec<usize>> {
    let first_rank = world.rank();
    let attempt = |world: &Communicator| {
        (0..calls).try_for_each(|_| world.all_reduce(&mut vec![1f32; 50_000], Op::Sum))?;
        let mut ranks = vec![0; world.size()];
        world.all_gather(&[first_rank], &mut ranks).map(|()| ranks)
    };
    loop {
        match attempt(&world) {
            Ok(ranks) => return Some(ranks),
            Err(_) => world = world.shrink().ok()?,
        }
    }
}

#[test]
fn survivors_keep_their_order_whoever_dies_in_whichever_call() {
    // The second death strikes in a collective, on entering the shrink, or after it.
    let cases =
        [[(0, 1), (4, 1)], [(0, 0), (1, 1)], [(2, 1), (0, 2)], [(4, 0), (3, 2)], [(1, 2), (0, 5)]];
    for layout in LAYOUTS {
        for deaths in cases {
            let options = |rank| {
                let fault = move |call| {
                    if deaths.contains(&(rank, call)) { Fault::Die } else { Fault::None }
                };
                layout.options(rank).on_call(fault)
            };
            let joined = Barrier::new(5);
            let outcomes = join(5, options, move |world| {
                joined.wait();
                survive(world.unwrap(), 4)
            });
            let left: Vec<_> =
                (0..5).filter(|&rank| deaths.iter().all(|death| death.0 != rank)).collect();
            for (rank, outcome) in outcomes.iter().enumerate() {
                assert_eq!(
                    outcome.as_ref(),
                    left.contains(&rank).then_some(&left),
                    "{layout:?}, {deaths:?}"
                );
            }
        }
    }
}

#[test]
fn a_rank_that_left_or_closed_is_left_out() {
    everywhere(&[2, 4], |world| {
        let part = world.duplicate().unwrap();
        let rest = world.split((world.rank() > 0).then_some(0), 0).unwrap();
        if world.rank() == 0 {
            part.close();
        } else {
            assert_eq!(survive(part, 1), Some((1..world.size()).collect()));
        }
        world.barrier().unwrap();
        if let Some(rest) = rest {
            // The next call fails the world, which would interrupt a rank that is still in the last.
            rest.barrier().unwrap();
            let others = (1..world.size()).collect();
            assert_eq!(survive(world, 1), Some(others));
        }
    });
}

#[test]
fn a_shrink_interrupts_ranks_that_know_of_no_failure() {
    everywhere(&[3], |world| {
        if world.rank() > 0 {
            let error = world.recv(&mut [0u8], 0, 0).unwrap_err();
            let ErrorKind::PeerFailed { reason, .. } = error.kind() else { panic!("{error}") };
            assert!(reason.contains("shrink"), "{error}");
        }
        // The old communicator may be shrunk again, but is of no other use.
        for _ in 0..2 {
            let all = world.shrink().unwrap();
            assert_eq!((all.rank(), all.size()), (world.rank(), 3));
            all.barrier().unwrap();
        }
        assert!(world.barrier().is_err());
    });
}

#[test]
fn a_rank_that_does_not_call_in_time_is_left_out_for_good() {
    let (options, done) =
        (|_| Options::default().op_timeout(Duration::from_secs(2)), Arc::new(Barrier::new(3)));
    join(3, options, move |world| {
        let world = world.unwrap();
        if world.rank() > 0 {
            assert_eq!(world.shrink().unwrap().size(), 2);
        }
        done.wait();
        for _ in (0..2).filter(|_| world.rank() == 0) {
            let error = world.shrink().unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::LeftOut), "{error}");
        }
    });
}

#[test]
fn a_death_that_fails_a_split_on_some_ranks_hangs_none() {
    // The victim dies in a second thread, a little later in each round.
    for (round, layout) in (0..60).zip(LAYOUTS.into_iter().cycle()) {
        let (joined, is_doomed) = (Barrier::new(4), Arc::new(AtomicBool::new(false)));
        let options = |rank| {
            let is_doomed = Arc::clone(&is_doomed);
            let dies = move || rank == 3 && is_doomed.load(Ordering::Relaxed);
            layout.options(rank).on_call(move |_| if dies() { Fault::Die } else { Fault::None })
        };
        let is_doomed = Arc::clone(&is_doomed);
        let outcomes = join(4, options, move |world| {
            let world = world.unwrap();
            joined.wait();
            std::thread::scope(|threads| {
                if world.rank() == 3 {
                    threads.spawn(|| {
                        std::thread::sleep(Duration::from_micros(500 + 37 * round));
                        is_doomed.store(true, Ordering::Relaxed);
                        let _ = world.try_probe(0, 0);
                    });
                }
                while world.split(Some(world.rank() / 3), 0).is_ok() {}
            });
            survive(world, 1)
        });
        assert_eq!(outcomes[0], Some(vec![0, 1, 2]), "{layout:?}");
    }
}

#[test]
fn ranks_agree_on_who_is_ahead() {
    everywhere(&[4], |world| {
        let progress = world.agree_on_step([7, 8, 8, 0][world.rank()]).unwrap();
        assert_eq!((progress.earliest, progress.latest, progress.ahead), (0, 8, 1));
    });
}
