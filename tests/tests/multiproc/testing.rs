//! `distworld::testing`, used as a user's test would use it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use dist_tests::errors::{Failure, kind};
use distworld::testing::{self, World};
use distworld::{Backend, Comm, Op};

fn sum_of_ranks(world: Comm) -> (usize, u64) {
    let mut sum = [world.rank() as u64];
    world.all_reduce(&mut sum, Op::Sum).unwrap();
    (world.rank(), sum[0])
}

#[track_caller]
fn failure_of<T>(test: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(test)).err().expect("the call panics");
    *payload.downcast().unwrap()
}

#[test]
fn results_come_in_rank_order() {
    for ranks in [1, 2, 5] {
        let expected: Vec<_> = (0..ranks).map(|rank| (rank, (0..ranks as u64).sum())).collect();
        assert_eq!(testing::processes(ranks, sum_of_ranks), expected);
        assert_eq!(testing::threads(ranks, sum_of_ranks), expected);
    }
}

#[test]
fn processes_are_real() {
    let mut pids = testing::processes(3, |_| std::process::id());
    pids.push(std::process::id());
    assert_eq!(pids.iter().collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn a_later_call_can_use_an_earlier_ones_results() {
    let first = testing::processes(2, |_| std::process::id());
    assert_eq!(testing::processes(2, |world| first[world.rank()]), first);
}

#[test]
fn init_finds_the_tests_world() {
    let body = |_| sum_of_ranks(distworld::init().unwrap());
    assert_eq!(testing::processes(2, body), [(0, 1), (1, 1)]);
    assert_eq!(testing::threads(2, body), [(0, 1), (1, 1)]);
}

#[test]
fn the_backend_and_seed_reach_the_ranks() {
    let plan = World::new(2).backend(Backend::Tcp).seed(5);
    let body = |world: Comm| format!("{} {}", world.transport(), world.seed());
    assert_eq!(plan.processes(body), vec![Some("tcp 5".into()); 2]);
    assert_eq!(plan.threads(body), vec![Some("tcp 5".into()); 2]);
}

fn rank_two_panics(world: Comm) {
    let half = world.split(Some(world.rank() % 2), 0).unwrap().unwrap();
    assert!(world.rank() != 2, "the loss is NaN");
    half.barrier().unwrap();
    world.barrier().unwrap();
}

#[test]
#[should_panic(expected = "rank 2 panicked: the loss is NaN")]
fn a_panic_in_a_thread_fails_the_test_with_its_message() {
    testing::threads(4, rank_two_panics);
}

#[test]
#[should_panic(expected = "rank 2 panicked: the loss is NaN")]
fn a_panic_in_a_process_fails_the_test_with_its_message() {
    testing::processes(4, rank_two_panics);
}

#[test]
fn a_process_that_exits_fails_the_test() {
    let exit = |code| failure_of(|| testing::processes::<()>(1, |_| std::process::exit(code)));
    assert!(exit(3).contains("exited with code 3"));
    assert!(exit(0).contains("gave no result"));
}

#[test]
fn a_deadlock_fails_the_test() {
    let plan = World::new(2).timeout(Duration::from_millis(300));
    let body = |world: Comm| {
        let error = world.recv(&mut [0u8], 1 - world.rank(), 0).unwrap_err();
        panic!("is a timeout: {}", Failure::of(&error).is(&kind("Timeout")));
    };
    assert!(failure_of(|| plan.threads(body)).contains("is a timeout: true"));
}

#[test]
fn survivors_of_a_seeded_death_name_the_victim() {
    let body = |world: Comm| (0..20).find_map(|_| world.barrier().err())?.culprit();
    for seed in 0..3 {
        let plan = World::new(4).seed(seed).kill(1, 0..10).delay(Duration::from_millis(2));
        let victim = plan.victims()[0];
        let expected: Vec<_> =
            (0..4).map(|rank| (rank != victim).then_some(Some(victim))).collect();
        assert_eq!(plan.processes(body), expected);
        assert_eq!(plan.threads(body), expected);
    }
}

#[test]
fn the_seed_decides_the_victims_and_is_in_the_message() {
    let victims = |seed| World::new(8).seed(seed).kill(2, 0..1).victims();
    assert_eq!(victims(1), victims(1));
    assert!((2..10).any(|seed| victims(seed) != victims(1)));
    let plan = World::new(2).seed(41).kill(1, 0..1);
    assert!(failure_of(|| plan.threads(|world| world.barrier().unwrap())).contains("seed 41"));
}

#[test]
fn impossible_plans_are_refused() {
    assert!(failure_of(|| testing::threads(0, drop)).contains("1 to"));
    assert!(failure_of(|| World::new(2).kill(3, 0..1).threads(drop)).contains("cannot kill 3"));
    assert!(failure_of(|| World::new(2).kill(1, 4..4).threads(drop)).contains("is empty"));
}
