//! Starts one generation of this node's ranks, sleeps until something happens, and ends them.
//!
//! Invariant: when [`Generation::run`] returns, by any path, no rank or descendant is left.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use dist_env::var;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::signals::Signals;
use super::tally::Tally;
use super::venue::Venue;
use super::watch::Watch;
use super::{Job, environment};
use crate::blame::Inbox;
use crate::error::Error;
use crate::output::{Output, input_for_rank_zero};
use crate::process::Family;
use crate::report::{Blame, Record, signal_name};
use crate::wait;

/// After a failure, how long the other ranks get to notice it and say so themselves.
const SETTLE: Duration = Duration::from_millis(500);
/// The same for a rank that its peers blame, whose own exit status is worth waiting for.
const SETTLE_CULPRIT: Duration = Duration::from_secs(3);
/// After the last rank, how long its children get to finish unasked, as a `tee` would.
const SETTLE_LEFTOVERS: Duration = Duration::from_millis(200);
/// One Ctrl-C can arrive twice, directly and through a wrapper.
const SAME_INTERRUPT: Duration = Duration::from_millis(200);
/// How long to wait for killed processes, which may be stuck in the kernel.
const GIVE_UP: Duration = Duration::from_secs(5);
/// How often to look when no signal would tell us.
const LOOK: Duration = Duration::from_millis(10);
/// The signals that end a job.
const INTERRUPTIONS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// What happened on one node.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub records: Vec<Record>,
    pub interrupted_by: Option<i32>,
    /// Nothing else had begun to end the job.
    pub signal_came_first: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// A rank has failed, at the given time.
    Settling(Instant),
    /// The ranks were asked to end.
    Ending(Instant),
    Killed(Instant),
    /// Something has outlived SIGKILL.
    Stuck,
}

pub(super) struct Generation<'a> {
    job: &'a Job<'a>,
    family: Family,
    venue: Venue,
    inbox: Inbox,
    /// None inside a test runner, whose signals are not ours to take, and once we are stuck.
    signals: Option<Signals>,
    output: Output,
    watch: Option<Watch>,
    phase: Phase,
    last_rank_ended: Option<Instant>,
    sent_term: bool,
    tally: Tally,
    outcome: Outcome,
}

impl<'a> Generation<'a> {
    pub fn run(
        job: &'a Job<'a>,
        venue: Venue,
        restarts: usize,
        command: &mut dyn FnMut(usize) -> Command,
    ) -> Result<Outcome, Error> {
        let mut this = Self::new(job, venue).map_err(Error::io("prepare to supervise"))?;
        for local_rank in 0..job.devices.len() {
            this.start(local_rank, restarts, command(job.nodes.first_rank + local_rank))?;
        }
        this.watch =
            job.nodes.watch(job.devices.len()).map_err(Error::io("watch the other nodes"))?;
        this.supervise();

        let Self { family, venue, signals, mut output, watch, mut outcome, .. } = this;
        drop(family);
        // What follows can wait on others, so signals act on this process again. One that has just
        // come must still prevent a restart.
        let late = signals.map(Signals::stop).unwrap_or_default();
        let interruption = late.into_iter().find(|signal| INTERRUPTIONS.contains(signal));
        outcome.interrupted_by = outcome.interrupted_by.or(interruption.map(Signal::as_raw));
        for (record, tail) in outcome.records.iter_mut().zip(output.finish()) {
            record.stderr_tail = tail;
        }
        watch.map_or(Ok(()), |watch| job.nodes.finish(watch))?;
        // Only now, since other nodes' ranks may have needed our store.
        drop(venue);
        Ok(outcome)
    }

    fn new(job: &'a Job<'a>, venue: Venue) -> std::io::Result<Self> {
        Ok(Self {
            job,
            family: Family::new()?,
            venue,
            inbox: Inbox::new()?,
            signals: (!job.config.output.for_tests).then(Signals::listen).transpose()?,
            output: Output::start(&job.config.output)?,
            watch: None,
            phase: Phase::Running,
            last_rank_ended: None,
            sent_term: false,
            tally: Tally::default(),
            outcome: Outcome::default(),
        })
    }

