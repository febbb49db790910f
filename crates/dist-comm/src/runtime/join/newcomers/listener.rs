//! A member's side of joining: the thread that answers newcomers, and the requests that wait for a grow.
//!
//! Every rank has the thread, and tries to bind the port until it does. So one rank on each host has it,
//! and another takes over when that one goes. It is not the control thread, so that strangers cannot
//! delay a heartbeat.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dist_env::{Endpoint, Key};
use dist_rdzv::dial::{Role, resolve};
use dist_rdzv::guest::{CloseOnFork, spawn_thread};
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::Socket;

use super::channel::Channel;
use super::{RENEW_AFTER, Request, Terms, Ticket, can_be_dialled};
use crate::runtime::ProcessState;
use crate::runtime::join::addresses;
use crate::types::Member;
use crate::util::lock;

/// How often a rank tries to bind the port, and the listener looks for connections that have expired.
const TICK: Duration = Duration::from_millis(200);
/// The most connections that have yet to prove the key, and how long each may take.
const MAX_STRANGERS: usize = 64;
const PROOF_TIMEOUT: Duration = Duration::from_secs(5);
/// The thread rests after every so many connections or reads, so a flood takes little of a core.
const BATCH: usize = 16;
const REST: Duration = Duration::from_millis(10);
/// The most requests that wait at one listener. A further one is turned away, and asks again.
const MAX_WAITING: usize = 256;
pub(crate) const MAX_CONNECTIONS: usize = MAX_STRANGERS + MAX_WAITING;

/// Listens at `address`. One that names no interface stands for those of `offer`, if `DIST_IFACE` chose them.
pub(crate) fn bind(
    address: &Endpoint,
    offer: &[IpAddr],
    is_chosen: bool,
) -> io::Result<CloseOnFork<Socket>> {
    addresses::listen(&locate(address, offer, is_chosen)?.into())
}

fn locate(address: &Endpoint, offer: &[IpAddr], is_chosen: bool) -> io::Result<SocketAddr> {
    let found = resolve(&address.host, Instant::now() + PROOF_TIMEOUT)?;
    let ip = match found.first().ok_or(io::ErrorKind::AddrNotAvailable)?.ip() {
        any if any.is_unspecified() && is_chosen => addresses::covering(offer),
        any if any.is_unspecified() && offer.iter().any(IpAddr::is_ipv6) => {
            std::net::Ipv6Addr::UNSPECIFIED.into()
        }
        ip => ip,
    };
    Ok(SocketAddr::new(ip, address.port))
}

struct Waiting {
    channel: Channel,
    members: Vec<Arc<Member>>,
    since: Instant,
}

/// The requests that wait, oldest first.
#[derive(Default)]
struct Queue {
    requests: Mutex<VecDeque<Waiting>>,
    /// Lets a grow find that nobody waits without the lock.
    is_occupied: AtomicBool,
}

impl Queue {
    /// Lets `work` see the requests whose newcomers are still there, as far as is known.
    fn with<T>(&self, work: impl FnOnce(&mut VecDeque<Waiting>) -> T) -> T {
        let mut requests = lock(&self.requests);
        requests.retain(|it| it.since.elapsed() < 2 * RENEW_AFTER && it.channel.is_quiet());
        let result = work(&mut requests);
        self.is_occupied.store(!requests.is_empty(), Ordering::Release);
        result
    }
}

