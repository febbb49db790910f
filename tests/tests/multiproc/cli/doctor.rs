//! `distworld doctor`, alone and as the ranks of a job.

use dist_tests::{distworld, distworld_path, run};

#[test]
fn a_sound_machine_passes() {
    let report = run(distworld().arg("doctor").env("DIST_BAKEND", "tcp"));
    for topic in
        ["launcher", "interfaces", "shared memory", "limits", "vector level", "nccl", "pmix"]
    {
        report.assert_success().assert_stdout(topic);
    }
    report.assert_stdout("not read by distworld: DIST_BAKEND");
}

#[test]
fn a_problem_comes_with_its_fix() {
    for (name, value, fix) in [
        ("DIST_IFACE", "no-such0", "fix: set DIST_IFACE"),
        ("RANK", "0", "fix: correct WORLD_SIZE"),
        ("DIST_PEER_TIMEOUT", "soon", "fix: correct DIST_PEER_TIMEOUT"),
    ] {
        let report = run(distworld().arg("doctor").env(name, value));
        report.assert_code(1).assert_stdout("PROBLEM").assert_stdout(fix);
    }
}

#[test]
fn under_a_launcher_one_rank_reports_for_the_job() {
    let report = run(distworld().args(["run", "-n", "3"]).arg(distworld_path()).arg("doctor"));
    report.assert_success().assert_stdout("3 rank(s) on 1 host(s) summed correctly");
    assert_eq!(report.stdout.matches("vector level").count(), 1, "{report}");
}

#[test]
fn a_rank_that_never_comes_is_a_problem() {
    let folder = tempfile::tempdir().unwrap();
    let vars = [("DIST_RANK", "0"), ("DIST_WORLD", "2"), ("DIST_INIT_TIMEOUT", "0.5")];
    let report = run(distworld().arg("doctor").envs(vars).env("DIST_RENDEZVOUS", folder.path()));
    report.assert_code(1).assert_stdout("rank 1 of 2 never joined");
}
