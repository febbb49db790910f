//! How a job ended: each rank's exit, the root cause, and the text that reports them.

mod root_cause;

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use root_cause::RootCause;

/// How one rank ended.
#[derive(Debug, Clone)]
pub struct RankExit(RankRecord);

/// What a supervisor knows of one of its ranks. Supervisors of several nodes exchange these.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct RankRecord {
    pub rank: usize,
    /// `None` if its node's supervisor was lost. `wait_status` is then a placeholder.
    pub pid: Option<u32>,
    /// Set only in a job of several nodes.
    pub host: Option<String>,
    pub wait_status: i32,
    /// When the exit was seen, in microseconds since the epoch. It is wall-clock time because it is
    /// compared between hosts.
    pub ended_at: u64,
    pub ended_by_supervisor: bool,
    /// It was stopped by a signal when the supervisor began to end the job.
    pub was_stopped: bool,
    /// Its failure does not fail the job: the minimum of ranks succeeded without it, or a test
    /// killed it on purpose.
    pub tolerated: bool,
    pub blame: Option<Blame>,
    /// The last blame that it withdrew, by going on after the failure.
    pub recovered_from: Option<Blame>,
    pub stderr_tail: Vec<String>,
}

/// A rank's report that the peer `culprit` made it fail, and when the supervisor read that, in
/// microseconds since the epoch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Blame {
    pub culprit: usize,
    pub at: u64,
}

/// The time as records hold it.
pub(crate) fn micros_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}

impl RankRecord {
    fn status(&self) -> ExitStatus {
        ExitStatus::from_raw(self.wait_status)
    }

    /// What is known of a rank whose node was lost.
    pub fn lost(rank: usize, ended_at: u64) -> Self {
        Self { rank, pid: None, wait_status: 1 << 8, ended_at, ..Self::default() }
    }

    pub fn succeeded(&self) -> bool {
        self.status().success()
    }

    /// Whether it ended badly before the supervisor asked it to end.
    pub fn failed(&self) -> bool {
        !self.status().success() && !self.ended_by_supervisor && !self.tolerated
    }

    pub fn describe_exit(&self) -> String {
        if self.pid.is_none() {
            "was lost with its node".into()
        } else {
            describe_exit(self.status())
        }
    }

    /// As in "rank 2 (pid 4711)".
    pub fn name(&self) -> String {
        let host = self.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let place = self.pid.map(|pid| format!(" (pid {pid}{host})")).unwrap_or_default();
        format!("rank {}{place}", self.rank)
    }

    fn write_tail(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.stderr_tail.is_empty() {
            f.write_str("; its last lines on stderr:")?;
        }
        self.stderr_tail.iter().try_for_each(|line| write!(f, "\n  | {line}"))
    }

    fn exit_code(&self) -> u8 {
        let status = self.status();
        status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }
}

/// As in "exited with code 3" or "was killed by SIGSEGV".
pub(crate) fn describe_exit(status: ExitStatus) -> String {
    let core = if status.core_dumped() { " (core dumped)" } else { "" };
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with code {code}"),
        (_, signal) => format!("was killed by {}{core}", signal_name(signal.unwrap_or(0))),
    }
}

pub(crate) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), str::to_owned)
}

impl RankExit {
    /// Its rank in the world.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// Its process id, on its own host. `None` if it was lost with its node.
    pub fn pid(&self) -> Option<u32> {
        self.0.pid
    }

    /// Its exit code, or the signal that ended it. A rank that was lost with its node counts as
    /// having exited with 1.
    pub fn status(&self) -> ExitStatus {
        self.0.status()
    }

    /// Whether it was still running when the supervisor ended the job.
    pub fn ended_by_supervisor(&self) -> bool {
        self.0.ended_by_supervisor
    }

    /// Its last lines on stderr. For a rank of another node they are empty, unless the report
    /// quotes that rank.
    pub fn stderr_tail(&self) -> &[String] {
        &self.0.stderr_tail
    }
}

