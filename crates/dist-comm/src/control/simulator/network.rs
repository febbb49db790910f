//! A virtual TCP between hosts, with a virtual clock.
//!
//! A segment that a fault holds up is sent again after a timeout that doubles, as TCP's does, so a path
//! that has healed delivers late. Closing a socket that has unread bytes resets it, and loses what it had
//! yet to send. A host answers for its sockets while its process is paused.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use mio::Token;

use crate::control::network::{LISTENER, Stream};

const MTU: usize = 1500;
const FIRST_RETRANSMISSION: Duration = Duration::from_millis(200);

pub(super) type SocketId = usize;

/// What happens at a moment of virtual time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Action {
    Transmit(SocketId),
    Turn(usize),
    /// The fault of this index begins, or ends.
    Fault(usize, bool),
}

pub(super) struct Net {
    pub now: Duration,
    pub random: Rng,
    pub hosts: Vec<Host>,
    pub sockets: Vec<Socket>,
    /// Those that a fault has reset.
    pub reset: Vec<SocketId>,
    /// Whether a path carries nothing while its reverse is cut. TCP lies between the two: it goes on
    /// for a while without acknowledgements.
    needs_acks: bool,
    agenda: BinaryHeap<Reverse<(Duration, Action)>>,
}

/// It has one process, whose rank is its index.
#[derive(Clone, Default)]
pub(super) struct Host {
    pub has_exited: bool,
    pub ready: Vec<Token>,
    /// When its process runs next.
    pub next_turn: Option<Duration>,
    /// The path to each host.
    pub paths: Vec<Path>,
    backlog: VecDeque<SocketId>,
}

/// Each count is of the faults that are in force.
#[derive(Clone, Copy, Default)]
pub(super) struct Path {
    pub cuts: i32,
    pub mtu_black_holes: i32,
    /// Firewalls that answer every segment with a reset.
    pub rejections: i32,
    pub delays: i32,
}

#[derive(Default)]
pub(super) struct Socket {
    pub hosts: (usize, usize),
    pub is_link: bool,
    pub is_black_holed: bool,
    peer: Option<SocketId>,
    token: Option<Token>,
    is_closed: bool,
    error: Option<ErrorKind>,
    received: VecDeque<u8>,
    has_fin: bool,
    outgoing: VecDeque<Segment>,
    retransmissions: u32,
}

enum Segment {
    Syn,
    Data(Vec<u8>),
    Fin,
    Reset,
}

pub(super) fn address_of(host: usize) -> SocketAddr {
    (Ipv4Addr::new(10, 0, 0, host as u8), 1).into()
}

impl Net {
    pub(super) fn new(size: usize, mut random: Rng) -> Self {
        let hosts = vec![Host { paths: vec![Path::default(); size], ..Host::default() }; size];
        let (now, sockets, reset, agenda) = Default::default();
        Self { now, needs_acks: random.bool(), random, hosts, sockets, reset, agenda }
    }

    pub(super) fn schedule(&mut self, after: Duration, action: Action) {
        self.agenda.push(Reverse((self.now + after, action)));
    }

    /// Advances the clock to the next action that is not the network's own, if one comes before `end`.
    pub(super) fn next(&mut self, end: Duration) -> Option<Action> {
        loop {
            let Reverse((now, action)) = self.agenda.pop().filter(|Reverse((at, _))| *at < end)?;
            self.now = now;
            match action {
                Action::Transmit(socket) => self.transmit(socket),
                Action::Turn(host)
                    if self.hosts[host].next_turn.take_if(|at| *at == now).is_none() => {}
                action => return Some(action),
            }
        }
    }

    /// Has a process run `after` so long, plus the scheduler's delay, unless it will run sooner.
    pub(super) fn wake(&mut self, host: usize, after: Duration) {
        let after = after + Duration::from_micros(self.random.u64(1..300));
        if self.hosts[host].next_turn.is_none_or(|at| self.now + after < at) {
            self.hosts[host].next_turn = Some(self.now + after);
            self.schedule(after, Action::Turn(host));
        }
    }

    pub(super) fn connect(&mut self, from: usize, to: IpAddr, token: Token) -> SocketId {
        let to = (0..self.hosts.len()).find(|&host| address_of(host).ip() == to).unwrap();
        self.sockets.push(Socket { hosts: (from, to), token: Some(token), ..Socket::default() });
        self.send(self.sockets.len() - 1, Segment::Syn);
        self.sockets.len() - 1
    }

    pub(super) fn accept(&mut self, host: usize, token: Token) -> Option<SocketId> {
        let socket = self.hosts[host].backlog.pop_front()?;
        self.sockets[socket].token = Some(token);
        Some(socket)
    }

    pub(super) fn read(&mut self, id: SocketId, into: &mut [u8]) -> io::Result<usize> {
        let socket = &mut self.sockets[id];
        match socket.error {
            _ if !socket.received.is_empty() || socket.has_fin => socket.received.read(into),
            error => Err(error.unwrap_or(ErrorKind::WouldBlock).into()),
        }
    }

    pub(super) fn write(&mut self, id: SocketId, bytes: &[u8]) -> io::Result<usize> {
        match self.sockets[id] {
            Socket { error: Some(error), .. } => return Err(error.into()),
            Socket { peer: None, .. } => return Err(ErrorKind::WouldBlock.into()),
            _ => self.send(id, Segment::Data(bytes.to_vec())),
        }
        Ok(bytes.len())
    }

