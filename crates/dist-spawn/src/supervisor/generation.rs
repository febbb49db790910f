//! Runs one generation of this node's ranks: starts them, waits for exits, signals and word from
//! other nodes, and ends them. [`Phase`] lists the steps from running to SIGKILL.
//!
//! Invariant: when [`Generation::run`] returns, by any path, no rank or descendant is left.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dist_comm::ErrorKind;
use dist_env::var;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::job_store::JobStore;
use super::node_monitor::NodeMonitor;
use super::rank_counts::RankCounts;
use super::{Job, environment};
use crate::blame::{BlameMessage, BlameReceiver};
use crate::error::Error;
use crate::output::{Output, input_for_rank_zero};
use crate::process::ProcessTree;
use crate::report::{Blame, RankRecord, micros_now, signal_name};
use crate::signals::{INTERRUPTIONS, Signals};
use crate::wait;

/// After a failure, how long the other ranks get to notice it and say so themselves.
const REPORT_WINDOW: Duration = Duration::from_millis(500);
/// Replaces [`REPORT_WINDOW`] while a rank that its peers blame is still running, since that rank's
/// own exit status is the best account of the failure.
const CULPRIT_REPORT_WINDOW: Duration = Duration::from_secs(3);
/// After the last rank has exited, how long its descendants (a `tee`, say) get to finish before
/// SIGTERM.
const DESCENDANT_GRACE: Duration = Duration::from_millis(200);
/// A second SIGINT kills the ranks at once. But one Ctrl-C can arrive twice, directly and through a
/// wrapper, so a SIGINT within this time of the first is ignored.
const INTERRUPT_DEBOUNCE: Duration = Duration::from_millis(200);
/// How long to wait for killed processes, which may be stuck in the kernel.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to check for exits when no SIGCHLD would announce them.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A post-mortem that is this old when the job begins to end was of a failure that the job survived.
const STALE_POST_MORTEM: Duration = Duration::from_secs(10);
/// How many running processes are tried for a post-mortem. The program may be no rank of ours at all.
const POST_MORTEM_CANDIDATES: usize = 4;

/// What happened on one node.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct NodeOutcome {
    pub records: Vec<RankRecord>,
    pub interrupted_by: Option<i32>,
    /// The signal arrived before anything else had begun to end the job, and so is the cause.
    pub signal_came_first: bool,
    /// Why some of its ranks' output could not be written.
    pub lost_output: Option<String>,
    /// When it last went on without another node, in microseconds since the epoch.
    pub node_lost_at: Option<u64>,
    /// What the ranks did last, as one of them found when it noticed the failure.
    pub post_mortem: Option<String>,
    /// The same as this node's supervisor found, later, if no rank of this node had told it.
    pub late_post_mortem: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The job began to end at the given time. The ranks get a moment to report a failure and exit
    /// by themselves.
    AwaitingReports(Instant),
    /// The ranks were signalled to end at the given time, and have the grace period to do so.
    Terminating(Instant),
    /// SIGKILL was sent at the given time.
    Killed(Instant),
    /// Something has outlived SIGKILL.
    Stuck,
}

pub(super) struct Generation<'a> {
    job: &'a Job<'a>,
    tree: ProcessTree,
    job_store: JobStore,
    blame_receiver: BlameReceiver,
    /// `None` inside a test runner, whose signals we must leave alone. Also `None` once a rank has
    /// outlived SIGKILL, so that a signal can end the supervisor.
    signals: Option<Signals>,
    output: Output,
    monitor: Option<NodeMonitor>,
    phase: Phase,
    last_rank_ended: Option<Instant>,
    sent_term: bool,
    counts: RankCounts,
    outcome: NodeOutcome,
}

