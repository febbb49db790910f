//! Ranks make different calls.

use dist_tests::errors::{Expected, Failure, blame, kind};
use dist_tests::layout::Layout;
use dist_tests::unsupervised::ScriptedJob;
use distworld::testing::World;
use distworld::{Backend, Op};

const SUM: (&str, &str) = ("sum", "all_reduce(1000 x f32, sum)");

/// A mismatch between the other side's call and that of the rank that reports it.
fn mismatch(theirs: &str, ours: &str) -> Expected {
    const FILE: &str = "tests/src/bin/rank/faults.rs:";
    let calls = kind("Mismatch").with_part("their_action", theirs).with_part("our_action", ours);
    calls.with_part("their_location", FILE).with_part("our_location", FILE)
}

/// Rank 2 takes the `odd` step, and the rest the `usual` one. Each comes with its call's text.
fn check(usual: (&str, &str), odd: (&str, &str)) {
    Layout::each(|layout| {
        // The last rank goes on computing, which must not keep the others from finding out.
        let [usual_script, odd_script] = [usual, odd].map(|(step, _)| format!("cue {step}"));
        let job = ScriptedJob::start(
            layout,
            &[],
            &[&usual_script, &usual_script, &odd_script, &usual_script],
        );
        let expected = mismatch(odd.1, usual.1).with("culprit", 2);
        let delay = job.assert_blamed([0, 1], &expected, job.cue(0..3));
        println!("{layout:?}: {:?} against {:?} was noticed in {delay:.1?}", odd.0, usual.0);
        job.assert_blamed([3], &expected, job.cue([3]));
        job.failure(2).assert(&mismatch(usual.1, odd.1).with("our_rank", 2));
    });
}

#[test]
fn on_the_collective() {
    check(SUM, ("barrier", "barrier()"));
}

#[test]
fn on_the_count() {
    check(SUM, ("sum:998", "all_reduce(998 x f32, sum)"));
    check(("sum:100000", "all_reduce(100000 x f32, sum)"), SUM);
}

#[test]
fn on_the_type() {
    check(SUM, ("sum-i32", "all_reduce(1000 x i32, sum)"));
    check(SUM, ("sum-bf16", "all_reduce(1000 x bf16, sum)"));
    // The same number of bytes.
    check(("sum-bf16:16", "all_reduce(16 x bf16, sum)"), ("sum:8", "all_reduce(8 x f32, sum)"));
}

#[test]
fn on_the_operator() {
    check(SUM, ("max", "all_reduce(1000 x f32, max)"));
}

#[test]
fn on_the_root() {
    check(
        ("broadcast:0", "broadcast(8 x u8, root 0)"),
        ("broadcast:2", "broadcast(8 x u8, root 2)"),
    );
}

#[test]
fn on_the_order() {
    check(SUM, ("sum-any-order", "all_reduce(1000 x f32, sum, any order)"));
}

/// With all present, data of both calls really travels.
#[test]
fn no_rank_returns_from_a_call_that_another_contradicts() {
    for (usual, odd) in [
        ("sum", "max"),
        ("max:1", "sum:1"),
        ("sum:998", "sum"),
        ("sum:100000", "sum"),
        ("sum-i32:8", "sum:8"),
        ("sum-bf16:16", "sum:8"),
        ("broadcast:0", "broadcast:2"),
    ] {
        Layout::each(|layout| {
            let [usual, odd] = [usual, odd].map(|step| format!("cue {step} say"));
            let job = ScriptedJob::start(layout, &[], &[&usual, &usual, &odd, &usual, &usual]);
            job.assert_blamed([0, 1, 3, 4], &blame("Mismatch", 2), job.cue(0..5));
            job.failure(2).assert(&kind("Mismatch").with("our_rank", 2));
            for rank in job.finish() {
                assert!(!rank.assert_code(1).stdout.contains("reached"), "{rank}");
            }
        });
    }
}

#[test]
fn a_failure_in_the_background_reaches_the_next_call() {
    for backend in [Backend::Shm, Backend::Tcp] {
        let ranks = World::new(3).backend(backend).processes(|world| {
            let (len, field, theirs) =
                if world.rank() == 1 { (5, "our_rank", 6) } else { (6, "culprit", 5) };
            drop(world.nonblocking().all_reduce(vec![1u8; len], Op::Sum));
            let expected = kind("Mismatch")
                .with(field, 1)
                .with_part("their_action", format!("{theirs} x u8"))
                .with_part("our_action", format!("{len} x u8"));
            Failure::of(&world.barrier().unwrap_err()).assert(&expected);
        });
        assert_eq!(ranks, [Some(()); 3]);
    }
}
