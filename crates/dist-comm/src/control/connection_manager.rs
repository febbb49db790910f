//! Makes and takes connections, and lets through only those that finish the handshake.
//!
//! Invariant: a pair of processes has at most one connection for each purpose. When both dial at
//! once, the call of the lower id stays.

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
    Handshake, HandshakeMessage, Hello, MAX_GREETING, Purpose, Secret, Step, Verdict,
};
use crate::sys;
use crate::types::{ExitReason, LocalSocket, Member, ProcessId};
use crate::util::IdMap;

const LISTENERS: [Token; 2] = [Token(1), Token(2)];
/// Callers that have yet to prove themselves. One more pushes out the oldest; a real peer redials.
/// They also get no more than a quarter of the descriptors, which the program needs too.
const MAX_STRANGERS: usize = 256;

type Line = (ProcessId, Purpose);

pub(super) enum ConnectionEvent {
    Connected {
        peer: Arc<Member>,
        purpose: Purpose,
        connection: Connection,
        memory: Option<Arc<OwnedFd>>,
    },
    Inspect(Connection),
    Lost(ProcessId, ExitReason),
    Fenced,
    /// This process lacks something, such as descriptors.
    Failed(&'static str, io::Error),
}

struct Pending {
    connection: Connection,
    handshake: Handshake,
    since: Duration,
    /// Set on our own calls.
    line: Option<Line>,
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
    max_strangers: usize,
    /// Tokens only grow, so this is in order of age.
    pending: BTreeMap<Token, Pending>,
    last_token: Token,
    dials: HashMap<Line, Dial>,
    connected: HashSet<Line>,
}

impl ConnectionManager {
    pub(super) fn new(setup: &mut super::Setup, registry: Registry) -> io::Result<Self> {
        for (listener, token) in setup.listeners.iter().zip(LISTENERS) {
            registry.register(&mut SourceFd(&listener.as_raw_fd()), token, Interest::READABLE)?;
        }
        Ok(Self {
            members: setup
                .members
                .iter()
                .chain(&setup.parents)
                .map(|it| (it.id, it.clone()))
                .collect(),
            registry,
            events: Vec::new(),
            now: Duration::ZERO,
            own: setup.local.me.id,
            secret: setup.parameters.secret.clone(),
            timeout: setup.local.options.peer_timeout,
            listeners: std::mem::take(&mut setup.listeners),
            max_strangers: getrlimit(Resource::Nofile)
                .current
                .map_or(MAX_STRANGERS, |limit| MAX_STRANGERS.min(limit as usize / 4)),
            pending: BTreeMap::new(),
            last_token: LISTENERS[1],
            dials: HashMap::new(),
            connected: HashSet::new(),
        })
    }

    /// Whether `dial` would do anything.
    pub(super) fn lacks(&self, peer: &Member, purpose: Purpose) -> bool {
        let line = (peer.id, purpose);
        !(peer.has_exited() || self.connected.contains(&line) || self.dials.contains_key(&line))
    }

    /// A call that brings `memory` goes over the local socket.
    pub(super) fn dial(&mut self, peer: &Member, purpose: Purpose, memory: Option<Arc<OwnedFd>>) {
        if !self.lacks(peer, purpose) {
            return;
        }
        let addresses = match memory
            .as_ref()
            .map(|_| sys::local_address(&peer.socket_name(LocalSocket::Listener)))
        {
            Some(Ok(door)) => vec![door],
            Some(Err(error)) => {
                return self.events.push(ConnectionEvent::Failed("name a local socket", error));
            }
            None => peer.addresses.iter().map(|&address| SockAddr::from(address)).collect(),
        };
        self.dials.insert((peer.id, purpose), Dial::new(addresses, memory, self.now));
        self.attempt((peer.id, purpose));
    }

    /// A connection that was let through has closed, so another may take its place.
    pub(super) fn forget(&mut self, peer: ProcessId, purpose: Purpose) {
        self.connected.remove(&(peer, purpose));
    }

    /// Forgets a process that has ended.
    pub(super) fn remove(&mut self, peer: ProcessId) {
        let lines: Vec<_> = self.dials.keys().copied().filter(|line| line.0 == peer).collect();
        for line in lines {
            self.cancel(line);
        }
        self.connected.retain(|line| line.0 != peer);
        self.members.remove(&peer);
    }

    /// Takes no more calls, and makes none.
    pub(super) fn close(&mut self) {
        self.listeners.clear();
        self.pending.clear();
        self.dials.clear();
    }