impl<'a> Generation<'a> {
    pub fn run(
        job: &'a Job<'a>,
        job_store: JobStore,
        restarts: usize,
        command: &mut dyn FnMut(usize) -> Command,
    ) -> Result<NodeOutcome, Error> {
        let mut this = Self::new(job, job_store).map_err(Error::io("prepare to supervise"))?;
        for local_rank in 0..job.devices.len() {
            this.start(local_rank, restarts, command(job.nodes.first_rank + local_rank))?;
        }
        this.monitor = job
            .nodes
            .start_monitor(job.devices.len())
            .map_err(Error::io("watch the other nodes"))?;
        this.supervise();
        this.outcome.post_mortem = this.blame_receiver.post_mortem();

        let Self { tree, job_store, signals, mut output, monitor, mut outcome, .. } = this;
        drop(tree);
        // The rest can block on other nodes or on the reader of our output, so give signals their
        // default actions back. A signal that arrived just before must still prevent a restart.
        let late = signals.map(Signals::stop).unwrap_or_default();
        let interruption = late.into_iter().find(|signal| INTERRUPTIONS.contains(signal));
        outcome.interrupted_by = outcome.interrupted_by.or(interruption.map(Signal::as_raw));
        let forwarded = output.finish();
        for (record, tail) in outcome.records.iter_mut().zip(forwarded.tails) {
            record.stderr_tail = tail;
        }
        outcome.lost_output = forwarded.lost;
        outcome.node_lost_at = monitor.map_or(Ok(None), |monitor| job.nodes.finish(monitor))?;
        // Other nodes' ranks may have used our store until they ended, so it closes only now.
        drop(job_store);
        Ok(outcome)
    }

    fn new(job: &'a Job<'a>, job_store: JobStore) -> std::io::Result<Self> {
        Ok(Self {
            job,
            tree: ProcessTree::new()?,
            job_store,
            blame_receiver: BlameReceiver::new()?,
            signals: (!job.config.output.for_tests).then(Signals::listen).transpose()?,
            output: Output::start(&job.config.output)?,
            monitor: None,
            phase: Phase::Running,
            last_rank_ended: None,
            sent_term: false,
            counts: RankCounts::default(),
            outcome: NodeOutcome::default(),
        })
    }

    fn start(&mut self, local: usize, restarts: usize, mut command: Command) -> Result<(), Error> {
        let rank = self.job.nodes.first_rank + local;
        let program = command.get_program().into();
        environment::set(&mut command, self.job, &self.job_store, local, restarts);
        let reads = rank == 0 && !self.job.config.output.for_tests;
        command.stdin(if reads { input_for_rank_zero() } else { Stdio::null() });
        let spawn = || {
            command.env(var::SUPERVISOR_FD, self.blame_receiver.address()?);
            self.output.connect(rank, &mut command)?;
            self.tree.spawn(command, &self.job.cpus[local], self.blame_receiver.writer())
        };
        spawn().map_err(|cause| Error::Spawn { rank, program, cause })?;
        let pid = self.tree.children()[local].pid();
        let (device, cpus) = (self.job.devices[local], &self.job.cpus[local]);
        tracing::debug!(rank, pid, device, ?cpus, "started a rank");
        self.outcome.records.push(RankRecord { rank, pid: Some(pid), ..RankRecord::default() });
        Ok(())
    }

    fn supervise(&mut self) {
        loop {
            let signals = self.signals.as_mut().map(Signals::pending).unwrap_or_default();
            self.collect_exits();
            // A rank writes its blame before it exits. Reading the blame after the exits therefore
            // gets every message of the ranks that were just reaped.
            self.collect_blame();
            signals.into_iter().for_each(|signal| self.handle_signal(signal));
            if self.last_rank_ended.is_some()
                && (self.phase == Phase::Stuck || self.tree.has_ended())
            {
                return;
            }
            let due = self.escalate();
            self.sleep(due);
        }
    }

    fn collect_exits(&mut self) {
        let exited = self.tree.reap();
        let ended_at = micros_now();
        for local in exited {
            let status = self.tree.children()[local].status.unwrap_or_default();
            let killed = status.signal() == Some(libc::SIGKILL);
            let record = &mut self.outcome.records[local];
            (record.wait_status, record.ended_at) = (status.into_raw(), ended_at);
            record.tolerated = killed && self.job.config.victims.contains(&record.rank);
            record.ended_by_supervisor = match self.phase {
                Phase::Running | Phase::AwaitingReports(_) => false,
                // The supervisor has sent no SIGKILL yet, so a rank that died of one was killed by
                // something else.
                Phase::Terminating(_) => !killed,
                Phase::Killed(_) | Phase::Stuck => true,
            };
            let RankRecord { rank, pid, ended_by_supervisor, .. } = *record;
            tracing::info!(
                rank,
                pid,
                fate = record.describe_exit(),
                ended_by_supervisor,
                "a rank ended"
            );
            if !ended_by_supervisor {
                self.job_store.declare_exited(rank, &format!("it {}", record.describe_exit()));
            }
            match self.job.config.min_ranks {
                _ if !record.failed() => {}
                None => self.begin_ending(),
                Some(least) if self.phase == Phase::Running => self.output.print_message(format!(
                    "{} {}; the job goes on while {least} rank(s) do",
                    record.name(),
                    record.describe_exit()
                )),
                Some(_) => {}
            }
        }
        if let Some(least) = self.job.config.min_ranks {
            let counts = RankCounts::of(self.tree.children(), &self.outcome.records);
            let before = std::mem::replace(&mut self.counts, counts);
            match &self.monitor {
                Some(monitor) => monitor.report_counts(counts),
                None if counts.should_end_job(before, least) => self.begin_ending(),
                None => {}
            }
        }
        if self.tree.running().next().is_none() {
            self.last_rank_ended.get_or_insert_with(Instant::now);
        }
    }

