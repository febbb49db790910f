//! What a rank is given: variables, a device, a core, and enough descriptors.

use std::collections::HashMap;

use dist_tests::{command, distworld, distworld_path, rank_path, run};

use super::{scenario, script};

/// The variables of rank 1.
fn variables(command: &mut std::process::Command) -> HashMap<String, String> {
    let job = run(command);
    let pairs = job.assert_success().stdout.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

const SHOW: &str = "[ $DIST_RANK != 1 ] || env";

#[test]
fn a_rank_gets_our_variables_and_torchruns() {
    let vars = variables(script("-n 3 --seed 7 --job-id demo", SHOW).env("DIST_SEED", "8"));
    for (names, value) in [
        ("DIST_RANK DIST_LOCAL_RANK DIST_DEVICE RANK LOCAL_RANK ROLE_RANK", "1"),
        ("DIST_WORLD DIST_LOCAL_WORLD WORLD_SIZE LOCAL_WORLD_SIZE", "3"),
        ("DIST_NODE GROUP_RANK TORCHELASTIC_RESTART_COUNT", "0"),
        ("DIST_JOB_ID TORCHELASTIC_RUN_ID", "demo"),
        ("DIST_SEED", "7"),
        ("MASTER_ADDR", "127.0.0.1"),
    ] {
        names.split(' ').for_each(|name| assert_eq!(vars[name], value, "{name}"));
    }
    let store_port = vars["DIST_RENDEZVOUS"].strip_prefix("store://127.0.0.1:").unwrap();
    assert_ne!(store_port, vars["MASTER_PORT"]);
}

#[test]
fn each_job_gets_its_own_secret_and_name() {
    let [one, two] = [(); 2].map(|()| variables(&mut script("-n 2", SHOW)));
    assert!(one["DIST_KEY"].len() >= 32 && one["DIST_KEY"] != two["DIST_KEY"]);
    assert_ne!(one["DIST_JOB_ID"], two["DIST_JOB_ID"]);
    assert!(!one.contains_key("DIST_SEED"), "it would override the program's own seed");
}

#[test]
fn a_rank_with_another_secret_cannot_join() {
    let body = r#"[ $DIST_RANK = 0 ] || DIST_KEY=guess; exec "$0" become-init"#;
    run(script("-n 2", body).env("DIST_INIT_TIMEOUT", "5"))
        .assert_failure()
        .assert_stderr("DIST_KEY");
}

#[test]
fn an_outer_launchers_rank_variables_are_removed() {
    let outer = [
        ("OMPI_COMM_WORLD_RANK", "0"),
        ("OMPI_COMM_WORLD_SIZE", "1"),
        ("PMIX_NAMESPACE", "outer"),
        ("PMI_RANK", "0"),
        ("SLURM_PROCID", "0"),
        ("DIST_LAUNCHER", "openmpi"),
    ];
    let vars = variables(script("-n 2", SHOW).envs(outer).env("SLURM_JOB_ID", "12"));
    outer.iter().for_each(|(name, _)| assert!(!vars.contains_key(*name), "{name}"));
    assert_eq!(vars["SLURM_JOB_ID"], "12");
}

#[test]
fn devices_give_the_number_of_ranks() {
    let show = "echo $DIST_RANK/$DIST_WORLD on $DIST_DEVICE";
    let job = run(&mut script("--devices 3,1", show));
    assert_eq!(job.assert_success().sorted_lines(), ["0/2 on 3", "1/2 on 1"]);
    let job = run(script("--devices all", show).env("CUDA_VISIBLE_DEVICES", "4,6"));
    assert_eq!(job.assert_success().sorted_lines(), ["0/2 on 0", "1/2 on 1"]);
}

#[test]
fn impossible_flags_are_refused_by_name() {
    for (flags, why) in [
        ("-n 0", "at least one rank"),
        ("-n 99999999", "too many"),
        ("", "--ranks"),
        ("-n 3 --devices 0,1", "make 2"),
        ("--devices all", "no GPU"),
        ("--devices 1;2", "not a choice of devices"),
        ("-n 2 --bind socket", "not a binding"),
        ("-n 2 --job-id ..", "job id"),
        ("-n 2 --grace soon", "--grace"),
        ("-n 2 --nodes 2", "needs --node-rank"),
        ("-n 2 --nodes 2 --node-rank 1", "--store"),
        ("-n 2 --nodes 2 --node-rank 2 --store localhost:1", "no node 2"),
    ] {
        let mut command = script(flags, "echo started");
        if flags == "--devices all" {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        assert_eq!(run(&mut command).assert_failure().assert_stderr(why).stdout, "");
    }
}

#[test]
fn arguments_reach_the_program_untouched() {
    use std::os::unix::ffi::OsStrExt;
    let raw = std::ffi::OsStr::from_bytes(b"caf\xe9 $HOME");
    let mut command = distworld();
    command.args(["run", "-n", "1"]).arg(rank_path()).args(["become-bootstrap", "-n", "--", ""]);
    let shown = r#"args ["become-bootstrap", "-n", "--", "", "caf\xE9 $HOME"]"#;
    run(command.arg(raw)).assert_success().assert_stdout(shown);
}

#[test]
#[cfg(target_os = "linux")]
fn binding_gives_each_rank_its_own_cpus() {
    let show = "grep Cpus_allowed_list /proc/self/status";
    let free = run(&mut script("-n 2", show));
    let ours = run(command("sh").args(["-c", show])).stdout;
    assert_eq!(free.assert_success().stdout, ours.repeat(2));
    if rustix::thread::sched_getaffinity(None).unwrap().count() < 2 {
        return dist_tests::skip("binding two ranks apart needs two CPUs");
    }
    let bound = run(&mut script("-n 2 --bind core", show));
    let [first, second] = bound.assert_success().sorted_lines()[..] else { panic!("{bound}") };
    assert!(first != second && !bound.stdout.contains(&ours), "{bound}");
}

#[test]
fn many_ranks_fit_in_1024_descriptors() {
    let folder = tempfile::tempdir().unwrap();
    let line =
        r#"ulimit -n 1024; exec "$0" run -n 256 --prefix-output --log-dir . "$1" become-init"#;
    let mut shell = command("sh");
    shell.args(["-c", line]).arg(distworld_path()).arg(rank_path()).current_dir(folder.path());
    let job = dist_tests::Process::spawn(&mut shell).deadline(std::time::Duration::from_secs(240));
    assert_eq!(job.finish().assert_success().stdout.matches("/256 sum 32896 ").count(), 256);
}

#[test]
fn too_few_descriptors_are_reported_before_any_rank_starts() {
    let line = r#"ulimit -n 100; exec "$0" run -n 64 echo started"#;
    let job = run(command("sh").args(["-c", line]).arg(distworld_path()));
    assert_eq!(job.assert_code(1).assert_stderr("raise `ulimit -n`").stdout, "");
}

#[test]
fn ranks_can_meet_in_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    let job = run(scenario("-n 3", "become-init").env("DIST_RENDEZVOUS", folder.path()));
    assert_eq!(job.assert_success().stdout.matches("/3 sum 6 ").count(), 3);
}

#[test]
fn the_users_device_is_never_ignored_in_silence() {
    let job = |flags, device| run(script(flags, "echo $DIST_DEVICE").env("DIST_DEVICE", device));
    for (flags, device) in [("-n 2", "cuda:0"), ("-n 1", "-1"), ("--devices 2", "gpu")] {
        let expected = format!("DIST_DEVICE={device:?}: expected the index of a visible device");
        assert_eq!(job(flags, device).assert_code(1).assert_stderr(&expected).stdout, "");
    }
    assert_eq!(job("-n 1", "3").assert_success().stdout, "3\n");
    let several = job("-n 2", "3");
    several.assert_success().assert_stderr("warning: DIST_DEVICE=3 is ignored");
    assert_eq!(several.sorted_lines(), ["0", "1"]);
}
