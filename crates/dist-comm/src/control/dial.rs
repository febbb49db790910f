//! A dial: the attempts to connect to one peer. Decides which address to try next, when, and when
//! to give up.
//!
//! Opens no socket and reads no clock.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use socket2::SockAddr;

use crate::types::ExitReason;

/// If the peer has several addresses, an unfinished attempt makes way for the next after this long.
/// The time doubles with each round through the addresses.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(500);
/// A peer that refuses connections has usually just exited. Waiting this long before reporting the
/// refusal lets its own `Exited` event, which has the real reason, arrive first.
const REFUSAL_GRACE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Dial {
    /// Shared memory whose descriptor is sent along with the client's proof.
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
        Self { memory, addresses, since: now, ..Self::default() }
    }

    pub(super) fn address(&self) -> &SockAddr {
        &self.addresses[self.failures % self.addresses.len()]
    }

    /// Records that the attempt failed. Returns whether to try again at once, and not on the next
    /// tick.
    pub(super) fn fail(&mut self, error: &io::Error) -> bool {
        let address = self.address().as_socket();
        let address = address.map_or("its local socket".to_owned(), |it| it.to_string());
        let failure = format!("{address}: {error}");
        if matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) {
            self.refusal.get_or_insert(failure.clone());
        }
        (self.attempt, self.last_failure) = (None, Some(failure));
        self.failures += 1;
        !self.failures.is_multiple_of(self.addresses.len())
    }

    /// The peer has proved itself at the current address. Its other addresses are dropped, and so
    /// are earlier refusals, which may have come from another host that has one of those addresses.
    pub(super) fn on_challenge(&mut self) {
        self.addresses = vec![self.address().clone()];
        self.refusal = None;
    }

    pub(super) fn is_attempt_stale(&self, now: Duration) -> bool {
        let rounds = (self.failures / self.addresses.len()).min(6) as u32;
        self.addresses.len() > 1
            && self.attempt.is_some_and(|(_, start)| now - start >= ATTEMPT_TIMEOUT * (1 << rounds))
    }

    /// Why the peer counts as lost, once it is time to give up. `is_connected` says that the peer's
    /// kernel has accepted the current attempt, so that it is the process which does not answer.
    pub(super) fn exit_reason(
        &self,
        now: Duration,
        timeout: Duration,
        is_connected: bool,
    ) -> Option<ExitReason> {
        let waited = now - self.since;
        if let Some(refusal) = &self.refusal
            && self.failures >= 2 * self.addresses.len()
            && waited >= REFUSAL_GRACE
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
