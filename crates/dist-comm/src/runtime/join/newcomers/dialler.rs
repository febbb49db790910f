//! A newcomer's side of joining: it finds a listener that answers, and waits there for a ticket.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_env::{Endpoint, Key};
use dist_rdzv::dial::{Role, is_altered, open, resolve};

use super::channel::{Channel, OtherMark};
use super::{RENEW_AFTER, Request, Terms, Ticket, can_be_dialled, not_admitted};
use crate::runtime::join::record::OTHER_BUILD;
use crate::types::{Member, Result};

/// How long one address gets to answer, before the next is tried.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after all addresses have failed, and how often a wait looks at the newcomers' own world.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Dialler<'a> {
    listeners: &'a [Endpoint],
    key: Key,
    start: Instant,
    deadline: Instant,
    /// What is left to try of this round through the listeners, last first.
    addresses: Vec<SocketAddr>,
    next_listener: usize,
    /// What went wrong at each address, for the error.
    failures: BTreeMap<String, String>,
}

/// A listener that has proved the key.
pub(crate) struct Answer {
    pub terms: Terms,
    pub address: SocketAddr,
    /// This host's address on the connection.
    pub local_ip: Option<IpAddr>,
    channel: Channel,
}

impl<'a> Dialler<'a> {
    pub(crate) fn new(listeners: &'a [Endpoint], key: Key, deadline: Instant) -> Self {
        let (start, (addresses, next_listener, failures)) = (Instant::now(), Default::default());
        Self { listeners, key, start, deadline, addresses, next_listener, failures }
    }

    /// Gets the job's terms from the first listener that answers.
    pub(crate) fn inquire(&mut self) -> Result<Answer> {
        let answer =
            self.ask(&Request { members: Vec::new(), secret_check: 0 }, self.deadline, &|| Ok(()))?;
        // A firewall may open the listener's port alone. Finding that out here spares the job a trial.
        let reach =
            |address: &SocketAddr| open(*address, Instant::now() + ANSWER_TIMEOUT).map(drop);
        let mut outcomes =
            answer.terms.addresses.iter().map(|it| reach(it).map_err(|why| format!("{it}: {why}")));
        match outcomes
            .next()
            .map(|first| first.or_else(|why| outcomes.find(Result::is_ok).unwrap_or(Err(why))))
        {
            // The listener may just have died, and so is asked again.
            Some(Err(why)) if reach(&answer.address).is_ok() => Err(not_admitted(format!(
                "the rank that listens at {} cannot be reached at its own port ({why}); ranks connect to \
                 each other on any port, so open those, or check DIST_IFACE and DIST_LISTEN",
                answer.address
            ))),
            _ => Ok(answer),
        }
    }

    /// Waits until a grow takes the request of `members`, who have formed their world under `terms`, or
    /// until `check` fails. Gives `None` if the job has been started anew, and so has other terms.
    pub(crate) fn wait(
        &mut self,
        members: &[Arc<Member>],
        terms: &Terms,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Option<Ticket>> {
        let request =
            Request { members: members.to_vec(), secret_check: terms.parameters.secret.check() };
        loop {
            // A job of which no listener is left has most likely ended.
            let patience = Instant::now() + terms.peer_timeout.max(RENEW_AFTER);
            let Answer { terms: theirs, address, mut channel, .. } =
                self.ask(&request, patience, check)?;
            if theirs.parameters.secret.check() != request.secret_check {
                return Ok(None);
            }
            tracing::debug!(%address, "waiting to be admitted");
            let renewal = self.deadline.min(Instant::now() + RENEW_AFTER);
            let received = loop {
                check()?;
                match channel.receive::<Ticket>(renewal.min(Instant::now() + PAUSE)) {
                    Err(error)
                        if error.kind() == io::ErrorKind::TimedOut && Instant::now() < renewal => {}
                    received => break received,
                }
            };
            // A listener that has tired of waiting for the confirmation has closed the connection.
            let received = received
                .ok()
                .filter(|ticket| can_be_dialled(&ticket.members) && channel.is_quiet());
            if let Some(ticket) = received
                && channel.send(&(), Instant::now() + ANSWER_TIMEOUT).is_ok()
            {
                return Ok(Some(ticket));
            }
            if Instant::now() >= self.deadline {
                return Err(not_admitted(format!(
                    "the job at {address} did not admit this process in {:.1?}; its ranks must call `grow`, \
                     with room for {} more, or raise DIST_INIT_TIMEOUT",
                    self.start.elapsed(),
                    members.len()
                )));
            }
            std::thread::sleep(PAUSE.min(renewal.saturating_duration_since(Instant::now())));
        }
    }

    /// Goes round the addresses until one answers, or `patience` runs out.
    fn ask(
        &mut self,
        request: &Request,
        patience: Instant,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Answer> {
        let (start, end) = (Instant::now(), patience.min(self.deadline));
        // A listed host may have gone to another job, so a refusal counts only if no other address answers.
        let (mut refusal, mut rounds) = (None, 0);
        self.failures.clear();
        loop {
            check()?;
            if let Some(address) = self.addresses.pop() {
                match self.ask_at(address, request) {
                    Ok(answer) => return Ok(answer),
                    Err(error) => {
                        let cause = explain_refusal(&error)
                            .map(|why| format!("the job at {address} has {why}"));
                        refusal = refusal.or(cause);
                        self.failures.insert(address.to_string(), error.to_string());
                    }
                }
                continue;
            }
            if rounds > 0 && rounds % self.listeners.len() == 0 {
                if let Some(refusal) = refusal {
                    return Err(not_admitted(refusal));
                }
                if Instant::now() >= end {
                    let failures = Vec::from_iter(
                        self.failures.iter().map(|(at, why)| format!("{at}: {why}")),
                    );
                    return Err(not_admitted(format!(
                        "no member answered in {:.1?} ({}); the job must be running, with DIST_LISTEN",
                        start.elapsed(),
                        failures.join("; ")
                    )));
                }
                std::thread::sleep(PAUSE);
            }
            self.resolve_next();
            rounds += 1;
        }
    }

    /// A name is looked up anew each time, since it may stand for whichever hosts the job has now.
    fn resolve_next(&mut self) {
        let listener = &self.listeners[self.next_listener % self.listeners.len()];
        self.next_listener += 1;
        match resolve(&listener.host, Instant::now() + ANSWER_TIMEOUT) {
            Ok(found) => self
                .addresses
                .extend(found.iter().rev().map(|it| SocketAddr::new(it.ip(), listener.port))),
            Err(error) => drop(self.failures.insert(listener.to_string(), error.to_string())),
        }
    }

    fn ask_at(&self, address: SocketAddr, request: &Request) -> io::Result<Answer> {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let mut channel = Channel::new(open(address, deadline)?.0, Role::Client, &self.key)?;
        channel.send(request, deadline)?;
        let (terms, local_ip) =
            (channel.receive(deadline)?, channel.local_address().map(|it| it.ip()));
        Ok(Answer { terms, address, local_ip, channel })
    }
}

/// What the job has, if `error` shows that asking again is of no use.
fn explain_refusal(error: &io::Error) -> Option<&'static str> {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(OtherMark { is_distworld: true }) => Some(OTHER_BUILD),
        _ => is_altered(error).then_some("another DIST_KEY"),
    }
}
