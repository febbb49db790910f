//! Ranks that disagree, die or never come. Signals and real deaths are in the multi-process tests.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use dist_comm::{Communicator, ErrorKind, Fault, Op, Options, Order, Party, Result, bf16};
use dist_env::Backend;

use crate::errors::{assert_mismatch, parties};
use crate::world::{LAYOUTS, everywhere, join};

type Call = fn(&Communicator) -> Result<()>;

/// Rank 2 makes the `odd` call, and the rest the `usual` one.
fn check_mismatch(
    (usual, usual_text): (Call, &'static str),
    (odd, odd_text): (Call, &'static str),
) {
    everywhere(&[3], move |world| {
        let error = if world.rank() == 2 { odd(&world) } else { usual(&world) }.unwrap_err();
        let ErrorKind::Mismatch { theirs, ours, .. } = error.kind() else { panic!("{error}") };
        let (odd, usual) = if world.rank() == 2 { (ours, theirs) } else { (theirs, ours) };
        assert!(
            odd.peer.rank == 2
                && odd.action.contains(odd_text)
                && usual.action.contains(usual_text),
            "{error}"
        );
        assert!(
            [odd, usual].iter().all(|side| side
                .location
                .as_ref()
                .is_some_and(|place| place.contains("faults.rs:"))),
            "{error}"
        );
        assert_eq!(world.barrier().unwrap_err().kind().to_string(), error.kind().to_string());
        assert_eq!(world.health().unwrap_err().kind().to_string(), error.kind().to_string());
    });
}

const SUM: (Call, &str) =
    (|world| world.all_reduce(&mut [0f32; 1000], Op::Sum), "all_reduce(1000 x f32, sum)");

#[test]
fn lengths_must_agree() {
    check_mismatch(SUM, (|world| world.all_reduce(&mut [0f32; 998], Op::Sum), "998 x f32"));
    check_mismatch(
        SUM,
        (|world| world.all_reduce(&mut vec![0f32; 100_000], Op::Sum), "100000 x f32"),
    );
    check_mismatch(SUM, (|world| world.all_reduce(&mut [0f32; 0], Op::Sum), "(0 x f32"));
}

#[test]
fn types_operators_and_orders_must_agree() {
    check_mismatch(SUM, (|world| world.all_reduce(&mut [0i32; 1000], Op::Sum), "1000 x i32"));
    check_mismatch(
        SUM,
        (|world| world.all_reduce(&mut [bf16::ZERO; 1000], Op::Sum), "1000 x bf16"),
    );
    check_mismatch(SUM, (|world| world.all_reduce(&mut [0f32; 1000], Op::Max), "f32, max"));
    check_mismatch(
        SUM,
        (|world| world.with_order(Order::Any).all_reduce(&mut [0f32; 1000], Op::Sum), "any order"),
    );
}

#[test]
fn collectives_and_roots_must_agree() {
    check_mismatch(SUM, (|world| world.barrier(), "barrier()"));
    check_mismatch(SUM, (|world| world.duplicate().map(drop), "duplicate()"));
    check_mismatch(
        (|world| world.broadcast(&mut [0u8], 0), "root 0"),
        (|world| world.broadcast(&mut [0u8], 2), "root 2"),
    );
    check_mismatch(
        (|world| world.gather(&[0u8], &mut [0; 3], 0), "gather("),
        (|world| world.scatter(&[], &mut [0u8], 0), "scatter("),
    );
}

#[test]
fn varying_counts_must_agree() {
    everywhere(&[3], |world| {
        let input = vec![0u16; if world.rank() == 2 { 5 } else { 1 }];
        let error = world.gather_v(&input, &mut [0; 3], &[1, 1, 1], 0).unwrap_err();
        assert_mismatch(&error, ["receive 1 x u16 from rank 2", "send 5 x u16 to rank 0"]);
        assert_eq!(error.to_string().matches("faults.rs:").count(), 3, "{error}");
    });
}

#[test]
fn a_call_refused_on_one_rank_pairs_up_with_nothing() {
    everywhere(&[2], |world| {
        if world.rank() == 1 {
            world.all_gather(&[0u8], &mut [0; 3]).unwrap_err();
        }
        let error = world.all_gather(&[0u8], &mut [0; 2]).unwrap_err();
        assert_mismatch(&error, ["all_gather(", "refused for its arguments"]);
    });
}

#[test]
fn a_death_fails_only_the_communicators_that_contain_it() {
    for layout in LAYOUTS {
        let options = |rank| {
            layout
                .options(rank)
                .on_call(move |call| if rank == 3 && call == 2 { Fault::Die } else { Fault::None })
        };
        let formed = Arc::new(Barrier::new(5));
        join(5, options, move |world| {
            let world = world.unwrap();
            let half = world.split(Some(world.rank() % 2), 0).unwrap().unwrap();
            world.barrier().unwrap();
            formed.wait();
            let error = world.all_reduce(&mut vec![0u8; 1 << 20], Op::Sum).unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::PeerDied { peer, .. } if peer.rank == 3),
                "{error}"
            );
            assert_eq!(error.operation(), Some("all_reduce"));
            assert_eq!(half.barrier().is_ok(), world.rank() % 2 == 0);
        });
    }
}

#[test]
fn an_operation_timeout_lists_who_is_missing() {
    for layout in LAYOUTS {
        let all_know = Arc::new(Barrier::new(5));
        let options = |rank| layout.options(rank).op_timeout(Duration::from_millis(1500));
        join(5, options, move |world| {
            let world = world.unwrap();
            let result = [0, 2, 3].contains(&world.rank()).then(|| world.barrier());
            all_know.wait();
            let Some(error) = result.map(Result::unwrap_err) else { return };
            let ErrorKind::Timeout { missing, .. } = error.kind() else { panic!("{error}") };
            assert!(missing.iter().map(|peer| peer.rank).eq([1, 4]), "{error}");
        });
    }
}

#[test]
fn ranks_that_are_set_up_differently_say_so() {
    type Change = fn(Options) -> Options;
    let changes: [(Change, &str); 3] = [
        (|options| options.key(dist_env::Key::new("another secret")), "DIST_KEY"),
        (|options| options.job_id("other"), "job \"other\""),
        (|options| options.backend(Backend::Tcp), "backend tcp"),
    ];
    for (change, text) in changes {
        let options =
            |rank| if rank == 1 { change(Options::default()) } else { Options::default() };
        let errors = join(3, options, Result::unwrap_err);
        for error in &errors {
            let is_odd = |party: &&Party| party.peer.rank == 1 && party.action.contains(text);
            assert!(parties(error).iter().any(is_odd), "{error}");
        }
        assert_eq!((errors[0].culprit(), errors[2].culprit()), (Some(1), Some(1)));
    }
}

#[test]
fn a_backend_that_cannot_serve_is_unsupported() {
    for backend in [Backend::Shm, Backend::MlxRing] {
        let errors = join(
            2,
            |rank| Options::default().backend(backend).override_host_id(rank),
            Result::unwrap_err,
        );
        assert!(
            errors.iter().all(|error| matches!(error.kind(), ErrorKind::Unsupported(_))),
            "{errors:?}"
        );
    }
}
