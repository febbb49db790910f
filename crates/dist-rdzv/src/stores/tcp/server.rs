//! Binds the store's port, and owns the thread that serves it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dist_env::Endpoint;
use socket2::{Domain, Socket, Type};

use super::loopback::check_loopback;
use super::reactor::{Reactor, ServerState};
use crate::error::{Error, Result, Warning};
use crate::guest::{CloseOnFork, LeakOnFork, spawn_thread};
use crate::stores::tcp::{Access, TcpStore};

/// Serves a store in PyTorch's TCPStore protocol, on one thread, until it is dropped.
///
/// ```
/// use std::time::{Duration, Instant};
/// use dist_rdzv::dist_env::Key;
/// use dist_rdzv::{Access, Store, TcpServer, TcpStore};
///
/// let deadline = Instant::now() + Duration::from_secs(10);
/// let access = Access::job("demo", Some(Key::new("secret")));
/// let server = TcpServer::bind("127.0.0.1:0".parse()?, access.clone())?;
///
/// let mut client = TcpStore::connect(&server.local_addr().into(), &access, deadline)?;
/// assert_eq!(client.add("visits", 1, deadline)?, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct TcpServer {
    address: SocketAddr,
    access: Access,
    state: Arc<ServerState>,
    /// A forked child has no such thread, and must leave its parent's alone.
    thread: LeakOnFork<Option<(mio::Waker, JoinHandle<()>)>>,
}

impl TcpServer {
    /// Listens at exactly `address`. Port 0 takes a free port, and `[::]` takes IPv4 clients too.
    ///
    /// # Errors
    /// [`Error::PortBusy`] if the port is taken, and [`Error::Io`] if the system refuses otherwise.
    pub fn bind(address: SocketAddr, access: Access) -> Result<Self> {
        Self::start(address, access).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::PortBusy { address: address.to_string() },
            io::ErrorKind::AddrNotAvailable if let Err(down) = check_loopback() => down,
            _ => Error::io(format!("serving the store on {address}"), error),
        })
    }

    /// Listens so that clients which dial `endpoint` arrive: on loopback only if that is what it
    /// names, and otherwise on every interface, since a host cannot always recognise the name or
    /// address by which others reach it.
    #[doc(hidden)]
    pub fn serve(endpoint: &Endpoint, access: Access) -> Result<Self> {
        let choices: [IpAddr; 2] = match endpoint.host.parse::<IpAddr>() {
            Ok(ip) if endpoint.is_loopback() => [ip.to_canonical(); 2],
            Ok(IpAddr::V4(_)) => [Ipv4Addr::UNSPECIFIED.into(); 2],
            _ if endpoint.is_loopback() => [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            _ => [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        };
        match Self::bind((choices[0], endpoint.port).into(), access.clone()) {
            // The host may lack the first address family, so try the other.
            Err(Error::Io { .. }) => Self::bind((choices[1], endpoint.port).into(), access),
            result => result,
        }
    }

    fn start(address: SocketAddr, access: Access) -> io::Result<Self> {
        let socket =
            CloseOnFork::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        // The system lowers this to its own limit.
        socket.listen(i32::from(i16::MAX))?;
        let listener = socket.map(std::net::TcpListener::from);
        let address = listener.local_addr()?;

        let state = Arc::new(ServerState::default());
        let (reactor, waker) = Reactor::new(listener, access.clone(), state.clone())?;
        let thread = spawn_thread("dist-store", || reactor.run())?;
        Ok(Self { address, access, state, thread: LeakOnFork::new(Some((waker, thread))) })
    }

    /// The address that is bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// What to tell the user if this store has no key and listens beyond loopback.
    #[doc(hidden)]
    pub fn warning(&self) -> Option<Warning> {
        let exposed = !self.access.has_key() && !self.address.ip().to_canonical().is_loopback();
        exposed.then_some(Warning::OpenStore { address: self.address })
    }

    /// A client of this server.
    ///
    /// # Errors
    /// As for [`TcpStore::connect`].
    pub fn connect(&self, deadline: Instant) -> Result<TcpStore> {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        TcpStore::connect(&address.into(), &self.access, deadline)
    }

    /// Stops listening at once, but serves the present clients until they disconnect, for at most
    /// `linger`. Clients that are blocked in a wait are disconnected.
    #[doc(hidden)]
    pub fn finish(self, linger: Duration) {
        // Cap it at over a century, so that adding it to an `Instant` cannot overflow.
        let linger = linger.min(Duration::from_secs(u32::MAX.into()));
        let _ = self.state.stop_by.set(Instant::now() + linger);
    }

    /// The address at which a client on another host reached this one.
    pub(crate) fn reached_at(&self) -> Option<IpAddr> {
        self.state.reached_at.get().copied()
    }
}

impl Drop for TcpServer {
    fn drop(&mut self) {
        if self.thread.is_inherited() {
            return;
        }
        let _ = self.state.stop_by.set(Instant::now());
        if let Some((waker, thread)) = self.thread.take()
            && waker.wake().is_ok()
        {
            let _ = thread.join();
        }
    }
}
