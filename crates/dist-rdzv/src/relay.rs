//! Forwards TCP connections, for hosts that share no cable on a network that does not route.
//!
//! A *tunnel* is a connection that came to one of the relay's ports, joined to one that the relay opened
//! to that port's target. The relay reads nothing in it, so the two ends prove themselves to each other as
//! they would directly. A target that refuses only closes the tunnel.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use socket2::{Domain, Socket, Type};

use crate::guest::{CloseOnFork, LeakOnFork, spawn_thread};

/// Each way of each tunnel holds this much, and gets one read of it before the others have their turn.
const BUFFER: usize = 128 << 10;
/// A ring of 64 ranks needs under half as many.
const MAX_TUNNELS: usize = 4096;
/// How often a retired relay looks at the time.
const TICK: Duration = Duration::from_millis(20);
const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

/// A nonblocking listener, and where its connections go.
pub type Route = (CloseOnFork<Socket>, SocketAddr);

/// When a relay that is no longer needed by its own process ends.
#[derive(Clone, Copy, Default)]
pub struct Linger {
    /// After so long with no tunnel.
    pub unused: Duration,
    /// After so long with tunnels that carry nothing.
    pub silent: Duration,
}

/// A thread that serves routes until it is dropped.
pub struct Relay {
    linger: Arc<OnceLock<Linger>>,
    thread: LeakOnFork<(Waker, Option<JoinHandle<()>>)>,
}

impl Relay {
    /// Starts the thread.
    pub fn start(routes: Vec<Route>) -> io::Result<Self> {
        let (poll, linger) = (Poll::new()?, Arc::new(OnceLock::new()));
        let waker = Waker::new(poll.registry(), WAKER)?;
        for (listener, _) in &routes {
            poll.registry().register(
                &mut SourceFd(&listener.as_raw_fd()),
                LISTENER,
                Interest::READABLE,
            )?;
        }
        let shared = Arc::clone(&linger);
        let thread = spawn_thread("dist-relay", move || serve(poll, &routes, &shared))?;
        Ok(Self { linger, thread: LeakOnFork::new((waker, Some(thread))) })
    }

    /// From now on it ends by itself, once other processes have no more use for it.
    pub fn retire(&self, linger: Linger) {
        if !self.thread.is_inherited() && self.linger.set(linger).is_ok() {
            let _ = self.thread.0.wake();
        }
    }

