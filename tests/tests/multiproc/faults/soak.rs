//! Seeded rounds in which a rank is killed or stopped at a random moment. `cargo xtask soak` runs many.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dist_tests::errors::{Expected, kind};
use dist_tests::layout::Layout;
use dist_tests::soak::{many_seeds, soak};
use dist_tests::unsupervised::commands;
use dist_tests::{
    Finished, Process, Signal, eventually, is_alive, is_stopped, rank_path, send_signal,
    supervised, to_pid,
};

const PEER_TIMEOUT: Duration = Duration::from_secs(3);
const INIT_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Launch {
    Supervisor,
    /// No launcher; rank 0 serves the store.
    Port,
    /// No launcher; a file store.
    Folder,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    Kill,
    /// Stopped, and resumed in time.
    Pause,
    /// Stopped until the other ranks have ended.
    Stop,
    KillSupervisor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Join,
    Work,
    Leave,
}

#[derive(Debug)]
struct Round {
    seed: u64,
    size: usize,
    layout: Layout,
    launch: Launch,
    victim: usize,
    blow: Blow,
    phase: Phase,
    /// From the start of the phase.
    micros: u64,
}

impl Round {
    fn new(seed: u64) -> Self {
        use {Blow::*, Launch::*, Phase::*};
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, launch) = (random.usize(2..=6), [Supervisor, Port, Folder][random.usize(..3)]);
        let blows = [Kill, Kill, Pause, Stop, KillSupervisor];
        // About as long as the phase lasts on a busy machine.
        let (phase, longest) =
            [(Join, 60e3_f64), (Join, 60e3), (Work, 100e3), (Work, 100e3), (Leave, 3e3)]
                [random.usize(..5)];
        Self {
            seed,
            size,
            layout: Layout::FOR_FAULTS[random.usize(..3)],
            launch,
            victim: random.usize(..size),
            blow: blows[random.usize(..if launch == Supervisor { 5 } else { 4 })],
            phase,
            micros: (longest * random.f64().powi(3)) as u64,
        }
    }

    /// Returns how the round ended, for the tally.
    fn play(&self) -> String {
        let scratch = tempfile::tempdir().unwrap();
        let outcome = match self.launch {
            Launch::Supervisor => self.supervised(scratch.path()),
            _ => self.unsupervised(scratch.path()),
        };
        let left: Vec<_> = scratch.path().read_dir().unwrap().collect();
        assert!(left.is_empty(), "files are left: {left:?}");
        format!("{:?} in {:?}: {outcome}", self.blow, self.phase)
    }

    fn prepare<'c>(&self, command: &'c mut Command, scratch: &Path) -> &'c mut Command {
        let Self { seed, victim, blow, phase, micros, .. } = self;
        command.args(format!("{seed} {victim} {blow:?} {phase:?} {micros}").split(' '));
        // Only a blow that needs a timeout gets one that a test could wait for.
        let seconds =
            |is_needed, limit: Duration| if is_needed { limit.as_secs() } else { 600 }.to_string();
        let is_missed =
            *blow == Blow::Stop || (*blow == Blow::Kill && self.launch != Launch::Supervisor);
        command.env("DIST_PEER_TIMEOUT", seconds(*blow == Blow::Stop, PEER_TIMEOUT));
        command.env("DIST_INIT_TIMEOUT", seconds(is_missed && *phase == Phase::Join, INIT_TIMEOUT));
        command.envs([self.layout.variable()]).env("TMPDIR", scratch).current_dir(scratch)
    }

    fn unsupervised(&self, scratch: &Path) -> &'static str {
        let start = |command: &mut Command| {
            command.envs((self.launch == Launch::Folder).then_some(("DIST_RENDEZVOUS", scratch)));
            Process::spawn(command)
        };
        let mut ranks: Vec<_> = commands("soak", self.layout, self.size)
            .iter_mut()
            .map(|command| start(self.prepare(command, scratch)))
            .collect();
        let pids: Vec<_> = ranks.iter().map(Process::pid).collect();
        let victim = ranks.remove(self.victim);
        if self.blow == Blow::Pause {
            self.resume(stopped(&victim));
        }
        let survivors: Vec<_> = ranks.into_iter().map(finish_alone).collect();
        if self.blow == Blow::Stop {
            send_signal(stopped(&victim), Signal::CONT);
        }
        let victim = finish_alone(victim);
        assert_no_names_left(&pids);

        for rank in survivors.iter().chain([&victim]) {
            assert!(!rank.stderr.contains("panicked at"), "{rank}");
            assert!(rank.status.success() || self.blow != Blow::Pause, "{rank}");
        }
        let failed = || survivors.iter().filter(|rank| !rank.status.success());
        for rank in failed() {
            let mut named = blamed(rank.assert_code(1));
            // One that loses the store has no connection yet on which to say so. It is simply gone.
            if let Some(other) = named.filter(|&other| other != self.victim)
                && let other = &survivors[other - usize::from(other > self.victim)]
                && rank.count_errors(&kind("PeerUnreachable")) > 0
                && other.count_errors(&kind("Rendezvous::Closed").mentioning("rank 0")) > 0
            {
                named = blamed(other);
            }
            assert_eq!(named, Some(self.victim), "{rank}\nthe victim: {victim}");
        }
        if self.launch == Launch::Folder
            && self.blow != Blow::Pause
            && !victim.stdout.contains("joined")
        {
            // Nobody can tell that the store is no longer in use. The next job must clear it away.
            let next: Vec<_> =
                commands("faults", self.layout, self.size).iter_mut().map(start).collect();
            next.into_iter().for_each(|rank| _ = rank.finish().assert_success());
        }
        match failed().next() {
            None => "the other ranks finished",
            Some(rank) if rank.stdout.contains("joined") => "a call named the victim",
            Some(_) => "joining named the victim",
        }
    }

    fn supervised(&self, scratch: &Path) -> &'static str {
        let mut command = supervised(&format!("-n {}", self.size));
        // Each rank has a child, which must end too.
        command.args(["sh", "-c"]);
        command.arg(r#"sleep 600 & echo "rank $$"; exec "$0" soak "$@""#).arg(rank_path());
        let job = Process::spawn(self.prepare(&mut command, scratch));
        if self.blow == Blow::Pause {
            self.resume(stopped(&job));
        }
        let pids = || -> Vec<u32> {
            job.stdout()
                .lines()
                .filter_map(|line| line.strip_prefix("rank ")?.parse().ok())
                .collect()
        };
        if self.blow == Blow::Stop {
            // If the victim is the last rank alive and the others needed nothing of it, nothing has failed.
            let victim = striker(&job);
            eventually("the other ranks have ended", || {
                job.status().is_some()
                    || (pids().len() == self.size
                        && pids().iter().all(|&pid| pid == victim || !is_alive(pid)))
            });
            eventually("the job ends", || {
                if is_stopped(victim) && !job.stderr().contains("error: ") {
                    let _ = rustix::process::kill_process(to_pid(victim), Signal::CONT);
                }
                job.status().is_some()
            });
        }
        job.wait_for_no_survivors();
        assert_no_names_left(&pids());
        let job = job.finish();
        assert!(!job.stderr.contains("panicked at"), "{job}");
        match self.blow {
            Blow::KillSupervisor => {
                assert_eq!(job.status.code(), None, "{job}");
                "nothing outlived the supervisor"
            }
            Blow::Pause | Blow::Stop if job.status.success() => "the other ranks finished",
            Blow::Pause => panic!("{job}"),
            Blow::Kill | Blow::Stop => {
                job.assert_code(if self.blow == Blow::Kill { 137 } else { 1 });
                job.assert_stderr(&format!("distworld: rank {} (pid ", self.victim));
                "the supervisor named the victim"
            }
        }
    }

    fn resume(&self, pid: u32) {
        std::thread::sleep(Duration::from_millis(self.seed % 8 * 60));
        send_signal(pid, Signal::CONT);
    }
}

