//! A dial: the attempts to connect to one peer. Decides which address to try next and when, and whether
//! the peer's host has refused.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use socket2::SockAddr;

use crate::progress::TICK;

/// An attempt that nothing has answered makes way for the next after this long. The time doubles with
/// each round through the addresses.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(500);
/// The pause after a round of failed attempts. It grows fourfold with each round, up to a tick.
const FIRST_PAUSE: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(super) struct Dial {
    /// Shared memory whose descriptor is sent along with the client's proof.
    pub memory: Option<Arc<OwnedFd>>,
    /// The connection of the current attempt, and when that began.
    pub attempt: Option<(Token, Duration)>,
    /// When the next attempt is due, while there is none.
    pub next_attempt: Duration,
    pub since: Duration,
    pub last_failure: Option<String>,
    addresses: Vec<SockAddr>,
    /// Whether the first address is known to lead to the peer's host.
    is_first_proven: bool,
    failures: usize,
    /// How many of the latest attempts in a row were refused.
    refusals: usize,
}

impl Dial {
    /// `proven` is an address at which the peer's host has been met before.
    pub(super) fn new(
        mut addresses: Vec<SockAddr>,
        proven: Option<IpAddr>,
        memory: Option<Arc<OwnedFd>>,
        now: Duration,
    ) -> Self {
        let is_proven = |address: &SockAddr| address.as_socket().map(|it| it.ip()) == proven;
        addresses.sort_by_key(|address| !is_proven(address));
        let is_first_proven = addresses.first().is_some_and(is_proven);
        Self { memory, addresses, is_first_proven, since: now, ..Self::default() }
    }

    pub(super) fn address(&self) -> &SockAddr {
        &self.addresses[self.failures % self.addresses.len()]
    }

    /// Records that the attempt failed. Returns whether the peer's own host has refused. One of several
    /// addresses may lead to another host, as that of a container bridge does, so its refusal alone says
    /// nothing.
    pub(super) fn fail(&mut self, error: &io::Error, now: Duration) -> bool {
        let (count, address) = (self.addresses.len(), self.address().as_socket());
        let address = address.map_or("its local socket".to_owned(), |it| it.to_string());
        let is_refused =
            matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound);
        let is_proven = self.is_first_proven && self.failures.is_multiple_of(count);
        self.refusals = if is_refused { self.refusals + 1 } else { 0 };
        (self.attempt, self.last_failure) = (None, Some(format!("{address}: {error}")));
        self.failures += 1;
        self.next_attempt = match self.failures.is_multiple_of(count) {
            true => now + (FIRST_PAUSE * (1 << (2 * self.rounds()))).min(TICK),
            false => now,
        };
        is_refused && (is_proven || self.refusals >= count)
    }

    /// The peer has proved itself at the current address, so its other addresses are dropped.
    pub(super) fn on_challenge(&mut self) {
        self.addresses = vec![self.address().clone()];
    }

    /// Whether another attempt would do better than this one, which is given up to `longest`.
    /// `is_connected` says that a host has accepted it.
    pub(super) fn is_attempt_stale(
        &self,
        now: Duration,
        longest: Duration,
        is_connected: bool,
    ) -> bool {
        let limit = (ATTEMPT_TIMEOUT * (1 << self.rounds())).min(longest.max(ATTEMPT_TIMEOUT));
        (self.addresses.len() > 1 || !is_connected)
            && self.attempt.is_some_and(|(_, start)| now - start >= limit)
    }

    fn rounds(&self) -> u32 {
        (self.failures / self.addresses.len()).min(6) as u32
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{ConnectionRefused, TimedOut};
    use std::net::SocketAddr;

    use super::*;

    #[test]
    fn a_refusal_counts_only_if_it_must_have_come_from_the_peers_host() {
        let addresses = ["172.17.0.1:9", "10.0.0.2:9"].map(|it| it.parse::<SocketAddr>().unwrap());
        let refusals = |proven, errors: [io::ErrorKind; 3]| {
            let mut dial =
                Dial::new(addresses.map(Into::into).into(), proven, None, Duration::ZERO);
            errors.map(|error| dial.fail(&error.into(), Duration::ZERO))
        };
        assert_eq!(refusals(None, [ConnectionRefused, TimedOut, ConnectionRefused]), [false; 3]);
        assert_eq!(refusals(None, [ConnectionRefused; 3]), [false, true, true]);
        let errors = [TimedOut, ConnectionRefused, ConnectionRefused];
        assert_eq!(refusals(Some(addresses[1].ip()), errors), [false, false, true]);
    }
}