    fn start(&mut self, local: usize, restarts: usize, mut command: Command) -> Result<(), Error> {
        let rank = self.job.nodes.first_rank + local;
        let program = command.get_program().into();
        environment::set(&mut command, self.job, &self.venue, local, restarts);
        let reads = rank == 0 && !self.job.config.output.for_tests;
        command.stdin(if reads { input_for_rank_zero() } else { Stdio::null() });
        let spawn = || {
            command.env(var::SUPERVISOR_FD, self.inbox.address()?);
            self.output.connect(rank, &mut command)?;
            self.family.spawn(command, &self.job.cpus[local], self.inbox.writer())
        };
        spawn().map_err(|cause| Error::Spawn { rank, program, cause })?;
        let pid = self.family.children()[local].pid();
        let (device, cpus) = (self.job.devices[local], &self.job.cpus[local]);
        tracing::debug!(rank, pid, device, ?cpus, "started a rank");
        self.outcome.records.push(Record { rank, pid: Some(pid), ..Record::default() });
        Ok(())
    }

    fn supervise(&mut self) {
        loop {
            let signals = self.signals.as_mut().map(Signals::pending).unwrap_or_default();
            self.collect_exits();
            // After the exits, so that we hold every note of the ranks that have exited.
            self.collect_blame();
            signals.into_iter().for_each(|signal| self.forward(signal));
            if self.last_rank_ended.is_some()
                && (self.phase == Phase::Stuck || self.family.is_gone())
            {
                return;
            }
            let due = self.escalate();
            self.sleep(due);
        }
    }

    fn collect_exits(&mut self) {
        let exited = self.family.reap();
        let ended_at = micros_now();
        for local in exited {
            let status = self.family.children()[local].status.unwrap_or_default();
            let killed = status.signal() == Some(libc::SIGKILL);
            let record = &mut self.outcome.records[local];
            (record.wait_status, record.ended_at) = (status.into_raw(), ended_at);
            record.excused = killed && self.job.config.victims.contains(&record.rank);
            record.ended_by_supervisor = match self.phase {
                Phase::Running | Phase::Settling(_) => false,
                // We have sent no SIGKILL yet, so that is somebody else's doing.
                Phase::Ending(_) => !killed,
                Phase::Killed(_) | Phase::Stuck => true,
            };
            let Record { rank, pid, ended_by_supervisor, .. } = *record;
            tracing::info!(rank, pid, fate = record.fate(), ended_by_supervisor, "a rank ended");
            if !ended_by_supervisor {
                self.venue.declare_exited(rank, &format!("it {}", record.fate()));
            }
            match self.job.config.min_ranks {
                _ if !record.failed() => {}
                None => self.begin_ending(),
                Some(least) if self.phase == Phase::Running => self.output.say(format!(
                    "{} {}; the job goes on while {least} rank(s) do",
                    record.name(),
                    record.fate()
                )),
                Some(_) => {}
            }
        }
        if let Some(least) = self.job.config.min_ranks {
            let tally = Tally::of(self.family.children(), &self.outcome.records);
            let before = std::mem::replace(&mut self.tally, tally);
            match &self.watch {
                Some(watch) => watch.tell_of(tally),
                None if tally.calls_for_ending(before, least) => self.begin_ending(),
                None => {}
            }
        }
        if self.family.running().next().is_none() {
            self.last_rank_ended.get_or_insert_with(Instant::now);
        }
    }

    fn collect_blame(&mut self) {
        let now = micros_now();
        for (order, note) in self.inbox.take().into_iter().enumerate() {
            tracing::debug!(witness = note.witness, culprit = note.culprit, "a rank blames a peer");
            let local = note.witness.checked_sub(self.job.nodes.first_rank);
            let Some(record) = local.and_then(|l| self.outcome.records.get_mut(l)) else {
                continue;
            };
            if note.culprit != note.witness {
                // Only the first: later errors follow from it.
                let at = now + order as u64;
                record.blame.get_or_insert(Blame { culprit: note.culprit, at });
            }
        }
    }