/// How a supervised job ended. `Display` gives the root cause in a few lines.
#[derive(Debug, Clone)]
#[must_use = "a job that failed is still `Ok`; check the report"]
pub struct Report {
    ranks: Vec<RankExit>,
    cause: Option<RootCause>,
    /// The failed ranks that the job had gone on without, before its root cause.
    outlived: Vec<usize>,
    interrupted_by: Option<i32>,
    /// Why some of the ranks' output could not be written.
    lost_output: Option<String>,
    post_mortem: Option<String>,
    restarts: usize,
}

impl Report {
    /// `records` are in rank order, and `interrupted_by` is a signal that a supervisor got.
    pub(crate) fn new(
        records: Vec<RankRecord>,
        min_ranks: Option<usize>,
        interrupted_by: Option<i32>,
        restarts: usize,
    ) -> Self {
        let cause = root_cause::find(&records, min_ranks);
        let outlived = cause.filter(|_| min_ranks.is_some());
        let outlived = outlived.map_or(Vec::new(), |cause| cause.outlived(&records));
        let ranks = records.into_iter().map(RankExit).collect();
        Self {
            ranks,
            cause,
            outlived,
            interrupted_by,
            lost_output: None,
            post_mortem: None,
            restarts,
        }
    }

    pub(crate) fn set_post_mortem(&mut self, text: Option<String>) {
        self.post_mortem = text;
    }

    pub(crate) fn set_lost_output(&mut self, why: Option<String>) {
        self.lost_output = why;
    }

    /// Blames no rank, for a job that a signal to a supervisor ended. Ranks may have failed all the
    /// same: those on other nodes fail before their own supervisors hear of the signal, and with a
    /// minimum of ranks the job had already gone on without those that failed earlier.
    pub(crate) fn clear_root_cause(&mut self) {
        self.cause = None;
    }

    /// The ranks whose last lines `Display` shows.
    pub(crate) fn quoted_ranks(&self) -> Vec<usize> {
        self.cause.iter().flat_map(|cause| [cause.culprit, cause.failed]).collect()
    }

    pub(crate) fn set_tail(&mut self, rank: usize, lines: Vec<String>) {
        self.ranks[rank].0.stderr_tail = lines;
    }

    /// Whether a restart could help: a rank failed, and nobody asked the job to stop.
    pub(crate) fn is_retriable(&self) -> bool {
        self.cause.is_some() && self.interrupted_by.is_none()
    }

    /// Whether every rank exited with code 0, or the [minimum](crate::Config::min_ranks) did, and
    /// the supervisor could write all the output that passed through it.
    pub fn success(&self) -> bool {
        self.have_ranks_succeeded() && self.lost_output.is_none()
    }

    fn have_ranks_succeeded(&self) -> bool {
        self.ranks.iter().all(|exit| exit.status().success() || exit.0.tolerated)
    }

    /// Every rank of the last generation, on all nodes, in rank order.
    pub fn ranks(&self) -> &[RankExit] {
        &self.ranks
    }

    /// The rank at the root of the failure, rather than one that failed because of it. `None`
    /// if the ranks succeeded, or were ended by a signal to the supervisor.
    #[doc(alias = "root_cause")]
    pub fn culprit(&self) -> Option<&RankExit> {
        self.cause.map(|cause| &self.ranks[cause.culprit])
    }

    /// How many times the ranks were started again.
    pub fn restarts(&self) -> usize {
        self.restarts
    }

    /// The code that a supervising program should exit with: 0, the root cause's code, or 128
    /// plus the number of the signal that was the cause. It is 1 if only output was lost.
    pub fn exit_code(&self) -> u8 {
        match (self.cause, self.interrupted_by) {
            _ if self.have_ranks_succeeded() => self.lost_output.is_some().into(),
            // The status may come from another node, which can send any number. A failed job must
            // still not exit with 0.
            (Some(cause), _) => self.ranks[cause.failed].0.exit_code().max(1),
            (None, Some(signal)) => 128 | signal as u8,
            (None, None) => 1,
        }
    }

