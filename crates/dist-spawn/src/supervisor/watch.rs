//! The supervisors of several nodes compare their states while ranks run, so that they end together.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use dist_comm::{Communicator, Op, Result};

use super::tally::Tally;
use crate::output::say;

/// How often they compare.
const ROUND: Duration = Duration::from_millis(250);

/// The comparing during one generation.
pub(super) struct Watch {
    /// Becomes readable, for good, when the job must end.
    pub alarm: PipeReader,
    news: mpsc::Sender<News>,
    thread: JoinHandle<Result<Communicator>>,
}

enum News {
    Ending,
    Ranks(Tally),
}

impl Watch {
    pub fn start(
        supervisors: Communicator,
        ranks: usize,
        min_ranks: Option<usize>,
    ) -> io::Result<Self> {
        let ((alarm, ring), (news, inbox)) = (io::pipe()?, mpsc::channel());
        let tally = Tally { running: ranks as u64, ..Tally::default() };
        let compare = move || compare(supervisors, &inbox, ring, tally, min_ranks);
        // By this name `distworld where` knows that we are no rank.
        let thread = std::thread::Builder::new().name("dist-nodes".into()).spawn(compare)?;
        Ok(Self { alarm, news, thread })
    }

    pub fn tell_of_ending(&self) {
        let _ = self.news.send(News::Ending);
    }

    pub fn tell_of(&self, ranks: Tally) {
        let _ = self.news.send(News::Ranks(ranks));
    }

    /// Waits until all nodes' ranks have ended. Returns the supervisors that are left.
    pub fn finish(self) -> Result<Communicator> {
        drop(self.news);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// An error drops `ring`, which raises the alarm as well.
fn compare(
    mut supervisors: Communicator,
    inbox: &Receiver<News>,
    mut ring: PipeWriter,
    mut own: Tally,
    min_ranks: Option<usize>,
) -> Result<Communicator> {
    let (mut is_ending, mut is_busy, mut has_rung) = (false, true, false);
    let mut before = Tally::default();
    loop {
        let first = inbox.recv_timeout(ROUND);
        is_busy &= !matches!(first, Err(RecvTimeoutError::Disconnected));
        for news in first.into_iter().chain(inbox.try_iter()) {
            match news {
                News::Ending => is_ending = true,
                News::Ranks(tally) => own = tally,
            }
        }
        let mut sums = [is_ending.into(), is_busy.into(), own.running, own.stopped, own.succeeded];
        if let Err(error) = supervisors.all_reduce(&mut sums, Op::Sum) {
            if min_ranks.is_none() {
                return Err(error);
            }
            say(crate::error::Error::nodes(error));
            // A minority of the nodes may have most of the ranks, whose own election decides.
            supervisors = supervisors.shrink().unwrap_or_else(|_| Communicator::alone());
            continue;
        }
        let [ending, busy, running, stopped, succeeded] = sums;
        let all = Tally { running, stopped, succeeded };
        if busy == 0 {
            return Ok(supervisors);
        }
        if !has_rung
            && (ending > 0 || min_ranks.is_some_and(|least| all.calls_for_ending(before, least)))
        {
            has_rung = ring.write_all(&[0]).is_ok();
        }
        before = all;
    }
}
