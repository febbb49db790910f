//! Dials and accepts connections, and passes on to the agent only those that finish the handshake.
//!
//! Invariant: a pair of processes has at most one connection for each purpose. When both have nearly
//! finished a dial, the connection that the lower id dialled stays.
//!
//! An end may not know that its connection has broken. So a pair counts its control connections, and one
//! with a later *epoch* takes the place of an earlier one. A link is different, since it has state that
//! both ends must drop first: only that of their current *generation* is admitted.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use socket2::SockAddr;

use super::JoinParameters;
use super::connection::Connection;
use super::dial::Dial;
use super::handshake::{
    Action, Admission, Handshake, HandshakeMessage, Hello, MAX_HANDSHAKE_MESSAGE, Purpose,
};
use super::network::{LISTENER, Network, Stream, is_exhaustion};
use crate::sys;
use crate::types::{LocalSocket, Member, ProcessId};
use crate::util::{IdMap, IdSet};

/// The most accepted connections that may be in their handshake. One more evicts the oldest, whose
/// client dials again if it is a real peer. They are also limited to a quarter of the process's
/// descriptors, which the program needs too.
const MAX_UNAUTHENTICATED: usize = 256;

/// The peer that a connection leads to, and what it is for.
type ConnKey = (ProcessId, Purpose);

pub(super) enum ConnectionEvent {
    Connected {
        peer: Arc<Member>,
        purpose: Purpose,
        connection: Connection,
        memory: Option<Arc<OwnedFd>>,
    },
    /// A tool of the same user asks for the job's status.
    JobStatus(Connection),
    Refused(Refusal),
    /// The peer has given this process up, and admits no link from it.
    GivenUp(ProcessId),
    /// An attempt has failed for lack of descriptors or memory. The dial goes on.
    Exhausted(ConnKey, io::Error),
    /// This process could not do the named action, for lack of descriptors for instance.
    Failed(&'static str, io::Error),
}

/// The peer's host has refused a dial that has `waited` so long. The dial goes on.
pub(super) struct Refusal {
    pub peer: ProcessId,
    pub purpose: Purpose,
    pub failure: String,
    pub waited: Duration,
}

/// A connection whose handshake is under way.
struct Pending {
    connection: Connection,
    handshake: Handshake,
    since: Duration,
    /// Set if this process dialled. An accepted connection has none.
    key: Option<ConnKey>,
}

pub(super) struct ConnectionManager {
    pub members: IdMap<ProcessId, Arc<Member>>,
    pub events: Vec<ConnectionEvent>,
    pub now: Duration,
    /// Set once this process is leaving, when it takes no new links.
    is_leaving: bool,
    network: Rc<dyn Network>,
    own: ProcessId,
    parameters: JoinParameters,
    timeout: Duration,
    /// Tokens only grow, so this is in order of age.
    pending: BTreeMap<Token, Pending>,
    last_token: Token,
    dials: IdMap<ConnKey, Dial>,
    connected: IdSet<ConnKey>,
    /// The epoch that the next control connection of a pair gets, or the generation of its link.
    epochs: IdMap<ConnKey, u32>,
    /// For each host that a connection has proved, its address on that connection.
    proven: IdMap<u64, IpAddr>,
}

impl ConnectionManager {
    pub(super) fn new(setup: &super::Setup, network: Rc<dyn Network>) -> Self {
        let members = setup.members.iter().chain(&setup.parents);
        let (events, now, is_leaving, pending, dials, connected, epochs, proven) =
            Default::default();
        Self {
            members: members.map(|it| (it.id, it.clone())).collect(),
            events,
            now,
            is_leaving,
            network,
            own: setup.me.id,
            parameters: setup.parameters.clone(),
            timeout: setup.peer_timeout,
            pending,
            last_token: LISTENER,
            dials,
            connected,
            epochs,
            proven,
        }
    }

    /// Whether there is no link to `peer`, and none is being made, but there could be one.
    pub(super) fn needs_link(&self, peer: &Member) -> bool {
        let key = (peer.id, Purpose::Link);
        !(peer.has_exited() || self.connected.contains(&key) || self.dials.contains_key(&key))
    }

