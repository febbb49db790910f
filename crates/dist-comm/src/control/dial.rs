//! The attempts to reach one peer: which address next, when, and when to give up.
//!
//! Opens no socket and reads no clock.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use socket2::SockAddr;

use crate::types::ExitReason;

/// An attempt that gets no answer makes way for the next address after this long, more on each lap.
const PATIENCE: Duration = Duration::from_millis(500);
/// A peer that refuses has usually just left. This gives its goodbye, and the cause, time to arrive.
const GRACE: Duration = Duration::from_millis(200);

pub(super) struct Dial {
    /// Sent along with the proof.
    pub memory: Option<Arc<OwnedFd>>,
    /// The connection of the current attempt, and when that began.
    pub attempt: Option<(Token, Duration)>,
    addresses: Vec<SockAddr>,
    since: Duration,
    failures: usize,
    refusal: Option<String>,
    last_failure: Option<String>,
}

impl Dial {
    pub(super) fn new(
        addresses: Vec<SockAddr>,
        memory: Option<Arc<OwnedFd>>,
        now: Duration,
    ) -> Self {
        Self {
            memory,
            attempt: None,
            addresses,
            since: now,
            failures: 0,
            refusal: None,
            last_failure: None,
        }
    }

    pub(super) fn address(&self) -> &SockAddr {
        &self.addresses[self.failures % self.addresses.len()]
    }

    /// Notes that the attempt failed. Returns whether to try again at once, rather than on the next tick.
    pub(super) fn fail(&mut self, error: &io::Error) -> bool {
        let address = self
            .address()
            .as_socket()
            .map_or("its local socket".to_owned(), |address| address.to_string());
        let failure = format!("{address}: {error}");
        if matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) {
            self.refusal.get_or_insert(failure.clone());
        }
        (self.attempt, self.last_failure) = (None, Some(failure));
        self.failures += 1;
        !self.failures.is_multiple_of(self.addresses.len())
    }

    /// The right peer has answered, so earlier refusals came from other addresses than its own.
    pub(super) fn answered(&mut self) {
        self.addresses = vec![self.address().clone()];
        self.refusal = None;
    }

    pub(super) fn is_attempt_stale(&self, now: Duration) -> bool {
        let laps = (self.failures / self.addresses.len()).min(6) as u32;
        self.addresses.len() > 1
            && self.attempt.is_some_and(|(_, start)| now - start >= PATIENCE * (1 << laps))
    }

    /// What has become of the peer, once that is clear. `is_connected` says that the current attempt
    /// reached its kernel.
    pub(super) fn verdict(
        &self,
        now: Duration,
        timeout: Duration,
        is_connected: bool,
    ) -> Option<ExitReason> {
        let waited = now - self.since;
        if let Some(refusal) = &self.refusal
            && self.failures >= 2 * self.addresses.len()
            && waited >= GRACE
        {
            return Some(ExitReason::Refused(refusal.clone()));
        }
        (waited >= timeout).then(|| match &self.last_failure {
            _ if is_connected => ExitReason::Silent(timeout),
            Some(failure) => ExitReason::Unreachable(failure.clone()),
            None => ExitReason::Unreachable(format!("no answer in {timeout:.1?}")),
        })
    }
}