    /// Whether `peer` may have accepted a call of ours, and written on it, without our knowing yet.
    pub(super) fn awaits_verdict(&self, peer: ProcessId) -> bool {
        let is_to_peer =
            |pending: &&Pending| pending.line.is_some_and(|(callee, _)| callee == peer);
        self.pending
            .values()
            .filter(is_to_peer)
            .any(|pending| matches!(pending.handshake, Handshake::Verdict))
    }

    pub(super) fn on_ready(&mut self, token: Token) {
        match LISTENERS.iter().position(|listener| *listener == token) {
            Some(listener) => self.accept(listener),
            None => self.converse(token),
        }
    }

    pub(super) fn on_tick(&mut self) {
        let (now, timeout) = (self.now, self.timeout);
        self.pending.retain(|_, pending| pending.line.is_some() || now - pending.since < timeout);
        (0..self.listeners.len()).for_each(|listener| self.accept(listener));
        for line in self.dials.keys().copied().collect::<Vec<_>>() {
            let Some(dial) = self.dials.get(&line) else { continue };
            let attempt = dial.attempt.and_then(|(token, _)| self.pending.get(&token));
            let verdict = dial.verdict(
                now,
                timeout,
                attempt.is_some_and(|pending| pending.connection.is_flushed()),
            );
            if self.members[&line.0].has_exited() {
                self.cancel(line);
            } else if let Some(exit_reason) = verdict {
                self.cancel(line);
                self.events.push(ConnectionEvent::Lost(line.0, exit_reason));
            } else if dial.is_attempt_stale(now) {
                self.retry(line, &io::ErrorKind::TimedOut.into());
            } else if dial.attempt.is_none() {
                self.attempt(line);
            }
        }
    }

