//! Dials and accepts connections, and passes on to the driver only those that finish the handshake.
//!
//! Invariant: a pair of processes has at most one connection for each purpose. When both dial at
//! once, the connection that the lower id dialled stays.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, getrlimit};
use socket2::{SockAddr, Socket, Type};

use super::connection::Connection;
use super::dial::Dial;
use super::handshake::{
    Action, Admission, Handshake, HandshakeMessage, Hello, MAX_HANDSHAKE_MESSAGE, Purpose, Secret,
};
use crate::sys;
use crate::types::{ExitReason, LocalSocket, Member, ProcessId};
use crate::util::IdMap;

const LISTENERS: [Token; 2] = [Token(1), Token(2)];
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
    /// Dialling this peer has failed for good.
    Lost(ProcessId, ExitReason),
    /// A peer has refused a connection because this process has been declared lost.
    Fenced,
    /// This process could not do the named action, for lack of descriptors for instance.
    Failed(&'static str, io::Error),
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
    pub registry: Registry,
    pub events: Vec<ConnectionEvent>,
    pub now: Duration,
    own: ProcessId,
    secret: Secret,
    timeout: Duration,
    listeners: Vec<Socket>,
    max_unauthenticated: usize,
    /// Tokens only grow, so this is in order of age.
    pending: BTreeMap<Token, Pending>,
    last_token: Token,
    dials: HashMap<ConnKey, Dial>,
    connected: HashSet<ConnKey>,
}

impl ConnectionManager {
    pub(super) fn new(setup: &mut super::Setup, registry: Registry) -> io::Result<Self> {
        for (listener, token) in setup.listeners.iter().zip(LISTENERS) {
            registry.register(&mut SourceFd(&listener.as_raw_fd()), token, Interest::READABLE)?;
        }
        let members = setup.members.iter().chain(&setup.parents);
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize;
        Ok(Self {
            members: members.map(|it| (it.id, it.clone())).collect(),
            registry,
            events: Vec::new(),
            now: Duration::ZERO,
            own: setup.local.me.id,
            secret: setup.parameters.secret.clone(),
            timeout: setup.local.options.peer_timeout,
            listeners: std::mem::take(&mut setup.listeners),
            max_unauthenticated: MAX_UNAUTHENTICATED.min(descriptors / 4),
            pending: BTreeMap::new(),
            last_token: LISTENERS[1],
            dials: HashMap::new(),
            connected: HashSet::new(),
        })
    }

    /// Whether `dial` would do anything.
    pub(super) fn needs_dial(&self, peer: &Member, purpose: Purpose) -> bool {
        let key = (peer.id, purpose);
        !(peer.has_exited() || self.connected.contains(&key) || self.dials.contains_key(&key))
    }

