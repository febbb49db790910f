//! Jobs of the `faults` scenario that no launcher watches, so only the ranks can notice a fault.
//!
//! Each rank follows a script of steps, which `src/bin/rank/faults.rs` lists.

use std::io::Write;
use std::process::{ChildStdin, Command, Stdio};
use std::time::{Duration, SystemTime};

use crate::errors::{Expected, Failure, SEPARATOR};
use crate::joining::{free_port, rank_vars};
use crate::layout::Layout;
use crate::{Finished, Process, finish_all, rank, wait_all};

/// One command of the rank program for each rank, with rank 0 serving a store on loopback. The peer
/// timeout is past every test's deadline, so that by default no timeout can explain an error.
pub fn commands(scenario: &str, layout: Layout, size: usize) -> Vec<Command> {
    let store = format!("tcp://127.0.0.1:{}", free_port());
    let command = |index: usize| {
        let mut command = rank(scenario);
        command.envs(rank_vars(index, size, &store));
        command.envs([layout.variable(), ("DIST_PEER_TIMEOUT", "600")]);
        command
    };
    (0..size).map(command).collect()
}

/// Running ranks. One that has failed stays alive until [`finish`](Self::finish), so that no rank
/// can learn of a failure from another's exit.
pub struct ScriptedJob {
    /// In rank order.
    pub ranks: Vec<Process>,
    cues: Vec<ChildStdin>,
}

impl ScriptedJob {
    /// Starts a rank for each script, and waits until all have joined.
    #[track_caller]
    pub fn start(layout: Layout, variables: &[(&str, &str)], scripts: &[&str]) -> Self {
        Self::of(commands("faults", layout, scripts.len()), variables, scripts)
    }

    /// The same with the caller's commands, which already name the scenario.
    #[track_caller]
    pub fn of(commands: Vec<Command>, variables: &[(&str, &str)], scripts: &[&str]) -> Self {
        let spawn = |(mut command, script): (Command, &&str)| {
            command.args(script.split_whitespace()).envs(variables.iter().copied());
            Process::spawn(command.stdin(Stdio::piped()))
        };
        let mut ranks: Vec<_> = commands.into_iter().zip(scripts).map(spawn).collect();
        wait_all(&ranks, "joined");
        Self { cues: ranks.iter_mut().map(Process::stdin).collect(), ranks }
    }

    /// Lets these ranks past their next `cue` step. Returns when that was.
    #[track_caller]
    pub fn cue(&self, ranks: impl IntoIterator<Item = usize>) -> SystemTime {
        let now = SystemTime::now();
        for rank in ranks {
            let written = (&self.cues[rank]).write_all(b"\n");
            written.unwrap_or_else(|_| panic!("rank {rank} has exited: {}", self.ranks[rank]));
        }
        now
    }

    /// Waits for a rank's first error.
    #[track_caller]
    pub fn failure(&self, rank: usize) -> Failure {
        let line = self.ranks[rank].wait_for_line(SEPARATOR);
        Failure::parse(&line).unwrap_or_else(|| panic!("a garbled line: {line}"))
    }

    /// Panics unless each of `witnesses` gets the expected error, and its next call blames the same
    /// rank. Returns how long after `since` the last got it.
    #[track_caller]
    pub fn assert_blamed(
        &self,
        witnesses: impl IntoIterator<Item = usize>,
        expected: &Expected,
        since: SystemTime,
    ) -> Duration {
        let mut slowest = Duration::ZERO;
        for rank in witnesses {
            let (failure, process) = (self.failure(rank), &self.ranks[rank]);
            assert!(failure.is(expected), "rank {rank} should get {expected:?}: {process}");
            let again = format!("afterwards {:?}", Err::<(), _>(failure.culprit()));
            assert_eq!(process.wait_for_line("afterwards"), again, "{process}");
            slowest = slowest.max(failure.at().duration_since(since).unwrap_or_default());
        }
        slowest
    }

    /// Lets every rank run to its end.
    #[track_caller]
    pub fn finish(self) -> Vec<Finished> {
        drop(self.cues);
        finish_all(self.ranks)
    }
}