    /// Dials until it is connected or cancelled. With `memory` it dials the peer's local socket, since
    /// only that can carry a descriptor.
    pub(super) fn dial(&mut self, peer: &Member, purpose: Purpose, memory: Option<Arc<OwnedFd>>) {
        if self.dials.contains_key(&(peer.id, purpose)) {
            return;
        }
        let local_address = || sys::local_address(&peer.socket_name(LocalSocket::Listener));
        let addresses = match memory.is_some().then(local_address) {
            Some(Ok(address)) => vec![address],
            Some(Err(error)) => {
                return self.events.push(ConnectionEvent::Failed("name a local socket", error));
            }
            None => peer.addresses.iter().map(|&address| SockAddr::from(address)).collect(),
        };
        let proven = self.proven.get(&peer.host).copied().filter(|_| !peer.is_relayed);
        self.dials.insert((peer.id, purpose), Dial::new(addresses, proven, memory, self.now));
        self.attempt((peer.id, purpose));
    }

    /// Every dial under way.
    pub(super) fn dials(&self) -> impl Iterator<Item = (ConnKey, &Dial)> {
        self.dials.iter().map(|(key, dial)| (*key, dial))
    }

    /// Why no dial gets through to the host of `peer`, if that is so.
    pub(super) fn obstacle(&self, peer: ProcessId) -> Option<String> {
        let (_, dial) = self.dials().find(|(key, _)| key.0 == peer)?;
        let failure = || dial.last_failure.clone().unwrap_or("no answer".to_owned());
        (!self.is_attempt_connected(dial)).then(failure)
    }

    pub(super) fn cancel(&mut self, key: ConnKey) -> Option<Dial> {
        let dial = self.dials.remove(&key)?;
        if let Some((token, _)) = dial.attempt {
            self.pending.remove(&token);
        }
        Some(dial)
    }

    pub(super) fn cancel_if(&mut self, is_over: impl Fn(ConnKey, &Dial) -> bool) {
        let keys = self.dials().filter(|(key, dial)| is_over(*key, dial)).map(|(key, _)| key);
        for key in Vec::from_iter(keys) {
            self.cancel(key);
        }
    }

    pub(super) fn on_control_closed(&mut self, peer: ProcessId) {
        self.connected.remove(&(peer, Purpose::Control));
    }

    pub(super) fn link_generation(&self, peer: ProcessId) -> u32 {
        self.epoch((peer, Purpose::Link))
    }

    /// Forgets the link to `peer`, so that another can take its place.
    pub(super) fn next_link_generation(&mut self, peer: ProcessId) {
        self.cancel((peer, Purpose::Link));
        self.connected.remove(&(peer, Purpose::Link));
        *self.epochs.entry((peer, Purpose::Link)).or_default() += 1;
    }

    /// Forgets a process that has exited, or was not admitted.
    pub(super) fn remove(&mut self, peer: ProcessId) {
        self.cancel_if(|key, _| key.0 == peer);
        self.connected.retain(|key| key.0 != peer);
        self.epochs.retain(|key, _| key.0 != peer);
        self.members.remove(&peer);
    }

    /// From now on, only control connections are made.
    pub(super) fn leave(&mut self) {
        self.is_leaving = true;
        self.cancel_if(|key, _| key.1 != Purpose::Control);
    }

    /// Whether a link to `peer` lacks only its admission. The peer may then have accepted the
    /// connection and written on it already.
    pub(super) fn awaits_link(&self, peer: ProcessId) -> bool {
        self.awaits_admission((peer, Purpose::Link))
    }

    pub(super) fn on_ready(&mut self, token: Token) {
        if token == LISTENER { self.accept() } else { self.drive_handshake(token) }
    }

    pub(super) fn on_tick(&mut self) {
        let (now, timeout, heartbeat) = (self.now, self.timeout, self.parameters.heartbeat);
        self.pending.retain(|_, pending| pending.key.is_some() || now - pending.since < timeout);
        self.accept();
        let is_stale = |(key, dial): &(ConnKey, &Dial)| {
            // The peer may be using a link that it has admitted, but a control connection is only lost.
            let is_stuck = |(_, start)| key.1 == Purpose::Control && now - start > 2 * heartbeat;
            dial.is_attempt_stale(now, heartbeat, self.is_attempt_connected(dial))
                || dial.attempt.is_some_and(is_stuck)
        };
        for key in Vec::from_iter(self.dials().filter(is_stale).map(|(key, _)| key)) {
            self.fail(key, &io::ErrorKind::TimedOut.into());
        }
    }

    /// Makes the attempts that are due.
    pub(super) fn retry(&mut self) {
        let is_due = |dial: &Dial| dial.attempt.is_none() && dial.next_attempt <= self.now;
        for key in Vec::from_iter(self.dials().filter(|it| is_due(it.1)).map(|(key, _)| key)) {
            self.attempt(key);
        }
    }

