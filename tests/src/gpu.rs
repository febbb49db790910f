//! Starts the ranks of the `gpu` program, on real GPUs or on the stand-in for the driver and NCCL.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::errors::Expected;
use crate::joining::rank_vars;
use crate::{Finished, Process, command, finish_all};

/// The ranks of one scenario. No supervisor watches them, so each must end by itself.
pub struct Job {
    ranks: Vec<Command>,
    folder: TempDir,
    limit: Duration,
}

impl Job {
    /// On a machine with this many `gpus`. With too few for a GPU each, all ranks share the first.
    pub fn new(program: &Path, gpus: usize, size: usize, scenario: &[&str]) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let rank = |rank: usize| {
            let mut command = command(program);
            command.arg("rank").args(scenario).env("TMPDIR", folder.path());
            command.envs(rank_vars(rank, size, format!("file://{}", folder.path().display())));
            command.env("DIST_JOB_ID", "gpu").env("DIST_BACKEND", "nccl");
            if gpus < size {
                // NCCL then takes each rank for a host of its own, and uses TCP between them.
                command.env("DIST_DEVICE", "0").env("NCCL_HOSTID", format!("rank-{rank}"));
                command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_NET", "Socket");
                command.env("NCCL_IB_DISABLE", "1").env("NCCL_MAX_CTAS", "2");
            }
            command
        };
        Self { ranks: (0..size).map(rank).collect(), folder, limit: Duration::from_secs(120) }
    }

    /// One command that starts all the ranks. It keeps this process's variables, which srun needs.
    pub fn launched(launcher: &[String], program: &Path, scenario: &[&str]) -> Self {
        let mut command = Command::new(&launcher[0]);
        command.args(&launcher[1..]).arg(program).arg("rank").args(scenario);
        let folder = tempfile::tempdir().expect("a temporary folder");
        Self { ranks: vec![command], folder, limit: Duration::from_secs(120) }
    }

    /// Sets a variable for every rank.
    pub fn var(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.ranks.iter_mut().for_each(|rank| _ = rank.env(name, &value));
        self
    }

    /// Sets a variable for one rank.
    pub fn var_of(mut self, rank: usize, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.ranks[rank].env(name, value);
        self
    }

    /// Replaces the deadline of 120 s.
    pub fn deadline(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Waits for every rank to end.
    #[track_caller]
    pub fn run(self) -> Outcome {
        self.run_without(usize::MAX)
    }

    /// Waits for all but one rank, and then kills that one.
    #[track_caller]
    pub fn run_without(mut self, stuck: usize) -> Outcome {
        let spawn = |rank: &mut Command| Process::spawn(rank).deadline(self.limit);
        let mut ranks: Vec<_> = self.ranks.iter_mut().map(spawn).collect();
        let stuck = (stuck < ranks.len()).then(|| (stuck, ranks.remove(stuck)));
        let mut finished = finish_all(ranks);
        if let Some((rank, process)) = stuck {
            process.signal(crate::Signal::KILL);
            finished.insert(rank, process.finish());
        }
        drop(self.folder);
        for rank in &finished {
            assert!(!rank.stdout.contains("stand-in: violation"), "{rank}");
        }
        Outcome(finished)
    }
}

/// What each rank left.
pub struct Outcome(pub Vec<Finished>);

impl Outcome {
    /// Panics unless every rank finished its scenario, and every send met its receive.
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        let is_well = |rank: &Finished| {
            rank.status.success()
                && rank.stdout.contains("finished")
                && !rank.stdout.contains("stand-in: unmatched")
                && !rank.stdout.contains("stand-in: stale")
        };
        assert!(self.0.iter().all(is_well), "{self}");
        self
    }

    /// Panics unless each of `witnesses` ended with the expected error.
    #[track_caller]
    pub fn assert_error(&self, witnesses: &[usize], expected: &Expected) -> &Self {
        for &witness in witnesses {
            let rank = &self.0[witness];
            assert!(
                rank.status.code() == Some(1) && rank.count_errors(expected) > 0,
                "rank {witness} should get {expected:?}: {self}"
            );
        }
        self
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0
            .iter()
            .enumerate()
            .try_for_each(|(rank, left)| write!(f, "\n=== rank {rank}: {left}"))
    }
}

/// A value of `LD_LIBRARY_PATH` under which the stand-in has these names. It is beside the calling test.
pub fn stand_in_as(names: &[&str]) -> OsString {
    let test = std::env::current_exe().expect("the test has a path");
    let library = test.with_file_name("libgpu_stand_in.so");
    assert!(library.exists(), "cargo has not built {}", library.display());
    let folder: PathBuf = test.with_file_name(format!("stand-in-{}", names.join("-")));
    std::fs::create_dir_all(&folder).expect("a folder beside the test");
    for name in names {
        match std::os::unix::fs::symlink("../libgpu_stand_in.so", folder.join(name)) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => panic!("{error}"),
            _ => {}
        }
    }
    folder.into()
}

/// The driver's names. cudarc tries the first before the second.
pub const DRIVER: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

/// [`stand_in_as`] the driver, and as NCCL by the one name that its pip wheel has.
pub fn stand_in() -> OsString {
    stand_in_as(&[DRIVER[0], DRIVER[1], "libnccl.so.2"])
}
