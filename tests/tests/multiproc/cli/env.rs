//! `distworld env`: what it makes of the variables, and what it hides.

use std::process::Command;

use dist_tests::joining::bare;
use dist_tests::{distworld, run};
use serde_json::{Value, json};

#[test]
fn env_reports_the_contract_and_hides_the_key() {
    let report = |command: &mut Command| {
        let job = run(command.args(["env", "--json"]).env("DIST_KEY", "hunter2"));
        let report: Value = serde_json::from_str(&job.assert_success().stdout).unwrap();
        json!(
            ["launcher", "rank", "world", "local_rank", "local_world"]
                .map(|key| report.get(key).unwrap())
        )
    };
    assert_eq!(report(&mut distworld()), json!([null, null, null, null, null]));
    assert_eq!(report(&mut bare(distworld(), 1, 3, 1)), json!(["torchrun", 1, 3, null, null]));
    let on_a_port = [("PMI_ID", "2"), ("PMI_PORT", "host:1"), ("MPI_LOCALRANKID", "0")];
    assert_eq!(report(distworld().envs(on_a_port)), json!(["hydra", 2, null, 0, null]));

    let job = run(bare(distworld(), 1, 3, 1)
        .arg("env")
        .envs([("DIST_KEY", "hunter2"), ("DIST_BAKEND", "tcp")]));
    job.assert_success()
        .assert_stdout(r#"torchrun: believed, from RANK="1""#)
        .assert_stderr("DIST_BAKEND");
    assert!(!job.to_string().contains("hunter2"), "{job}");
}

#[test]
fn env_shows_what_is_set_even_if_that_is_faulty() {
    let job = run(distworld().arg("env").env("DIST_PEER_TIMEOUT", "soon"));
    job.assert_code(1).assert_stdout("Set:\n  DIST_PEER_TIMEOUT=\"soon\"");
    job.assert_stderr("DIST_PEER_TIMEOUT");
}