/// The rank that its error blames. The error of a closed store has no culprit, so there it is the
/// store's server, which only the text names.
fn blamed(rank: &Finished) -> Option<usize> {
    let error = rank.assert_error(&Expected::default()).errors().pop()?;
    if error.culprit().is_some() {
        return error.culprit();
    }
    let (_, rest) = error.text.split_once("rank ")?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn striker(job: &Process) -> u32 {
    job.wait_for_pids("striking ", 1)[0]
}

fn stopped(job: &Process) -> u32 {
    let pid = striker(job);
    eventually("the victim has stopped", || is_stopped(pid));
    pid
}

/// Unlike `finish`, this kills nothing that is left.
fn finish_alone(rank: Process) -> Finished {
    rank.wait_for_no_survivors();
    rank.finish()
}

/// Looks for shared memory, and for local sockets with the names of these processes.
fn assert_no_names_left(pids: &[u32]) {
    let names = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    let files: Vec<_> =
        names.filter(|file| file.file_name().to_string_lossy().contains("distworld")).collect();
    assert!(files.is_empty(), "files are left: {files:?}");
    eventually("no socket is left", || {
        let sockets = std::fs::read("/proc/net/unix").unwrap();
        let sockets = String::from_utf8_lossy(&sockets);
        pids.iter().all(|pid| !sockets.contains(&format!("distworld.{pid}.")))
    });
}

#[test]
fn a_few_rounds() {
    soak(0..8, 4, Round::new, Round::play);
}

#[test]
#[ignore = "cargo xtask soak"]
fn many_rounds() {
    soak(many_seeds(0..500), 4, Round::new, Round::play);
}
