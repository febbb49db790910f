//! A rank is stopped. Its sockets stay open, so only its missing heartbeats show it.

use std::time::{Duration, SystemTime};

use dist_tests::errors::{blame, kind};
use dist_tests::layout::Layout;
use dist_tests::unsupervised::ScriptedJob;
use dist_tests::{Signal, eventually, is_stopped};

fn stop(job: &ScriptedJob, rank: usize) -> SystemTime {
    let now = SystemTime::now();
    job.ranks[rank].signal(Signal::STOP);
    eventually("the rank has stopped", || is_stopped(job.ranks[rank].pid()));
    now
}

#[test]
fn a_stopped_rank_is_named_and_is_out_when_it_resumes() {
    Layout::each(|layout| {
        let scripts = ["barrier", "recv:2", "cue barrier", "request", "watch-health", "barrier"];
        let job = ScriptedJob::start(layout, &[("DIST_PEER_TIMEOUT", "3")], &scripts);
        let silent = blame("PeerSilent", 2).with("silence_ms", 3000);
        let delay = job.assert_blamed([0, 1, 3, 4, 5], &silent, stop(&job, 2));
        println!("{layout:?}: a stopped rank was noticed in {delay:.1?}");
        // Its last heartbeat may have come a while before it stopped.
        assert!(delay > Duration::from_secs(1), "it was given up after only {delay:?}");

        job.ranks[2].signal(Signal::CONT);
        job.cue([2]);
        job.failure(2).assert(&kind("Fenced"));
    });
}

#[test]
fn a_rank_that_resumes_in_time_gets_right_sums() {
    Layout::each(|layout| {
        let job = ScriptedJob::start(
            layout,
            &[],
            &[&*format!("cue {} cue", "sum:300000 sum:9 ".repeat(10)); 3],
        );
        for pause in 0..6 {
            stop(&job, pause % 3);
            if pause == 0 {
                job.cue(0..3);
            }
            std::thread::sleep(Duration::from_millis(250));
            job.ranks[pause % 3].signal(Signal::CONT);
        }
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}

#[test]
fn suspending_the_whole_job_trips_no_timeout() {
    Layout::each(|layout| {
        let timeouts = [("DIST_PEER_TIMEOUT", "3"), ("DIST_OP_TIMEOUT", "5")];
        let job = ScriptedJob::start(layout, &timeouts, &["sum", "sum", "cue sum", "sum"]);
        std::thread::sleep(Duration::from_millis(100));
        job.ranks.iter().for_each(|rank| rank.signal(Signal::STOP));
        std::thread::sleep(Duration::from_secs(7));
        // One by one, so that some ranks look at peers that are still stopped.
        for rank in &job.ranks {
            rank.signal(Signal::CONT);
            std::thread::sleep(Duration::from_millis(150));
        }
        job.cue([2]);
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}