    fn begin_ending(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Settling(Instant::now());
            // While their parents, which may exit any moment now, still lead us to them.
            self.family.adopt_descendants();
            self.watch.iter().for_each(Watch::tell_of_ending);
        }
    }

    fn forward(&mut self, signal: Signal) {
        match signal {
            // Not to their children, which would die of it.
            Signal::USR1 | Signal::USR2 => self.family.signal_children(signal),
            Signal::WINCH => {
                self.output.resize();
                self.family.signal_children(signal);
            }
            Signal::TSTP => {
                self.family.signal_all(Signal::STOP);
                // Returns when the shell resumes us.
                let _ = signal_hook::low_level::raise(libc::SIGSTOP);
                self.family.resume_all();
            }
            _ if INTERRUPTIONS.contains(&signal) => {
                self.outcome.signal_came_first |= self.phase == Phase::Running;
                let repeated = self.outcome.interrupted_by.is_some();
                self.outcome.interrupted_by.get_or_insert(signal.as_raw());
                self.begin_ending();
                match self.phase {
                    Phase::Ending(since) if repeated && signal == Signal::INT => {
                        if since.elapsed() > SAME_INTERRUPT {
                            self.kill();
                        }
                    }
                    _ => self.ask_to_end(signal),
                }
            }
            // SIGCHLD has done its job by waking us.
            _ => {}
        }
    }

    /// Takes the next step towards the end if it is due, and returns when one will be.
    fn escalate(&mut self) -> Option<Instant> {
        let leftovers = self.last_rank_ended.map(|at| at + SETTLE_LEFTOVERS);
        let term_at = match self.phase {
            Phase::Settling(at) if leftovers.is_none() => {
                Some(at + if self.awaits_culprit() { SETTLE_CULPRIT } else { SETTLE })
            }
            _ => leftovers.filter(|_| !self.sent_term),
        };
        let kill_at = match self.phase {
            Phase::Ending(at) => Some(at + self.job.config.grace_period()),
            _ => None,
        };
        let give_up_at = match self.phase {
            Phase::Killed(at) => Some(at + GIVE_UP),
            _ => None,
        };
        let now = Instant::now();
        if give_up_at.is_some_and(|at| at <= now) {
            self.give_up();
        } else if kill_at.is_some_and(|at| at <= now) {
            self.kill();
        } else if term_at.is_some_and(|at| at <= now) {
            self.ask_to_end(Signal::TERM);
        }
        term_at.into_iter().chain(kill_at).chain(give_up_at).min()
    }

    fn awaits_culprit(&self) -> bool {
        let mut blamed = self.outcome.records.iter().filter_map(|record| record.blame.as_ref());
        blamed.any(|blame| {
            let local = blame.culprit.checked_sub(self.job.nodes.first_rank);
            let child = local.and_then(|local| self.family.children().get(local));
            child.is_some_and(|child| child.status.is_none() && !child.stopped)
        })
    }

    fn ask_to_end(&mut self, signal: Signal) {
        if let Phase::Running | Phase::Settling(_) = self.phase {
            self.phase = Phase::Ending(Instant::now());
            for (record, child) in self.outcome.records.iter_mut().zip(self.family.children()) {
                record.was_stopped = child.stopped && child.status.is_none();
            }
        }
        tracing::info!(signal = signal_name(signal.as_raw()), "ending the ranks");
        self.sent_term |= signal == Signal::TERM;
        self.family.signal_all(signal);
        // A stopped process cannot act on the signal.
        self.family.resume_all();
    }

    fn kill(&mut self) {
        tracing::info!(signal = "SIGKILL", "ending the ranks");
        (self.phase, self.sent_term) = (Phase::Killed(Instant::now()), true);
        self.family.kill_all();
    }

    /// Descendants are left behind, but a rank is waited for, in a way that the user can end.
    fn give_up(&mut self) {
        self.phase = Phase::Stuck;
        for (record, child) in self.outcome.records.iter().zip(self.family.children()) {
            if child.status.is_none() {
                self.signals = None;
                self.output.say(format!(
                    "{} has not died {GIVE_UP:?} after SIGKILL; it is stuck in the kernel or held by \
                     a debugger. Waiting for it; a signal now ends the supervisor",
                    record.name()
                ));
            }
        }
    }

    fn sleep(&mut self, due: Option<Instant>) {
        let look = if self.signals.is_none() || self.last_rank_ended.is_some() {
            Some(LOOK)
        } else {
            self.family.has_leftovers().then_some(Duration::from_secs(1))
        };
        let deadline = due.into_iter().chain(look.map(|look| Instant::now() + look)).min();
        let watch = self.watch.as_ref().filter(|_| self.phase == Phase::Running);
        let alarm = watch.map(|watch| watch.alarm.as_fd());
        let others = [Some(self.inbox.as_fd()), self.signals.as_ref().map(AsFd::as_fd)];
        let ready = wait::readable(alarm.into_iter().chain(others.into_iter().flatten()), deadline);
        if alarm.is_some() && ready[0] {
            self.begin_ending();
        }
    }
}

fn micros_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}