    /// When [`retry`](Self::retry) next has something to do.
    pub(super) fn next_retry(&self) -> Option<Duration> {
        self.dials.values().filter(|it| it.attempt.is_none()).map(|it| it.next_attempt).min()
    }

    fn epoch(&self, key: ConnKey) -> u32 {
        self.epochs.get(&key).copied().unwrap_or(0)
    }

    fn attempt_of(&self, dial: &Dial) -> Option<&Pending> {
        self.pending.get(&dial.attempt?.0)
    }

    /// Only a connected stream takes the hello, or the key that goes before it.
    fn is_attempt_connected(&self, dial: &Dial) -> bool {
        let connection = self.attempt_of(dial).map(|pending| &pending.connection);
        connection.is_some_and(|it| it.is_flushed() || it.stream.awaits_keys())
    }

    fn awaits_admission(&self, key: ConnKey) -> bool {
        let attempt = self.dials.get(&key).and_then(|dial| self.attempt_of(dial));
        attempt.is_some_and(|pending| matches!(pending.handshake, Handshake::Admission(_)))
    }

    fn next_token(&mut self) -> Token {
        self.last_token.0 += 1;
        self.last_token
    }

    fn accept(&mut self) {
        // The loop is bounded so that a flood of connections cannot delay the heartbeats. The next
        // tick accepts the rest.
        for _ in 0..4 * MAX_UNAUTHENTICATED {
            let token = self.next_token();
            match self.network.accept(token) {
                Ok(None) => return,
                Ok(Some(stream)) => {
                    let most = MAX_UNAUTHENTICATED.min(self.network.max_descriptors() / 4);
                    if self.unauthenticated().count() >= most {
                        self.evict_oldest();
                    }
                    if let Ok(nonce) = self.network.nonce() {
                        self.add(stream, token, Handshake::server(self.own, nonce), None);
                        self.drive_handshake(token);
                    }
                }
                Err(error) if is_exhaustion(&error) && !self.evict_oldest() => {
                    return self.events.push(ConnectionEvent::Failed("accept a connection", error));
                }
                Err(_) => {}
            }
        }
    }

    /// The accepted connections that are still in their handshake, oldest first.
    fn unauthenticated(&self) -> impl Iterator<Item = Token> {
        self.pending.iter().filter(|(_, pending)| pending.key.is_none()).map(|(token, _)| *token)
    }

    /// Closes the oldest unauthenticated connection. Returns whether there was one.
    fn evict_oldest(&mut self) -> bool {
        let oldest = self.unauthenticated().next();
        oldest.and_then(|token| self.pending.remove(&token)).is_some()
    }

    fn add(
        &mut self,
        stream: Box<dyn Stream>,
        token: Token,
        handshake: Handshake,
        key: Option<ConnKey>,
    ) -> &mut Connection {
        let pending =
            Pending { connection: Connection::new(stream, token), handshake, since: self.now, key };
        &mut self.pending.entry(token).or_insert(pending).connection
    }

    /// Connects to the dial's current address, and begins the handshake.
    fn attempt(&mut self, key: ConnKey) {
        let (token, epoch) = (self.next_token(), self.epoch(key));
        let Some(dial) = self.dials.get_mut(&key) else { return };
        let network = &self.network;
        match network.nonce().and_then(|nonce| Ok((nonce, network.connect(dial.address(), token)?)))
        {
            Ok((nonce, stream)) => {
                dial.attempt = Some((token, self.now));
                let (handshake, hello) = Handshake::client(self.own, key.0, key.1, epoch, nonce);
                self.add(stream, token, handshake, Some(key)).queue(&hello);
                self.drive_handshake(token);
            }
            Err(error) if is_exhaustion(&error) && self.evict_oldest() => self.attempt(key),
            Err(error) => {
                self.fail(key, &error);
                if is_exhaustion(&error) {
                    self.events.push(ConnectionEvent::Exhausted(key, error));
                }
            }
        }
    }

    /// Ends a dial's current attempt.
    fn fail(&mut self, key: ConnKey, error: &io::Error) {
        let Some(dial) = self.dials.get_mut(&key) else { return };
        if let Some((token, _)) = dial.attempt {
            self.pending.remove(&token);
        }
        // A relay's port that refuses says nothing of the peer behind it.
        let is_relayed = self.members.get(&key.0).is_some_and(|peer| peer.is_relayed);
        if dial.fail(error, self.now) && !is_relayed {
            let (peer, purpose) = key;
            let (failure, waited) =
                (dial.last_failure.clone().unwrap_or_default(), self.now - dial.since);
            self.events.push(ConnectionEvent::Refused(Refusal { peer, purpose, failure, waited }));
        }
    }

