//! The server's one thread: moves bytes between sockets and sessions, and never blocks on a client.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::process::{Resource, getrlimit};

use super::access::Access;
use super::pending::PendingClients;
use super::sessions::{ClientId, Sessions};
use crate::deadline::time_left;
use crate::encryption::Encryptable;
use crate::guest::CloseOnFork;

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);

/// How soon to try accepting again when no descriptor can be spared.
const ACCEPT_RETRY: Duration = Duration::from_millis(5);
/// The most reads and writes for one client, or accepts, before the other clients are served.
const IO_BUDGET: usize = 16;

/// What the server's thread shares with the `TcpServer` that owns it.
#[derive(Debug, Default)]
pub(super) struct ServerState {
    /// Set to shut down. The server then accepts no new client, and the thread ends when its
    /// clients have left, or at this time.
    pub stop_by: OnceLock<Instant>,
    /// An address of this host, other than loopback, at which a rank reached it.
    pub reached_at: OnceLock<IpAddr>,
}

pub(super) struct Reactor {
    poll: Poll,
    listener: Option<CloseOnFork<TcpListener>>,
    accept_at: Option<Instant>,
    state: Arc<ServerState>,
    sessions: Sessions,
    streams: HashMap<ClientId, Encryptable<CloseOnFork<TcpStream>>>,
    pending: PendingClients,
    /// Clients that can make progress without a new event.
    runnable: Vec<ClientId>,
    last_id: ClientId,
    buffer: Vec<u8>,
}

impl Reactor {
    pub fn new(
        listener: CloseOnFork<std::net::TcpListener>,
        access: Access,
        state: Arc<ServerState>,
    ) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        listener.set_nonblocking(true)?;
        let mut listener = listener.map(TcpListener::from_std);
        poll.registry().register(&mut *listener, LISTENER, Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let reactor = Self {
            poll,
            listener: Some(listener),
            accept_at: None,
            state,
            sessions: Sessions::new(access),
            streams: HashMap::new(),
            pending: PendingClients::default(),
            runnable: Vec::new(),
            last_id: WAKER.0,
            buffer: vec![0; 64 << 10],
        };
        Ok((reactor, waker))
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(256);
        while self.close_expired() {
            match self.poll.poll(&mut events, self.timeout()) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return tracing::error!(%error, "the store cannot poll, and stops");
                }
                _ => {}
            }
            for event in &events {
                match event.token() {
                    LISTENER => self.accept_at = Some(Instant::now()),
                    WAKER => {}
                    Token(id) => self.runnable.push(id),
                }
            }
            if self.accept_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.accept();
            }
            let mut batch = std::mem::take(&mut self.runnable);
            batch.sort_unstable();
            batch.dedup();
            for id in batch {
                self.service(id);
            }
            self.runnable.extend(self.sessions.take_woken());
        }
    }

    fn timeout(&self) -> Option<Duration> {
        if !self.runnable.is_empty() {
            return Some(Duration::ZERO);
        }
        let handshake_deadline = self.pending.next_deadline().map(|(_, at)| at);
        let timers = [self.accept_at, handshake_deadline, self.state.stop_by.get().copied()];
        timers.into_iter().flatten().min().map(time_left)
    }

    /// Closes the connections whose handshake is overdue and, during shutdown, those that will not
    /// be served. Returns whether the thread should keep running.
    fn close_expired(&mut self) -> bool {
        let now = Instant::now();
        while let Some((id, _)) = self.pending.next_deadline().filter(|&(_, at)| at <= now) {
            self.close(id);
        }
        let Some(&stop_by) = self.state.stop_by.get() else { return true };
        if self.listener.take().is_some() {
            // Every client gets the replies that are due, even if there is no time to linger.
            for id in self.streams.keys().copied().collect::<Vec<_>>() {
                self.service(id);
            }
        }
        // The serving rank has finished its join, so a client that still waits belongs to a later
        // one. Disconnecting makes it look for that join's server.
        let should_close =
            |&id: &ClientId| !self.sessions.is_admitted(id) || self.sessions.is_waiting(id);
        for id in self.streams.keys().copied().filter(should_close).collect::<Vec<_>>() {
            self.close(id);
        }
        now < stop_by && !self.streams.is_empty()
    }

    fn accept(&mut self) {
        let open_files = getrlimit(Resource::Nofile).current;
        for _ in 0..IO_BUDGET {
            if self.pending.is_over_limit(open_files) && !self.evict() {
                // Further clients wait in the kernel's backlog, where they hold no descriptor.
                return self.accept_at = Some(Instant::now() + ACCEPT_RETRY);
            }
            let Some(listener) = &self.listener else { return };
            match CloseOnFork::open_with(|| listener.accept()) {
                Ok((stream, _)) => self.open(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // The process is most likely out of descriptors.
                    tracing::debug!(%error, "the store cannot accept");
                    if !self.evict() {
                        return self.accept_at = Some(Instant::now() + ACCEPT_RETRY);
                    }
                }
            }
        }
        self.accept_at = Some(Instant::now());
    }

    /// Frees a descriptor by closing a connection that has stalled in the handshake, if one has.
    fn evict(&mut self) -> bool {
        self.pending.stalled(Instant::now()).map(|id| self.close(id)).is_some()
    }

    fn open(&mut self, mut stream: CloseOnFork<TcpStream>) {
        self.last_id += 1;
        let id = self.last_id;
        let interest = Interest::READABLE | Interest::WRITABLE;
        let _ = stream.set_nodelay(true);
        if self.poll.registry().register(&mut *stream, Token(id), interest).is_ok() {
            self.streams.insert(id, Encryptable::plain(stream));
            self.pending.insert(id, Instant::now());
            self.sessions.open(id);
        }
    }

    fn close(&mut self, id: ClientId) {
        if let Some(mut stream) = self.streams.remove(&id) {
            // A child that another thread is forking may hold a copy of the socket. Closing ours
            // would then not end its events, so deregister it explicitly.
            let _ = self.poll.registry().deregister(&mut **stream.inner_mut());
        }
        self.pending.remove(id);
        self.sessions.close(id);
    }

    fn service(&mut self, id: ClientId) {
        match self.transfer(id) {
            Ok(()) => self.runnable.push(id),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.runnable.push(id),
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock && !self.sessions.is_ended(id) => {}
            Err(_) => self.close(id),
        }
    }

    /// Writes and reads until the socket would block or fails, which is an `Err`. Returns `Ok` if
    /// the client used up its [`IO_BUDGET`] and may have more to do.
    fn transfer(&mut self, id: ClientId) -> io::Result<()> {
        let stream = self.streams.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?;
        for _ in 0..IO_BUDGET {
            if !self.sessions.output(id).is_empty() {
                let sent = stream.write(self.sessions.output(id))?;
                self.sessions.mark_sent(id, sent);
                if self.sessions.output(id).is_empty() {
                    self.sessions.receive(id, &[]);
                }
                continue;
            }
            if self.sessions.is_ended(id) {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            if !self.sessions.encrypt(id, stream)? {
                match stream.read(&mut self.buffer)? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    count => self.sessions.receive(id, &self.buffer[..count]),
                }
            }
            if !self.sessions.is_admitted(id) {
                self.pending.heard_from(id);
            } else if self.pending.remove(id) && self.sessions.is_rank(id) {
                let ip = stream.inner().local_addr()?.ip().to_canonical();
                if !ip.is_loopback() {
                    let _ = self.state.reached_at.set(ip);
                }
            }
        }
        Ok(())
    }
}