    fn accept(&mut self, listener: usize) {
        // The rest wait for the next tick, so that a stream of callers cannot hold up the heartbeats.
        for _ in 0..4 * MAX_STRANGERS {
            let Some(accepted) = self.listeners.get(listener).map(Socket::accept) else { return };
            match accepted {
                Ok((socket, address)) => {
                    if self.strangers().count() >= self.max_strangers {
                        self.evict_stranger();
                    }
                    let handshake =
                        sys::random_secret().map(|nonce| Handshake::answer(self.own, nonce));
                    let added = configure(&socket, &address)
                        .and_then(|()| self.add(socket, handshake?, None));
                    if let Ok(token) = added {
                        self.converse(token);
                    }
                }
                Err(error) if is_exhaustion(&error) => {
                    // A full table of descriptors gives this error even when nobody calls.
                    if !has_caller(&self.listeners[listener]) {
                        return;
                    }
                    if !self.evict_stranger() {
                        return self
                            .events
                            .push(ConnectionEvent::Failed("accept a connection", error));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => {}
            }
        }
    }

    /// The oldest first.
    fn strangers(&self) -> impl Iterator<Item = Token> {
        self.pending.iter().filter(|(_, pending)| pending.line.is_none()).map(|(token, _)| *token)
    }

    /// Returns whether there was one.
    fn evict_stranger(&mut self) -> bool {
        let oldest = self.strangers().next();
        oldest.and_then(|token| self.pending.remove(&token)).is_some()
    }

    fn add(
        &mut self,
        socket: Socket,
        handshake: Handshake,
        line: Option<Line>,
    ) -> io::Result<Token> {
        self.last_token.0 += 1;
        let connection = Connection::new(socket, &self.registry, self.last_token)?;
        self.pending
            .insert(self.last_token, Pending { connection, handshake, since: self.now, line });
        Ok(self.last_token)
    }

    fn attempt(&mut self, line: Line) {
        let Some(address) = self.dials.get(&line).map(|dial| dial.address().clone()) else {
            return;
        };
        let mut call = || {
            let socket = Socket::new(address.domain(), Type::STREAM, None)?;
            configure(&socket, &address)?;
            match socket.connect(&address) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
                _ => {}
            }
            let (handshake, hello) =
                Handshake::call(self.own, line.0, line.1, sys::random_secret()?);
            Ok((self.add(socket, handshake, Some(line))?, hello))
        };
        match call() {
            Ok((token, hello)) => {
                self.dials.entry(line).and_modify(|dial| dial.attempt = Some((token, self.now)));
                self.pending.entry(token).and_modify(|pending| pending.connection.queue(&hello));
                self.converse(token);
            }
            Err(error) if is_exhaustion(&error) && self.evict_stranger() => self.attempt(line),
            Err(error) if is_exhaustion(&error) => {
                self.cancel(line);
                self.events.push(ConnectionEvent::Failed("open a connection", error));
            }
            Err(error) => self.retry(line, &error),
        }
    }

    fn retry(&mut self, line: Line, error: &io::Error) {
        let Some(dial) = self.dials.get_mut(&line) else { return };
        if let Some((token, _)) = dial.attempt {
            self.pending.remove(&token);
        }
        if dial.fail(error) {
            self.attempt(line);
        }
    }

    fn cancel(&mut self, line: Line) -> Option<Dial> {
        let dial = self.dials.remove(&line)?;
        if let Some((token, _)) = dial.attempt {
            self.pending.remove(&token);
        }
        Some(dial)
    }

    fn converse(&mut self, token: Token) {
        let Some(mut pending) = self.pending.remove(&token) else { return };
        let step = self.exchange_greetings(&mut pending);
        match (step, pending.line) {
            (Ok(None), _) => drop(self.pending.insert(token, pending)),
            (Ok(Some(Step::Proven(hello))), None) => self.judge(hello, pending.connection),
            (Ok(Some(Step::Inspect)), None)
                if sys::is_same_user(pending.connection.socket.as_fd()) =>
            {
                self.events.push(ConnectionEvent::Inspect(pending.connection));
            }
            (Ok(Some(Step::Judged(Verdict::Accepted))), Some(line)) => {
                let memory = self.cancel(line).and_then(|dial| dial.memory);
                if !matches!(line.1, Purpose::Segment(_)) {
                    self.connect(line, pending.connection, memory);
                }
            }
            (Ok(Some(Step::Judged(Verdict::Fenced))), Some(_)) => {
                self.events.push(ConnectionEvent::Fenced)
            }
            (Ok(Some(Step::Judged(Verdict::Duplicate))), Some(line)) => {
                self.retry(
                    line,
                    &io::Error::other("it is calling this rank, but does not get through"),
                );
            }
            (Ok(Some(_)), Some(line)) => {
                self.retry(line, &io::Error::other("something else answered"))
            }
            (Err(error), Some(line)) => self.retry(line, &error),
            (_, None) => tracing::debug!("dropped a connection that did not prove itself"),
        }
    }

    /// Carries the handshake as far as it goes. Returns its last step, if it is over.
    fn exchange_greetings(&mut self, pending: &mut Pending) -> io::Result<Option<Step>> {
        loop {
            pending.connection.flush()?;
            let Some(greeting) = pending.connection.receive(MAX_GREETING)? else { return Ok(None) };
            let reply = match pending.handshake.advance(greeting, &self.secret) {
                Step::Reply(reply) => reply,
                last => return Ok(Some(last)),
            };
            let mut dial = pending.line.and_then(|line| self.dials.get_mut(&line));
            if let Some(dial) = &mut dial {
                dial.answered();
            }
            match dial.and_then(|dial| dial.memory.as_ref()) {
                Some(memory) => pending.connection.send_with(&reply, memory.as_fd())?,
                None => pending.connection.queue(&reply),
            }
        }
    }

    fn judge(&mut self, hello: Hello, mut connection: Connection) {
        let line = (hello.from, hello.purpose);
        let Some(peer) = self.members.get(&hello.from) else { return };
        let verdict = match peer.exit_reason.get() {
            Some(_) => Verdict::Fenced,
            None if self.connected.contains(&line) => Verdict::Duplicate,
            None if self.dials.contains_key(&line) && self.own < peer.id => Verdict::Duplicate,
            None => Verdict::Accepted,
        };
        connection.queue(&HandshakeMessage::Verdict(verdict));
        if connection.flush().is_ok() && connection.is_flushed() && verdict == Verdict::Accepted {
            self.cancel(line);
            let memory = connection.attachment.take().map(Arc::new);
            self.connect(line, connection, memory);
        }
    }

    fn connect(
        &mut self,
        (peer, purpose): Line,
        connection: Connection,
        memory: Option<Arc<OwnedFd>>,
    ) {
        if !matches!(purpose, Purpose::Segment(_)) {
            self.connected.insert((peer, purpose));
        }
        self.events.push(ConnectionEvent::Connected {
            peer: Arc::clone(&self.members[&peer]),
            purpose,
            connection,
            memory,
        });
    }
}

fn configure(socket: &Socket, address: &SockAddr) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    if address.as_socket().is_some() { socket.set_tcp_nodelay(true) } else { Ok(()) }
}

fn has_caller(listener: &Socket) -> bool {
    let mut listener = [PollFd::new(listener, PollFlags::IN)];
    rustix::event::poll(&mut listener, Some(&Timespec::default())) == Ok(1)
}

fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}