    fn collect_blame(&mut self) {
        let now = micros_now();
        for (order, BlameMessage { reporter, culprit }) in (0..).zip(self.blame_receiver.take()) {
            let local = reporter.checked_sub(self.job.nodes.first_rank);
            let Some(record) = local.and_then(|l| self.outcome.records.get_mut(l)) else {
                continue;
            };
            let Some(culprit) = culprit else {
                tracing::debug!(rank = reporter, "a rank has recovered");
                record.recovered_from = record.blame.take().or(record.recovered_from.take());
                continue;
            };
            tracing::debug!(witness = reporter, culprit, "a rank blames a peer");
            if culprit != reporter {
                // Keep only a rank's first blame, since its later errors follow from that failure.
                record.blame.get_or_insert(Blame { culprit, at: now + order });
            }
        }
    }

    fn begin_ending(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::AwaitingReports(Instant::now());
            self.blame_receiver.forget_post_mortem_older_than(STALE_POST_MORTEM);
            // Descendants can be found only through their living parents, and the ranks may exit at
            // any moment now.
            self.tree.track_descendants();
            self.monitor.iter().for_each(NodeMonitor::report_ending);
        }
    }

    fn handle_signal(&mut self, signal: Signal) {
        match signal {
            // Only the ranks get these. Their descendants most likely have no handler, and would
            // die of them.
            Signal::USR1 | Signal::USR2 => self.tree.signal_children(signal),
            Signal::WINCH => {
                self.output.resize();
                self.tree.signal_children(signal);
            }
            // A stopped supervisor could not hear from its launcher that the job is to go on.
            Signal::TSTP if self.job.is_over_ssh => self.tree.signal_all(Signal::STOP),
            Signal::CONT if self.job.is_over_ssh => self.tree.resume_all(),
            Signal::TSTP => {
                self.tree.signal_all(Signal::STOP);
                // Returns when the shell resumes us.
                let _ = signal_hook::low_level::raise(libc::SIGSTOP);
                self.tree.resume_all();
            }
            _ if INTERRUPTIONS.contains(&signal) => {
                self.outcome.signal_came_first |= self.phase == Phase::Running;
                let repeated = self.outcome.interrupted_by.is_some();
                self.outcome.interrupted_by.get_or_insert(signal.as_raw());
                self.begin_ending();
                match self.phase {
                    Phase::Terminating(since) if repeated && signal == Signal::INT => {
                        if since.elapsed() > INTERRUPT_DEBOUNCE {
                            self.kill();
                        }
                    }
                    _ => self.terminate(signal),
                }
            }
            // The rest have done their job by waking us.
            _ => {}
        }
    }

    /// Takes the next step (SIGTERM, SIGKILL, reporting stuck ranks) if it is due, and returns when
    /// the earliest step is due.
    fn escalate(&mut self) -> Option<Instant> {
        let descendants_due = self.last_rank_ended.map(|at| at + DESCENDANT_GRACE);
        let term_at = match self.phase {
            Phase::AwaitingReports(at) if descendants_due.is_none() => {
                Some(at + if self.awaits_culprit() { CULPRIT_REPORT_WINDOW } else { REPORT_WINDOW })
            }
            _ => descendants_due.filter(|_| !self.sent_term),
        };
        let kill_at = match self.phase {
            Phase::Terminating(at) => Some(at + self.job.config.grace_period()),
            _ => None,
        };
        let stuck_at = match self.phase {
            Phase::Killed(at) => Some(at + KILL_TIMEOUT),
            _ => None,
        };
        let now = Instant::now();
        if stuck_at.is_some_and(|at| at <= now) {
            self.report_stuck();
        } else if kill_at.is_some_and(|at| at <= now) {
            self.kill();
        } else if term_at.is_some_and(|at| at <= now) {
            self.ask_for_post_mortem();
            self.terminate(Signal::TERM);
        }
        term_at.into_iter().chain(kill_at).chain(stuck_at).min()
    }

    /// Ranks that compute have noticed no failure, and so have made no post-mortem. One of them is asked
    /// before they are ended.
    fn ask_for_post_mortem(&mut self) {
        let is_failing = matches!(self.phase, Phase::AwaitingReports(_));
        if !is_failing || self.blame_receiver.post_mortem().is_some() {
            return;
        }
        let running = self.tree.running().filter(|child| !child.stopped);
        let mut answers =
            running.take(POST_MORTEM_CANDIDATES).map(|child| dist_comm::post_mortem(child.pid()));
        let is_no_rank =
            |error: &dist_comm::Error| matches!(error.kind(), ErrorKind::InvalidArgument(_));
        let answer = answers.find(|answer| !answer.as_ref().is_err_and(is_no_rank));
        self.outcome.late_post_mortem = answer.and_then(Result::ok);
    }

    /// Whether a rank of this node that a peer has blamed is still running.
    fn awaits_culprit(&self) -> bool {
        let mut blamed = self.outcome.records.iter().filter_map(|record| record.blame.as_ref());
        blamed.any(|blame| {
            let local = blame.culprit.checked_sub(self.job.nodes.first_rank);
            let child = local.and_then(|local| self.tree.children().get(local));
            child.is_some_and(|child| child.status.is_none() && !child.stopped)
        })
    }

    fn terminate(&mut self, signal: Signal) {
        if let Phase::Running | Phase::AwaitingReports(_) = self.phase {
            self.phase = Phase::Terminating(Instant::now());
            for (record, child) in self.outcome.records.iter_mut().zip(self.tree.children()) {
                record.was_stopped = child.stopped && child.status.is_none();
            }
        }
        tracing::info!(signal = signal_name(signal.as_raw()), "ending the ranks");
        self.sent_term |= signal == Signal::TERM;
        self.tree.signal_all(signal);
        // A stopped process cannot act on the signal.
        self.tree.resume_all();
    }

    fn kill(&mut self) {
        tracing::info!(signal = "SIGKILL", "ending the ranks");
        (self.phase, self.sent_term) = (Phase::Killed(Instant::now()), true);
        self.tree.kill_all();
    }

    /// Gives up on processes that have outlived SIGKILL. Descendants are left behind. A rank is
    /// still waited for, but with signals back at their default actions, so that the user can end
    /// the supervisor.
    fn report_stuck(&mut self) {
        self.phase = Phase::Stuck;
        for (record, child) in self.outcome.records.iter().zip(self.tree.children()) {
            if child.status.is_none() {
                self.signals = None;
                self.output.print_message(format!(
                    "{} has not died {KILL_TIMEOUT:?} after SIGKILL; it is stuck in the kernel or \
                     held by a debugger. Waiting for it; a signal now ends the supervisor",
                    record.name()
                ));
            }
        }
    }

    fn sleep(&mut self, due: Option<Instant>) {
        let poll_interval = if self.signals.is_none() || self.last_rank_ended.is_some() {
            Some(POLL_INTERVAL)
        } else {
            self.tree.has_leaderless_groups().then_some(Duration::from_secs(1))
        };
        let deadline =
            due.into_iter().chain(poll_interval.map(|after| Instant::now() + after)).min();
        let monitor = self.monitor.as_ref().filter(|_| self.phase == Phase::Running);
        let end_pipe = monitor.map(|monitor| monitor.end_pipe.as_fd());
        let others = [Some(self.blame_receiver.as_fd()), self.signals.as_ref().map(AsFd::as_fd)];
        let ready =
            wait::readable(end_pipe.into_iter().chain(others.into_iter().flatten()), deadline);
        if end_pipe.is_some() && ready[0] {
            self.begin_ending();
        }
    }
}