    /// With `memory` it dials the peer's local socket, since only that can carry a descriptor.
    pub(super) fn dial(&mut self, peer: &Member, purpose: Purpose, memory: Option<Arc<OwnedFd>>) {
        if !self.needs_dial(peer, purpose) {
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
        self.dials.insert((peer.id, purpose), Dial::new(addresses, memory, self.now));
        self.attempt((peer.id, purpose));
    }

    /// An established connection has closed, so another may take its place.
    pub(super) fn on_closed(&mut self, peer: ProcessId, purpose: Purpose) {
        self.connected.remove(&(peer, purpose));
    }

    /// Forgets a process that has exited.
    pub(super) fn remove(&mut self, peer: ProcessId) {
        let keys: Vec<_> = self.dials.keys().copied().filter(|key| key.0 == peer).collect();
        for key in keys {
            self.cancel(key);
        }
        self.connected.retain(|key| key.0 != peer);
        self.members.remove(&peer);
    }

    /// Stops listening, and drops every dial and handshake that is under way.
    pub(super) fn close(&mut self) {
        self.listeners.clear();
        self.pending.clear();
        self.dials.clear();
    }

    /// Whether a dial to `peer` lacks only its admission. The peer may then have accepted the
    /// connection and written on it already.
    pub(super) fn awaits_admission(&self, peer: ProcessId) -> bool {
        self.pending.values().any(|Pending { key, handshake, .. }| {
            key.is_some_and(|(to, _)| to == peer) && matches!(handshake, Handshake::Admission)
        })
    }

    pub(super) fn on_ready(&mut self, token: Token) {
        match LISTENERS.iter().position(|listener| *listener == token) {
            Some(listener) => self.accept(listener),
            None => self.drive_handshake(token),
        }
    }

    pub(super) fn on_tick(&mut self) {
        let (now, timeout) = (self.now, self.timeout);
        self.pending.retain(|_, pending| pending.key.is_some() || now - pending.since < timeout);
        (0..self.listeners.len()).for_each(|listener| self.accept(listener));
        for key in self.dials.keys().copied().collect::<Vec<_>>() {
            let Some(dial) = self.dials.get(&key) else { continue };
            let attempt = dial.attempt.and_then(|(token, _)| self.pending.get(&token));
            let is_connected = attempt.is_some_and(|pending| pending.connection.is_flushed());
            if self.members[&key.0].has_exited() {
                self.cancel(key);
            } else if let Some(reason) = dial.exit_reason(now, timeout, is_connected) {
                self.cancel(key);
                self.events.push(ConnectionEvent::Lost(key.0, reason));
            } else if dial.is_attempt_stale(now) {
                self.retry(key, &io::ErrorKind::TimedOut.into());
            } else if dial.attempt.is_none() {
                self.attempt(key);
            }
        }
    }

    fn accept(&mut self, listener: usize) {
        // The loop is bounded so that a flood of connections cannot delay the heartbeats. The next
        // tick accepts the rest.
        for _ in 0..4 * MAX_UNAUTHENTICATED {
            let Some(accepted) = self.listeners.get(listener).map(Socket::accept) else { return };
            match accepted {
                Ok((socket, address)) => {
                    if self.unauthenticated().count() >= self.max_unauthenticated {
                        self.evict_oldest();
                    }
                    let handshake =
                        sys::random_secret().map(|nonce| Handshake::server(self.own, nonce));
                    let added = configure(&socket, &address)
                        .and_then(|()| self.add(socket, handshake?, None));
                    if let Ok(token) = added {
                        self.drive_handshake(token);
                    }
                }
                Err(error) if is_exhaustion(&error) => {
                    // With no descriptor free, `accept` fails even if no connection is waiting.
                    if !has_incoming(&self.listeners[listener]) {
                        return;
                    }
                    if !self.evict_oldest() {
                        self.events.push(ConnectionEvent::Failed("accept a connection", error));
                        return;
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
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
        socket: Socket,
        handshake: Handshake,
        key: Option<ConnKey>,
    ) -> io::Result<Token> {
        self.last_token.0 += 1;
        let connection = Connection::new(socket, &self.registry, self.last_token)?;
        let pending = Pending { connection, handshake, since: self.now, key };
        self.pending.insert(self.last_token, pending);
        Ok(self.last_token)
    }

    /// Connects to the dial's current address, and begins the handshake.
    fn attempt(&mut self, key: ConnKey) {
        let Some(address) = self.dials.get(&key).map(|dial| dial.address().clone()) else {
            return;
        };
        let mut try_connect = || {
            let socket = Socket::new(address.domain(), Type::STREAM, None)?;
            configure(&socket, &address)?;
            match socket.connect(&address) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
                _ => {}
            }
            let nonce = sys::random_secret()?;
            let (handshake, hello) = Handshake::client(self.own, key.0, key.1, nonce);
            Ok((self.add(socket, handshake, Some(key))?, hello))
        };
        match try_connect() {
            Ok((token, hello)) => {
                self.dials.entry(key).and_modify(|dial| dial.attempt = Some((token, self.now)));
                self.pending.entry(token).and_modify(|pending| pending.connection.queue(&hello));
                self.drive_handshake(token);
            }
            Err(error) if is_exhaustion(&error) && self.evict_oldest() => self.attempt(key),
            Err(error) if is_exhaustion(&error) => {
                self.cancel(key);
                self.events.push(ConnectionEvent::Failed("open a connection", error));
            }
            Err(error) => self.retry(key, &error),
        }
    }

    fn retry(&mut self, key: ConnKey, error: &io::Error) {
        let Some(dial) = self.dials.get_mut(&key) else { return };
        if let Some((token, _)) = dial.attempt {
            self.pending.remove(&token);
        }
        if dial.fail(error) {
            self.attempt(key);
        }
    }

    fn cancel(&mut self, key: ConnKey) -> Option<Dial> {
        let dial = self.dials.remove(&key)?;
        if let Some((token, _)) = dial.attempt {
            self.pending.remove(&token);
        }
        Some(dial)
    }

    /// Advances a pending connection's handshake, and acts on its result if it has ended.
    fn drive_handshake(&mut self, token: Token) {
        let Some(mut pending) = self.pending.remove(&token) else { return };
        let step = self.exchange(&mut pending);
        match (step, pending.key) {
            (Ok(None), _) => drop(self.pending.insert(token, pending)),
            (Ok(Some(Action::Authenticated(hello))), None) => self.admit(hello, pending.connection),
            (Ok(Some(Action::JobStatus)), None)
                if sys::is_same_user(pending.connection.socket.as_fd()) =>
            {
                self.events.push(ConnectionEvent::JobStatus(pending.connection));
            }
            (Ok(Some(Action::Finished(Admission::Accepted))), Some(key)) => {
                let memory = self.cancel(key).and_then(|dial| dial.memory);
                if !matches!(key.1, Purpose::Segment(_)) {
                    self.establish(key, pending.connection, memory);
                }
            }
            (Ok(Some(Action::Finished(Admission::Fenced))), Some(_)) => {
                self.events.push(ConnectionEvent::Fenced)
            }
            (Ok(Some(Action::Finished(Admission::Duplicate))), Some(key)) => {
                let reason = "it is calling this rank, but does not get through";
                self.retry(key, &io::Error::other(reason));
            }
            (Ok(Some(_)), Some(key)) => {
                self.retry(key, &io::Error::other("something else answered"))
            }
            (Err(error), Some(key)) => self.retry(key, &error),
            (_, None) => tracing::debug!("dropped a connection that did not prove itself"),
        }
    }

    /// Exchanges handshake messages until none is left to read. Returns the last step, if the
    /// handshake has ended.
    fn exchange(&mut self, pending: &mut Pending) -> io::Result<Option<Action>> {
        loop {
            pending.connection.flush()?;
            let received = pending.connection.receive(MAX_HANDSHAKE_MESSAGE)?;
            let Some(message) = received else { return Ok(None) };
            let reply = match pending.handshake.advance(message, &self.secret) {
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
        let admission = match peer.exit_reason.get() {
            Some(_) => Admission::Fenced,
            None if self.connected.contains(&key) => Admission::Duplicate,
            None if self.dials.contains_key(&key) && self.own < peer.id => Admission::Duplicate,
            None => Admission::Accepted,
        };
        connection.queue(&HandshakeMessage::Admission(admission));
        if connection.flush().is_ok() && connection.is_flushed() && admission == Admission::Accepted
        {
            self.cancel(key);
            let memory = connection.attachment.take().map(Arc::new);
            self.establish(key, connection, memory);
        }
    }

    fn establish(&mut self, key: ConnKey, connection: Connection, memory: Option<Arc<OwnedFd>>) {
        let (peer, purpose) = (Arc::clone(&self.members[&key.0]), key.1);
        if !matches!(purpose, Purpose::Segment(_)) {
            self.connected.insert(key);
        }
        self.events.push(ConnectionEvent::Connected { peer, purpose, connection, memory });
    }
}

fn configure(socket: &Socket, address: &SockAddr) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    if address.as_socket().is_some() { socket.set_tcp_nodelay(true) } else { Ok(()) }
}

fn has_incoming(listener: &Socket) -> bool {
    let mut listener = [PollFd::new(listener, PollFlags::IN)];
    rustix::event::poll(&mut listener, Some(&Timespec::default())) == Ok(1)
}

fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}