pub(crate) struct Listener {
    queue: Arc<Queue>,
    /// Shutting this down ends the thread.
    stop: CloseOnFork<UnixStream>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Listener {
    /// Does nothing unless the process is to listen. It may have `bound` the port already.
    pub(crate) fn start(
        process: &ProcessState,
        bound: Option<CloseOnFork<Socket>>,
    ) -> io::Result<()> {
        let options = &process.options;
        let (Some(address), Some(key), Some(parameters)) =
            (&options.listen, options.key.clone(), process.control.parameters())
        else {
            return Ok(());
        };
        let offer = Vec::from_iter(process.me.addresses.iter().map(SocketAddr::ip));
        let terms = Terms::of(process, parameters.clone(), address.port);
        let address = locate(address, &offer, options.interface.is_some())?;
        let (queue, (stop, stopped)) =
            (Arc::<Queue>::default(), CloseOnFork::open_with(UnixStream::pair)?);
        let stopped = CloseOnFork::open(|| io::Result::Ok(stopped))?;
        let strangers = VecDeque::new();
        let server =
            Server { socket: bound, address, key, terms, queue: Arc::clone(&queue), strangers };
        let thread = Mutex::new(Some(spawn_thread("dist-listen", move || server.run(&stopped))?));
        process.listener.get_or_init(|| Self { queue, stop, thread });
        Ok(())
    }

    /// How many requests wait here that are for at most `room` ranks.
    pub(crate) fn count(&self, room: usize) -> usize {
        if !self.queue.is_occupied.load(Ordering::Acquire) {
            return 0;
        }
        self.queue.with(|all| all.iter().filter(|it| it.members.len() <= room).count())
    }

    /// Answers the oldest of those. Returns its newcomers, if they confirm within `patience` that they
    /// are still there.
    pub(crate) fn answer(
        &self,
        room: usize,
        ticket: &Ticket,
        patience: Duration,
    ) -> Option<Vec<Arc<Member>>> {
        let oldest = |all: &mut VecDeque<Waiting>| {
            all.remove(all.iter().position(|it| it.members.len() <= room)?)
        };
        let (Waiting { mut channel, members, .. }, deadline) =
            (self.queue.with(oldest)?, Instant::now() + patience);
        let confirmed =
            channel.send(ticket, deadline).and_then(|()| channel.receive::<()>(deadline));
        let host = &members[0].host_name;
        confirmed.inspect_err(|error| tracing::info!(%host, %error, "a newcomer has gone")).ok()?;
        Some(members)
    }

    /// Gives up the port, and turns away those who wait, so that they find another rank. It does not wait.
    pub(crate) fn stop(&self) {
        let _ = self.stop.shutdown(std::net::Shutdown::Both);
    }

    pub(crate) fn join(&self) {
        lock(&self.thread).take().map(JoinHandle::join);
    }
}

struct Server {
    socket: Option<CloseOnFork<Socket>>,
    address: SocketAddr,
    key: Key,
    terms: Terms,
    queue: Arc<Queue>,
    /// The connections that have not made their request yet, oldest first, and when each came.
    strangers: VecDeque<(Channel, Instant)>,
}

impl Server {
    fn run(mut self, stopped: &CloseOnFork<UnixStream>) {
        let mut work = 0;
        while let Some(ready) = self.wait(stopped) {
            for ((channel, since), is_ready) in
                std::mem::take(&mut self.strangers).into_iter().zip(ready)
            {
                work += usize::from(is_ready);
                let channel = if is_ready { self.serve(channel) } else { Some(channel) };
                self.strangers.extend(
                    channel.filter(|_| since.elapsed() < PROOF_TIMEOUT).map(|it| (it, since)),
                );
            }
            work += self.accept();
            if work >= BATCH {
                std::thread::sleep(REST);
                work = 0;
            }
        }
        self.queue.with(VecDeque::clear);
    }

    /// Returns which strangers have sent something, or `None` once stopped.
    fn wait(&mut self, stopped: &CloseOnFork<UnixStream>) -> Option<Vec<bool>> {
        if self.socket.is_none() {
            self.socket = addresses::listen(&self.address.into()).ok();
        }
        let mut watched = vec![PollFd::new(stopped, PollFlags::IN)];
        watched
            .extend(self.strangers.iter().map(|(channel, _)| PollFd::new(channel, PollFlags::IN)));
        watched.extend(self.socket.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
        // After an interruption nothing is ready, and the next turn looks again.
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(TICK).ok().as_ref());
        let mut ready = watched.iter().map(|it| !it.revents().is_empty());
        (ready.next() == Some(false)).then(|| ready.collect())
    }

    /// Returns how much work that was.
    fn accept(&mut self) -> usize {
        let Some(listening) = &self.socket else { return 0 };
        for count in 0..BATCH {
            let socket = match CloseOnFork::open_with(|| listening.accept()) {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return count,
                // With no descriptor free, the connection stays ready, and only a rest keeps this from spinning.
                Err(_) => break,
            };
            if self.strangers.len() >= MAX_STRANGERS {
                let silent = self.strangers.iter().position(|(channel, _)| !channel.has_mark());
                self.strangers.remove(silent.unwrap_or(0));
            }
            let channel = Channel::new(socket, Role::Server, &self.key);
            self.strangers.extend(channel.ok().map(|channel| (channel, Instant::now())));
        }
        BATCH
    }

    /// Reads what a connection has sent. Gives it back if its request is still to come.
    fn serve(&self, mut channel: Channel) -> Option<Channel> {
        let Request { members, secret_check } = match channel.try_receive() {
            Ok(request) => request,
            Err(error) => return (error.kind() == io::ErrorKind::WouldBlock).then_some(channel),
        };
        // The terms are short, so a new connection has room for them.
        channel.send(&self.terms, Instant::now()).ok()?;
        if can_be_dialled(&members) && secret_check == self.terms.parameters.secret.check() {
            self.queue.with(|all| {
                all.retain(|it| it.members[0].id != members[0].id);
                if all.len() < MAX_WAITING {
                    all.push_back(Waiting { channel, members, since: Instant::now() });
                }
            });
        }
        None
    }
}
