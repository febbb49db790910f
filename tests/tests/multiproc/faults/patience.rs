//! Waiting is no failure, and costs next to nothing.

use std::time::{Duration, Instant};

use dist_tests::layout::Layout;
use dist_tests::unsupervised::ScriptedJob;
use dist_tests::wait_all;

use super::cpu_time;

#[test]
fn idling_and_computing_outlast_the_peer_timeout_on_under_a_hundredth_of_a_core() {
    Layout::each(|layout| {
        let waiters =
            ["sum say cue sum", "sum say barrier", "sum say request", "sum say recv:3 barrier"];
        let idle = ScriptedJob::start(layout, &[("DIST_PEER_TIMEOUT", "2")], &[waiters[0]; 2]);
        let scripts = [waiters[1], waiters[2], waiters[3], "sum say cue send:2 barrier"];
        let waiting = ScriptedJob::start(layout, &[("DIST_PEER_TIMEOUT", "2")], &scripts);
        let ranks = || idle.ranks.iter().chain(&waiting.ranks);
        wait_all(ranks(), "reached");
        // A wait begins by spinning.
        std::thread::sleep(Duration::from_millis(500));

        let (start, before) = (Instant::now(), ranks().map(cpu_time).collect::<Vec<_>>());
        std::thread::sleep(Duration::from_secs(7));
        let used = ranks().zip(before).map(|(rank, before)| cpu_time(rank) - before);
        let share = used.max().unwrap().div_duration_f64(start.elapsed());
        println!("{layout:?}: the busiest waiting rank used {:.2}% of a core", share * 100.0);
        assert!(share < 0.01, "a waiting rank used {share} of a core");

        for job in [idle, waiting] {
            job.finish().iter().for_each(|rank| _ = rank.assert_success());
        }
    });
}