    /// Advances a pending connection's handshake, and acts on its result if it has ended.
    fn drive_handshake(&mut self, token: Token) {
        let Some(mut pending) = self.pending.remove(&token) else { return };
        let step = self.exchange(&mut pending);
        match (step, pending.key) {
            (Ok(None), _) => drop(self.pending.insert(token, pending)),
            (Ok(Some(Action::Authenticated(hello))), None) => self.admit(hello, pending.connection),
            (Ok(Some(Action::JobStatus)), None) if pending.connection.stream.is_same_user() => {
                self.events.push(ConnectionEvent::JobStatus(pending.connection));
            }
            (Ok(Some(Action::Finished(Admission::Accepted, epoch))), Some(key)) => {
                let memory = self.cancel(key).and_then(|dial| dial.memory);
                if !matches!(key.1, Purpose::Segment(_)) {
                    self.establish(key, epoch, pending.connection, memory);
                }
            }
            (Ok(Some(Action::Finished(Admission::GivenUp, _))), Some(key)) => {
                self.cancel(key);
                self.events.push(ConnectionEvent::GivenUp(key.0))
            }
            (Ok(Some(Action::Finished(Admission::Duplicate, _))), Some(key)) => {
                let reason = "it is calling this rank, but does not get through";
                self.fail(key, &io::Error::other(reason));
            }
            (Ok(Some(_)), Some(key)) => {
                self.fail(key, &io::Error::other("something else answered"))
            }
            (Err(error), Some(key)) => self.fail(key, &error),
            (_, None) => tracing::debug!("dropped a connection that did not prove itself"),
        }
    }

    /// Exchanges handshake messages until none is left to read. Returns the last step, if the
    /// handshake has ended.
    fn exchange(&mut self, pending: &mut Pending) -> io::Result<Option<Action>> {
        if !pending.connection.exchange_keys()? {
            return Ok(None);
        }
        loop {
            pending.connection.flush()?;
            let received = pending.connection.receive(MAX_HANDSHAKE_MESSAGE)?;
            let Some(message) = received else { return Ok(None) };
            let reply = match pending.handshake.advance(message, &self.parameters.secret) {
                Action::Reply(reply) => reply,
                last => return Ok(Some(last)),
            };
            let mut dial = pending.key.and_then(|key| self.dials.get_mut(&key));
            if let Some(dial) = &mut dial {
                dial.on_challenge();
            }
            match dial.and_then(|dial| dial.memory.as_ref()) {
                Some(memory) => pending.connection.send_with(&reply, memory.as_fd())?,
                None => pending.connection.queue(&reply),
            }
        }
    }

    /// Decides whether to keep the connection of an authenticated client, and tells the client.
    fn admit(&mut self, hello: Hello, mut connection: Connection) {
        let key = (hello.from, hello.purpose);
        let Some(peer) = self.members.get(&hello.from) else { return };
        let (is_connected, epoch) = (self.connected.contains(&key), self.epoch(key));
        let admission = match hello.purpose {
            _ if self.own < peer.id && self.awaits_admission(key) => Admission::Duplicate,
            Purpose::Control if is_connected && hello.epoch < epoch => Admission::Duplicate,
            Purpose::Control => Admission::Accepted,
            _ if self.is_leaving => return,
            _ if peer.has_exited() => Admission::GivenUp,
            _ if is_connected || hello.epoch != epoch => Admission::Duplicate,
            _ => Admission::Accepted,
        };
        connection.queue(&HandshakeMessage::Admission(admission));
        if connection.flush().is_ok() && connection.is_flushed() && admission == Admission::Accepted
        {
            self.cancel(key);
            let memory = connection.attachment.take().map(Arc::new);
            self.establish(key, hello.epoch, connection, memory);
        }
    }

    fn establish(
        &mut self,
        key: ConnKey,
        epoch: u32,
        connection: Connection,
        memory: Option<Arc<OwnedFd>>,
    ) {
        let (peer, purpose) = (Arc::clone(&self.members[&key.0]), key.1);
        if !matches!(purpose, Purpose::Segment(_)) {
            self.connected.insert(key);
        }
        if purpose == Purpose::Control {
            self.epochs.insert(key, epoch.saturating_add(1));
        }
        self.proven.extend(connection.stream.peer_ip().map(|ip| (peer.host, ip)));
        self.events.push(ConnectionEvent::Connected { peer, purpose, connection, memory });
    }
}