    pub(super) fn close(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id];
        if std::mem::replace(&mut socket.is_closed, true) || socket.error.is_some() {
        } else if socket.received.is_empty() && socket.peer.is_some() {
            self.send(id, Segment::Fin);
        } else {
            self.abort(id);
        }
    }

    /// Resets a connection from this end.
    pub(super) fn abort(&mut self, id: SocketId) {
        self.fail(id, ErrorKind::ConnectionAborted);
        self.send(id, Segment::Reset);
    }

    /// Whether a fault has reset a link, or a connection in whose handshake one end had gone on to make one.
    pub(super) fn has_reset_a_link(&self) -> bool {
        let ends = self.reset.iter().flat_map(|&id| [Some(id), self.sockets[id].peer]);
        ends.flatten().any(|id| self.sockets[id].is_link)
    }

    pub(super) fn is_open(&self, id: SocketId) -> bool {
        matches!(self.sockets[id], Socket { peer: Some(_), is_closed: false, error: None, .. })
    }

    pub(super) fn has_unacked(&self, id: SocketId) -> bool {
        !self.sockets[id].outgoing.is_empty()
    }

    /// The process of `host` has ended.
    pub(super) fn exit(&mut self, host: usize) {
        self.hosts[host].has_exited = true;
        for id in 0..self.sockets.len() {
            if self.sockets[id].hosts.0 == host {
                self.close(id);
            }
        }
    }

    fn send(&mut self, id: SocketId, segment: Segment) {
        let Socket { hosts: (from, to), outgoing, .. } = &mut self.sockets[id];
        outgoing.push_back(segment);
        if outgoing.len() == 1 {
            let most = if self.hosts[*from].paths[*to].delays > 0 { 30_000 } else { 500 };
            let delay = Duration::from_micros(self.random.u64(20..most));
            self.schedule(delay, Action::Transmit(id));
        }
    }

    fn transmit(&mut self, id: SocketId) {
        while let Some(segment) = self.sockets[id].outgoing.pop_front() {
            let Socket { hosts: (from, to), peer, is_black_holed, .. } = self.sockets[id];
            let (path, back) = (self.hosts[from].paths[to], self.hosts[to].paths[from]);
            let is_held = path.cuts > 0
                || is_black_holed
                || back.cuts > 0 && (self.needs_acks || matches!(segment, Segment::Syn))
                || path.mtu_black_holes > 0
                    && matches!(&segment, Segment::Data(it) if it.len() > MTU);
            let is_refused = self.hosts[to].has_exited || path.rejections > 0;
            match (segment, peer) {
                (Segment::Reset, _) if is_held => {}
                (segment, _) if is_held => {
                    let socket = &mut self.sockets[id];
                    socket.outgoing.push_front(segment);
                    socket.retransmissions += 1;
                    let timeout = FIRST_RETRANSMISSION * (1 << (socket.retransmissions - 1).min(9));
                    return self.schedule(timeout, Action::Transmit(id));
                }
                (Segment::Syn, _) if is_refused => self.fail(id, ErrorKind::ConnectionRefused),
                (Segment::Syn, _) => {
                    let other = self.sockets.len();
                    self.sockets.push(Socket {
                        hosts: (to, from),
                        peer: Some(id),
                        ..Socket::default()
                    });
                    self.sockets[id].peer = Some(other);
                    self.hosts[to].backlog.push_back(other);
                    self.hosts[to].ready.push(LISTENER);
                    self.wake(to, Duration::ZERO);
                    self.notify(id);
                }
                (_, None) => {}
                (Segment::Reset, Some(peer)) => self.fail(peer, ErrorKind::ConnectionReset),
                _ if path.rejections > 0 => self.fail(id, ErrorKind::ConnectionReset),
                (_, Some(peer)) if !self.is_open(peer) => self.abort(peer),
                (segment, Some(peer)) => {
                    match segment {
                        Segment::Data(bytes) => self.sockets[peer].received.extend(&bytes),
                        _ => self.sockets[peer].has_fin = true,
                    }
                    self.notify(peer);
                }
            }
            self.sockets[id].retransmissions = 0;
        }
    }

    fn fail(&mut self, id: SocketId, error: ErrorKind) {
        self.sockets[id].error.get_or_insert(error);
        self.sockets[id].outgoing.clear();
        self.notify(id);
    }

    fn notify(&mut self, id: SocketId) {
        if let Socket { hosts: (host, _), token, is_closed: false, is_link, .. } = self.sockets[id]
        {
            self.hosts[host].ready.extend(token.filter(|_| !is_link));
            self.wake(host, Duration::ZERO);
        }
    }
}

pub(super) struct VirtualStream {
    pub net: Rc<RefCell<Net>>,
    pub socket: SocketId,
}

impl Stream for VirtualStream {
    fn read(&mut self, into: &mut [u8], _: &mut Option<OwnedFd>) -> io::Result<usize> {
        self.net.borrow_mut().read(self.socket, into)
    }

    fn write(&mut self, bytes: &[u8], _: Option<BorrowedFd<'_>>) -> io::Result<usize> {
        self.net.borrow_mut().write(self.socket, bytes)
    }

    fn peer_ip(&self) -> Option<IpAddr> {
        Some(address_of(self.net.borrow().sockets[self.socket].hosts.1).ip())
    }

    fn is_same_user(&self) -> bool {
        false
    }
}

impl Drop for VirtualStream {
    /// The socket of a link belongs to the program.
    fn drop(&mut self) {
        let mut net = self.net.borrow_mut();
        if !net.sockets[self.socket].is_link {
            net.close(self.socket);
        }
    }
}
