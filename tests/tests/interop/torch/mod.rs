//! The backend for torch.distributed, from its built wheel. The cases are in the scripts beside this file.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use dist_tests::joining::free_port;
use dist_tests::{Finished, Process, finish_all, run, spawn_all};
use tempfile::tempdir;

use crate::peers::{built_example, launcher, need, peer_path};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/torch");
const NEWEST: &str = "torch-2.14";
const OLDEST: &str = "torch-2.13";

/// A PyTorch, and the folder in which the package is installed.
struct Installation {
    python: PathBuf,
    site: PathBuf,
}

impl Installation {
    fn new(peer: &str) -> Option<Self> {
        Some(Self { python: peer_path(peer, "python")?, site: built_example("INTEROP_TORCH")? })
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = launcher(program);
        command.env("PYTHONPATH", &self.site).env("PYTHONDONTWRITEBYTECODE", "1");
        command.env("GLOO_SOCKET_IFNAME", "lo").current_dir(std::env::temp_dir());
        command
    }

    fn script(&self, name: &str, args: &[&str]) -> Command {
        let mut python = self.command(&self.python);
        python.arg(Path::new(SCRIPTS).join(name)).args(args);
        python
    }

    /// Runs these cases of a script, or all of them.
    fn check(&self, script: &str, cases: &[&str]) {
        finish(&mut self.script(script, cases)).assert_success().assert_stdout(": ok");
    }

    fn join_under(&self, launcher: &mut Command, args: &[&str]) {
        launcher.arg(&self.python).arg(Path::new(SCRIPTS).join("join.py")).args(args);
        assert_joined(&finish(launcher.arg("launched")).assert_success().stdout);
    }

    /// With the `distworld` program that the wheel carries.
    fn join_under_its_own_launcher(&self, args: &[&str]) {
        let mut launcher = self.command(&self.site.join("bin/distworld"));
        self.join_under(launcher.args(["run", "-n", "2", "--"]), args);
    }
}

fn finish(command: &mut Command) -> Finished {
    Process::spawn(command).deadline(Duration::from_secs(900)).finish()
}

#[track_caller]
fn assert_joined(output: &str) {
    assert!(
        ["rank 0 of 2 has 3", "rank 1 of 2 has 3"].iter().all(|it| output.contains(it)),
        "{output}"
    );
}

#[test]
fn every_call_gives_the_right_tensors() {
    need!(Installation::new(NEWEST)).check("calls.py", &[]);
}

#[test]
fn the_older_pytorch_calls_and_trains() {
    let torch = need!(Installation::new(OLDEST));
    torch.check("calls.py", &["every_collective_that_moves_data", "subgroups"]);
    torch.check("training.py", &["ddp", "fsdp2"]);
}

#[test]
fn training_gives_gloos_results() {
    let cases = ["ddp", "fsdp2", "a_device_mesh_and_dtensors"];
    need!(Installation::new(NEWEST)).check("training.py", &cases);
}

#[test]
fn failures_name_the_rank_and_the_line_of_python() {
    need!(Installation::new(NEWEST)).check("failures.py", &[]);
}

#[test]
#[ignore = "--full"]
fn every_case_passes_on_both_versions_and_over_tcp() {
    need!(Installation::new(NEWEST)).check("training.py", &[]);
    let torch = need!(Installation::new(OLDEST));
    for script in ["calls.py", "training.py", "failures.py"] {
        torch.check(script, &[]);
    }
    finish(torch.script("calls.py", &[]).env("DIST_BACKEND", "tcp")).assert_success();
}

#[test]
fn some_of_pytorchs_own_tests_pass() {
    let tests =
        ["all_reduce_sum", "gather_group", "send_recv_any_source", "DistributedDataParallelCPU"];
    let mut driver = need!(Installation::new(NEWEST)).script("upstream.py", &["distworld"]);
    finish(driver.args(tests.map(|name| format!("test_{name}")))).assert_stdout("{'passed': 4}");
}

#[test]
#[ignore = "--full"]
fn all_of_pytorchs_own_tests_pass_but_for_the_listed_ones() {
    for peer in [NEWEST, OLDEST] {
        let finished =
            finish(&mut need!(Installation::new(peer)).script("upstream.py", &["distworld"]));
        println!("{}", finished.assert_success().stdout);
        assert!(finished.stdout.matches(": passed").count() >= 100, "{finished}");
    }
}

#[test]
fn the_entry_point_and_the_program_come_with_the_wheel() {
    let torch = need!(Installation::new(NEWEST));
    torch.join_under_its_own_launcher(&["--no-import"]);
    let mut failing = torch.command(&torch.site.join("bin/distworld"));
    run(failing.args(["run", "-n", "2", "--", "sh", "-c", "exit 7"])).assert_code(7);
    let installed =
        Vec::from_iter(torch.site.read_dir().unwrap().map(|it| it.unwrap().file_name()));
    assert_eq!(installed.len(), 4, "it brings no other package: {installed:?}");
    let linked = run(Command::new("ldd").arg(torch.site.join("_distworld/_distworld.abi3.so")));
    assert!(!linked.assert_stdout("libc.so").stdout.contains("libtorch"), "{linked}");
}

#[test]
#[ignore = "--full"]
fn it_installs_from_a_git_url() {
    let site = need!(built_example("INTEROP_TORCH_FROM_GIT"));
    Installation { site, ..need!(Installation::new(OLDEST)) }.join_under_its_own_launcher(&[]);
}

#[test]
#[ignore = "--full"]
fn it_joins_under_torchrun_spawn_and_bare_variables() {
    for peer in [NEWEST, OLDEST] {
        let torch = need!(Installation::new(peer));
        let mut torchrun = torch.command(&need!(peer_path(peer, "torchrun")));
        torchrun.args([
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "--no-python",
        ]);
        torch.join_under(&mut torchrun, &[]);

        let folder = tempdir().unwrap();
        let file = format!("file://{}/store", folder.path().display());
        for method in [file, format!("tcp://127.0.0.1:{}", free_port())] {
            let spawned = finish(&mut torch.script("join.py", &["spawn", &method]));
            assert_joined(&spawned.assert_success().stdout);
        }

        let port = free_port().to_string();
        let mut ranks = ["0", "1"].map(|rank| {
            let mut python = torch.script("join.py", &["launched"]);
            python.envs([("RANK", rank), ("WORLD_SIZE", "2")]);
            python.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)]);
            python
        });
        let finished = finish_all(spawn_all(&mut ranks));
        assert_joined(&String::from_iter(finished.iter().map(|it| &*it.assert_success().stdout)));
    }
}