    /// Prints the root cause on stderr if the job failed, and returns the
    /// [`exit_code`](Self::exit_code) for `main`. Like a shell, it is silent about a SIGPIPE that
    /// came because the reader of standard output has left.
    #[doc(alias = "print_and_exit_code")]
    pub fn conclude(&self) -> ExitCode {
        self.complaint().into_iter().for_each(crate::output::print_message);
        self.exit_code().into()
    }

    /// What [`conclude`](Self::conclude) prints.
    pub(crate) fn complaint(&self) -> Option<String> {
        let is_sigpipe = |exit: &RankExit| exit.status().signal() == Some(libc::SIGPIPE);
        let is_expected = self.lost_output.is_none()
            && self.culprit().is_some_and(is_sigpipe)
            && crate::output::has_reader_left();
        (!self.success() && !is_expected).then(|| self.to_string())
    }

    fn write_cause(&self, f: &mut fmt::Formatter<'_>, cause: RootCause) -> fmt::Result {
        let culprit = &self.ranks[cause.culprit].0;
        write!(f, "{} ", culprit.name())?;
        if culprit.was_stopped {
            write!(f, "was stopped by a signal")?;
        } else if culprit.ended_by_supervisor {
            write!(f, "made its peers fail, and was ended by the supervisor")?;
        } else if culprit.status().success() {
            write!(f, "exited with code 0 while its peers still needed it")?;
        } else {
            write!(f, "{}", culprit.describe_exit())?;
        }
        culprit.write_tail(f)?;
        if cause.failed != cause.culprit {
            let reporter = &self.ranks[cause.failed].0;
            write!(f, "\n  because of it, rank {} {}", reporter.rank, reporter.describe_exit())?;
            reporter.write_tail(f)?;
        }
        let others = || self.ranks.iter().map(|exit| &exit.0).filter(|r| r.rank != culprit.rank);
        let failed = others().filter(|record| record.failed()).count() - self.outlived.len();
        let ended = others().filter(|record| record.ended_by_supervisor).count();
        if failed + ended > 0 {
            write!(
                f,
                "\n  of the other ranks, {failed} failed too and the supervisor ended {ended}"
            )?;
        }
        if let [first, rest @ ..] = &self.outlived[..] {
            let first = &self.ranks[*first].0;
            let (name, exit) = (first.name(), first.describe_exit());
            write!(f, "\n  the job had gone on without {name}, which {exit}")?;
            if !rest.is_empty() {
                write!(f, ", and without {} more", rest.len())?;
            }
        }
        self.post_mortem
            .iter()
            .flat_map(|text| text.lines())
            .try_for_each(|line| write!(f, "\n  {line}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // This comes first, since ranks may have failed only because they could not write.
        if let Some(why) = &self.lost_output {
            write!(f, "output was lost: {why}\n  ")?;
        }
        match (self.cause, self.interrupted_by) {
            _ if self.have_ranks_succeeded() => {
                match self.ranks.iter().filter(|exit| exit.0.succeeded()).count() {
                    all if all == self.ranks.len() => {
                        write!(f, "all {all} rank(s) exited with code 0")
                    }
                    some => write!(f, "{some} of {} ranks exited with code 0", self.ranks.len()),
                }
            }
            (Some(cause), _) => self.write_cause(f, cause),
            (None, Some(signal)) => write!(f, "the job was ended by {}", signal_name(signal)),
            (None, None) => write!(f, "the job was ended by the supervisor"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_was_lost_with_its_node_has_no_pid() {
        let report = Report::new(vec![RankRecord::lost(0, 0)], None, None, 0);
        assert_eq!(report.to_string(), "rank 0 was lost with its node");
        assert_eq!((report.ranks()[0].pid(), report.exit_code()), (None, 1));
    }
}
