//! Ranks make different calls.

use dist_tests::unsupervised::{Job, Wiring};

const SUM: (&str, &str) = ("sum", "all_reduce(1000 x f32, sum)");

/// Rank 2 takes the `odd` step, and the rest the `usual` one. Each comes with its call's text.
fn check(usual: (&str, &str), odd: (&str, &str)) {
    Wiring::each(|wiring| {
        // The last rank goes on computing, which must not keep the others from finding out.
        let [usual_script, odd_script] = [usual, odd].map(|(step, _)| format!("cue {step}"));
        let job =
            Job::start(wiring, &[], &[&usual_script, &usual_script, &odd_script, &usual_script]);
        let delay = job.assert_blamed([0, 1], (2, "ranks disagree"), job.cue(0..3));
        println!("{wiring:?}: {:?} against {:?} was noticed in {delay:.1?}", odd.0, usual.0);
        job.assert_blamed([3], (2, "ranks disagree"), job.cue([3]));
        for rank in 0..4 {
            let text = job.failure(rank).text;
            for (_, call) in [usual, odd] {
                assert!(
                    text.contains(&format!("called {call} at tests/src/bin/rank/faults.rs:")),
                    "{text}"
                );
            }
        }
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
    for (usual, odd) in [("sum", "max"), ("broadcast:0", "broadcast:2")] {
        Wiring::each(|wiring| {
            let [usual, odd] = [usual, odd].map(|step| format!("cue {step} say"));
            let job = Job::start(wiring, &[], &[&usual, &usual, &odd, &usual, &usual]);
            job.assert_blamed([0, 1, 3, 4], (2, "ranks disagree"), job.cue(0..5));
            for rank in job.finish() {
                assert!(!rank.assert_code(1).stdout.contains("reached"), "{rank}");
            }
        });
    }
}
