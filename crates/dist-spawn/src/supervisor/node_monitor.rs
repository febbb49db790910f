//! Keeps the supervisors of several nodes in step while their ranks run, so that they end together.
//!
//! A thread on each node regularly sums that node's status with the others' in an allreduce. It
//! wakes its supervisor through a pipe when any node is ending, or too few ranks are left.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use dist_comm::{Communicator, Op, Result};

use super::rank_counts::RankCounts;
use crate::output::print_message;
use crate::report::micros_now;

/// The longest time between two allreduces.
const INTERVAL: Duration = Duration::from_millis(250);

/// The monitoring thread of one generation.
pub(super) struct NodeMonitor {
    /// Becomes readable, for good, when the job must end.
    pub end_pipe: PipeReader,
    sender: mpsc::Sender<NodeStatus>,
    thread: JoinHandle<Result<Survivors>>,
}

/// The supervisors that are left at the end of a generation.
pub(super) struct Survivors {
    pub supervisors: Communicator,
    /// When they last lost one, in microseconds since the epoch.
    pub node_lost_at: Option<u64>,
}

/// What a supervisor tells its monitoring thread.
enum NodeStatus {
    /// This node has begun to end the job.
    Ending,
    /// The new counts of this node's ranks.
    Ranks(RankCounts),
}

impl NodeMonitor {
    pub fn start(
        supervisors: Communicator,
        ranks: usize,
        min_ranks: Option<usize>,
    ) -> io::Result<Self> {
        let ((end_pipe, end_writer), (sender, updates)) = (io::pipe()?, mpsc::channel());
        let counts = RankCounts { running: ranks as u64, ..RankCounts::default() };
        let body = move || run(supervisors, &updates, end_writer, counts, min_ranks);
        // The supervisors form a world too. `distworld where` looks for this thread's name to tell
        // a supervisor from a rank.
        let thread = std::thread::Builder::new().name("dist-nodes".into()).spawn(body)?;
        Ok(Self { end_pipe, sender, thread })
    }

    pub fn report_ending(&self) {
        let _ = self.sender.send(NodeStatus::Ending);
    }

    pub fn report_counts(&self, ranks: RankCounts) {
        let _ = self.sender.send(NodeStatus::Ranks(ranks));
    }

    /// Waits until all nodes' ranks have ended.
    pub fn finish(self) -> Result<Survivors> {
        drop(self.sender);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// The thread's loop. Returns once every node's ranks have ended. Returning an error drops
/// `end_writer`, which makes the pipe readable, and so ends the job too.
fn run(
    mut supervisors: Communicator,
    updates: &Receiver<NodeStatus>,
    mut end_writer: PipeWriter,
    mut own: RankCounts,
    min_ranks: Option<usize>,
) -> Result<Survivors> {
    let (mut is_ending, mut is_busy, mut has_signalled) = (false, true, false);
    let (mut before, mut node_lost_at) = (RankCounts::default(), None);
    loop {
        let first = updates.recv_timeout(INTERVAL);
        is_busy &= !matches!(first, Err(RecvTimeoutError::Disconnected));
        for status in first.into_iter().chain(updates.try_iter()) {
            match status {
                NodeStatus::Ending => is_ending = true,
                NodeStatus::Ranks(counts) => own = counts,
            }
        }
        let mut sums = [is_ending.into(), is_busy.into(), own.running, own.stopped, own.succeeded];
        if let Err(error) = supervisors.all_reduce(&mut sums, Op::Sum) {
            if min_ranks.is_none() {
                return Err(error);
            }
            node_lost_at = Some(micros_now());
            print_message(crate::error::Error::nodes(error));
            // Shrinking fails if this node is in a minority of the nodes. That minority may still
            // hold most of the ranks, so go on alone, and let the ranks' own shrink decide which
            // side continues.
            supervisors = supervisors.shrink().unwrap_or_else(|_| Communicator::alone());
            continue;
        }
        let [ending, busy, running, stopped, succeeded] = sums;
        let all = RankCounts { running, stopped, succeeded };
        if busy == 0 {
            return Ok(Survivors { supervisors, node_lost_at });
        }
        if !has_signalled
            && (ending > 0 || min_ranks.is_some_and(|least| all.should_end_job(before, least)))
        {
            has_signalled = end_writer.write_all(&[0]).is_ok();
        }
        before = all;
    }
}