    /// Whether it has ended. It has in a forked child.
    pub fn has_ended(&self) -> bool {
        self.thread.is_inherited() || self.thread.1.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Relay {
    /// Ends it at once, unless it has been retired. Then it waits for the end.
    fn drop(&mut self) {
        self.retire(Linger::default());
        if !self.has_ended() {
            self.thread.1.take().map(JoinHandle::join);
        }
    }
}

fn serve(mut poll: Poll, routes: &[Route], linger: &OnceLock<Linger>) {
    let (mut tunnels, mut events) = (HashMap::new(), Events::with_capacity(256));
    let (mut last_token, mut busy) = (LISTENER, Vec::new());
    let mut quiet_since = None;
    loop {
        let timeout =
            if busy.is_empty() { linger.get().map(|_| TICK) } else { Some(Duration::ZERO) };
        if poll
            .poll(&mut events, timeout)
            .is_err_and(|error| error.kind() != io::ErrorKind::Interrupted)
        {
            return;
        }
        busy.extend(events.iter().map(|event| event.token()));
        busy.sort_unstable();
        busy.dedup();
        for (listener, target) in routes.iter().filter(|_| busy.contains(&LISTENER)) {
            while let Ok((client, _)) = CloseOnFork::open_with(|| listener.accept()) {
                last_token.0 += 1;
                let open = || Tunnel::open(client, *target, &poll, last_token).ok();
                tunnels.extend(
                    (tunnels.len() < MAX_TUNNELS).then(open).flatten().map(|it| (last_token, it)),
                );
            }
        }
        // Readiness is reported only when it changes, so a tunnel stays busy until it would have to wait.
        busy.retain(|token| {
            let Some(tunnel) = tunnels.get_mut(token) else { return false };
            let has_moved = tunnel.pump();
            if tunnel.ways.iter().all(|way| way.has_ended) {
                tunnels.remove(token);
            }
            has_moved
        });
        if let Some(linger) = linger.get() {
            let since = *quiet_since
                .insert(quiet_since.filter(|_| busy.is_empty()).unwrap_or_else(Instant::now));
            if since.elapsed() >= if tunnels.is_empty() { linger.unused } else { linger.silent } {
                return;
            }
        }
    }
}

struct Tunnel {
    sockets: [CloseOnFork<Socket>; 2],
    /// What was read from each socket.
    ways: [Way; 2],
}

#[derive(Default)]
struct Way {
    buffer: Vec<u8>,
    unsent: Range<usize>,
    has_ended: bool,
}

impl Tunnel {
    fn open(
        client: CloseOnFork<Socket>,
        target: SocketAddr,
        poll: &Poll,
        token: Token,
    ) -> io::Result<Self> {
        let server =
            CloseOnFork::open(|| Socket::new(Domain::for_address(target), Type::STREAM, None))?;
        for socket in [&client, &server] {
            socket.set_nonblocking(true)?;
            socket.set_tcp_nodelay(true)?;
            socket.set_keepalive(true)?;
        }
        match server.connect(&target.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        for socket in [&client, &server] {
            let interest = Interest::READABLE | Interest::WRITABLE;
            poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), token, interest)?;
        }
        Ok(Self { sockets: [client, server], ways: Default::default() })
    }

    /// Returns whether any byte moved.
    fn pump(&mut self) -> bool {
        let ([client, server], [up, down]) = (&self.sockets, &mut self.ways);
        up.pump(client, server) | down.pump(server, client)
    }
}

impl Way {
    fn pump(&mut self, mut from: &Socket, to: &Socket) -> bool {
        let mut has_moved = false;
        if self.unsent.is_empty() && !self.has_ended {
            self.buffer.resize(BUFFER, 0);
            match from.read(&mut self.buffer) {
                Ok(count @ 1..) => (self.unsent, has_moved) = (0..count, true),
                Err(error) if must_wait(&error) => {}
                _ => {
                    self.has_ended = true;
                    let _ = to.shutdown(Shutdown::Write);
                }
            }
        }
        if !self.unsent.is_empty() {
            // The thread blocks SIGPIPE.
            match to.send(&self.buffer[self.unsent.clone()]) {
                Ok(count) => self.unsent.start += count,
                Err(error) if must_wait(&error) => return has_moved,
                // That end is gone. Reading goes on, since closing a socket that has unread bytes would
                // reset it, and lose what the end that is gone sent last.
                Err(_) => self.unsent = 0..0,
            }
            has_moved = true;
        }
        has_moved
    }
}

/// While a connection is still being made, some systems report `NotConnected` for `WouldBlock`.
fn must_wait(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::NotConnected)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::thread;

    use super::*;

    fn relay_to(target: SocketAddr) -> (Relay, SocketAddr) {
        let listener = CloseOnFork::open(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        (Relay::start(vec![(listener.map(Socket::from), target)]).unwrap(), address)
    }

    fn read_all(mut stream: &TcpStream) -> Vec<u8> {
        let mut bytes = Vec::new();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    }

    #[test]
    fn a_retired_relay_carries_each_way_to_its_end() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let (relay, address) = relay_to(server.local_addr().unwrap());
        let client = TcpStream::connect(address).unwrap();
        let (server, _) = server.accept().unwrap();
        let bytes = Vec::from_iter((0..20_000_000).map(|index: u32| (index % 251) as u8));
        let send = |mut stream: &TcpStream| {
            stream.write_all(&bytes).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap()
        };
        relay.retire(Linger { unused: Duration::ZERO, silent: Duration::from_secs(60) });
        thread::scope(|scope| {
            scope.spawn(|| send(&client));
            assert!(read_all(&server) == bytes);
            scope.spawn(|| send(&server));
            assert!(read_all(&client) == bytes);
        });
    }

    #[test]
    fn a_target_that_refuses_closes_the_tunnel() {
        let unlistening = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        unlistening.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let (_relay, address) = relay_to(unlistening.local_addr().unwrap().as_socket().unwrap());
        assert_eq!(read_all(&TcpStream::connect(address).unwrap()), []);
    }
}
