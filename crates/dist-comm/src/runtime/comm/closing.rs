//! What a rank owes when it closes a communicator: to finish what it has begun, and to say what it
//! could not.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Instant;

use super::CommState;
use crate::link::Closing;
use crate::types::{Cause, Error, ErrorKind, ExitReason};
use crate::util::{lock, notify};

/// Keeps the error of a dropped request, in case the program never learns of it.
#[derive(Default)]
pub(super) struct Unclaimed {
    first: Mutex<Option<String>>,
    /// How many errors have been made for calls, less those that nobody took.
    claimed_errors: AtomicI64,
    /// Set if the library itself uses the communicator, and leaves calls unfinished by design.
    is_quiet: AtomicBool,
}

impl Unclaimed {
    pub(super) fn count_error(&self) {
        self.claimed_errors.fetch_add(1, Ordering::Relaxed);
    }
}

impl CommState {
    /// The error of a call whose request was dropped fails the communicator, so that it is not lost.
    /// `call` words the call, unless its scope will return the error.
    pub(crate) fn on_unclaimed(&self, error: &Error, call: Option<String>) {
        if let Some(call) = call.filter(|_| !matches!(error.kind(), ErrorKind::Closed)) {
            self.unclaimed.claimed_errors.fetch_sub(1, Ordering::Relaxed);
            lock(&self.unclaimed.first)
                .get_or_insert_with(|| format!("{call} failed: {}", error.kind()));
        }
        // Such a receive was cancelled, and any other call that timed out has failed it already.
        if !matches!(error.kind(), ErrorKind::Timeout { .. }) {
            self.fail_with(error.kind().clone());
        }
    }

    /// Turns off the warnings about what is left unfinished when it closes.
    #[cfg(feature = "nccl")]
    pub(crate) fn keep_quiet(&self) {
        self.unclaimed.is_quiet.store(true, Ordering::Relaxed);
    }

    /// Finishes the pending sends and collectives, which peers wait for, unless that takes past `end`.
    /// Warns of one that it gives up, or that has failed unseen.
    pub(crate) fn flush(&self, end: Instant) {
        let (process, context) = (&self.process, self.group.context);
        let is_flushed = || {
            // In this order, since a task that ends adds the next one of its queue to the tasks.
            (self.failure().is_some() || self.queue.lock().unfinished() == 0)
                && !process.progress.tasks.pending().iter().any(|task| task.is_owed_on(context))
                && process.with_links(|links| links.is_flushed(context))
        };
        let is_done = is_flushed()
            || process.wait_until(end, || {
                process.progress.progress_all(false);
                is_flushed()
            });
        let given_up = (!is_done).then(|| {
            let send = process.with_links(|links| links.a_pending_send(context));
            let send = send.map(|send| self.describe_request(&send));
            let call = send.or_else(|| self.queue.lock().running.map(|call| call.to_string()))?;
            let limit = process.options.peer_timeout;
            Some(format!(
                "gave up {call}, which no peer had matched after {limit:.1?}; wait for its request, or \
                 raise DIST_PEER_TIMEOUT"
            ))
        });
        let Unclaimed { first, claimed_errors, is_quiet } = &self.unclaimed;
        let unseen = lock(first).take().filter(|_| claimed_errors.load(Ordering::Relaxed) <= 0);
        let warning = given_up.flatten().or(unseen.map(|it| format!("never learnt that {it}")));
        if let Some(warning) = warning.filter(|_| !is_quiet.load(Ordering::Relaxed)) {
            notify(format_args!(
                "rank {} closed a communicator and {warning}",
                process.me.world_rank
            ));
        }
        // A collective may have sent all its part already, and a late peer would then finish it alone.
        if !is_done && self.queue.lock().unfinished() > 0 {
            self.announce(&Cause::Exited(self.group.rank, ExitReason::Left));
        }
    }

    /// Fails it as closed, and has the links forget it. If it `is_in_use`, threads that are asleep in its
    /// calls are woken.
    pub(crate) fn close_links(&self, is_in_use: bool) {
        let is_quiet = self.unclaimed.is_quiet.load(Ordering::Relaxed);
        // A pending call that sees the failure closes the links as after one, which tells no peer. So the
        // failure is set under the links' lock, to make sure that an orderly close comes first.
        let is_orderly = self.process.with_links(|links| {
            let is_orderly = self.failure.set(ErrorKind::Closed).is_ok();
            let orderly = if is_quiet { Closing::Quiet } else { Closing::Orderly };
            links.close(
                self.group.context,
                if is_orderly { orderly } else { Closing::AfterFailure },
            );
            is_orderly
        });
        if is_orderly && is_in_use {
            self.end_waits();
        }
        self.process.protocol.on_failure();
    }
}
