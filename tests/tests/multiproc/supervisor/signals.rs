//! Signals for the supervisor reach the ranks.

use dist_tests::{Process, Signal, command, distworld_path, eventually, is_stopped, rank_path};

use super::{ready, report, scenario, script};

#[test]
fn warnings_reach_every_rank_and_end_nothing() {
    let job = Process::spawn(&mut scenario("-n 3 --grace 0", "supervised-signals SIGUSR2"));
    ready(&job, 3);
    job.signal(Signal::USR1);
    job.wait_for_lines("got SIGUSR1", 3);
    job.signal(Signal::USR2);
    job.wait_for_lines("got SIGUSR2", 3);
    job.finish().assert_success();
}

#[test]
fn ranks_that_handle_a_signal_get_it_once_and_can_succeed() {
    for (signal, name) in
        [(Signal::INT, "SIGINT"), (Signal::TERM, "SIGTERM"), (Signal::HUP, "SIGHUP")]
    {
        let job =
            Process::spawn(&mut scenario("-n 2 --grace 50", &format!("supervised-signals {name}")));
        ready(&job, 2);
        job.signal(signal);
        let job = job.finish();
        let got: Vec<_> = job.sorted_lines().into_iter().filter(|l| l.contains("got")).collect();
        assert_eq!(got, [0, 1].map(|rank| format!("rank {rank} got {name}")), "{job}");
        job.assert_success();
    }
}

#[test]
fn an_interrupt_is_reported_as_the_cause() {
    let job = Process::spawn(&mut scenario("-n 2", "idle"));
    ready(&job, 2);
    job.signal(Signal::INT);
    assert_eq!(report(job.finish().assert_code(130)), "the job was ended by SIGINT\n");
}

#[test]
fn a_loss_that_the_job_survived_is_not_the_cause_of_an_interrupt() {
    let body = r#"[ $DIST_RANK = 0 ] || exit 3; exec "$0" idle"#;
    let job = Process::spawn(&mut script("-n 2 --min-ranks 1", body));
    job.wait_for_line("the job goes on");
    job.signal(Signal::TERM);
    assert_eq!(report(job.finish().assert_code(143)), "the job was ended by SIGTERM\n");
}

#[test]
fn a_failure_stays_the_cause_when_a_signal_follows_it() {
    let job = Process::spawn(&mut scenario("-n 2 --grace 600", "supervised-signals SIGHUP"));
    dist_tests::send_signal(ready(&job, 2)[0], Signal::KILL);
    job.wait_for_line("got SIGTERM");
    job.signal(Signal::HUP);
    job.finish().assert_code(137);
}

#[test]
fn a_second_interrupt_skips_the_grace_period() {
    let job = Process::spawn(&mut scenario("-n 2 --grace 600", "supervised-signals"));
    ready(&job, 2);
    job.signal(Signal::INT);
    job.wait_for_lines("got SIGINT", 2);
    std::thread::sleep(std::time::Duration::from_millis(300));
    job.signal(Signal::INT);
    job.finish().assert_code(130);
}

#[test]
fn suspending_the_supervisor_suspends_the_ranks() {
    let job = Process::spawn(&mut scenario("-n 2", "supervised-signals SIGUSR1"));
    let mut pids = ready(&job, 2);
    pids.push(job.pid());
    job.signal(Signal::TSTP);
    eventually("all are stopped", || pids.iter().all(|&pid| is_stopped(pid)));
    job.signal(Signal::CONT);
    job.signal(Signal::USR1);
    job.finish().assert_success();
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let mut nohup = command("nohup");
    nohup.arg(distworld_path()).args(["run", "-n", "1", "--grace", "0"]).arg(rank_path());
    let job = Process::spawn(nohup.args(["supervised-signals", "SIGUSR1"]));
    ready(&job, 1);
    job.signal(Signal::HUP);
    job.signal(Signal::USR1);
    assert!(!job.finish().assert_success().stdout.contains("SIGHUP"));
}

#[test]
#[cfg(target_os = "linux")]
fn the_supervisor_sleeps_while_ranks_run() {
    let job = Process::spawn(&mut scenario("-n 3 --prefix-output", "supervised-stuck"));
    ready(&job, 3);
    let wakeups = || -> Vec<String> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", job.pid())).unwrap();
        let status = threads.map(|t| std::fs::read_to_string(t.unwrap().path().join("status")));
        let all: String = status.map(Result::unwrap).collect();
        all.lines().filter(|line| line.contains("ctxt_switches")).map(str::to_owned).collect()
    };
    eventually("no thread of the supervisor runs for 1.5 s", || {
        let before = wakeups();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        before == wakeups()
    });
}
