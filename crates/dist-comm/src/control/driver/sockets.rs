//! The agent's network, on nonblocking sockets.

use std::any::Any;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use dist_rdzv::dial::{Encryptable, Role};
use dist_rdzv::guest::CloseOnFork;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::process::{Resource, getrlimit};
use socket2::{SockAddr, SockRef, Socket, Type};

use crate::control::Secret;
use crate::control::network::{LISTENER, Network, Stream, is_exhaustion};
use crate::sys;
use crate::transport::{Connected, LocalEnd};
use crate::types::Member;

pub(crate) struct Sockets {
    pub(super) local: Arc<LocalEnd>,
    secret: Secret,
    listeners: Vec<CloseOnFork<Socket>>,
    registry: Registry,
}

pub(crate) struct SocketStream(pub Encryptable<CloseOnFork<TcpStream>>);

impl Sockets {
    pub(crate) fn new(
        local: Arc<LocalEnd>,
        secret: Secret,
        listeners: Vec<CloseOnFork<Socket>>,
        registry: Registry,
    ) -> io::Result<Self> {
        for listener in &listeners {
            registry.register(
                &mut SourceFd(&listener.as_raw_fd()),
                LISTENER,
                Interest::READABLE,
            )?;
        }
        Ok(Self { local, secret, listeners, registry })
    }

    fn register(
        &self,
        socket: CloseOnFork<Socket>,
        peer: &SockAddr,
        role: Role,
        token: Token,
    ) -> io::Result<Box<dyn Stream>> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), token, interest)?;
        let mut stream = Encryptable::plain(socket.map(Into::into));
        // What a local socket carries never leaves the kernel.
        if self.local.options.encrypts && peer.as_socket().is_some() {
            self.secret.encrypt(&mut stream, role)?;
        }
        Ok(Box::new(SocketStream(stream)))
    }
}

impl Network for Sockets {
    fn connect(&self, address: &SockAddr, token: Token) -> io::Result<Box<dyn Stream>> {
        let socket = CloseOnFork::open(|| Socket::new(address.domain(), Type::STREAM, None))?;
        configure(&socket, address)?;
        match socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => self.register(socket, address, Role::Client, token),
        }
    }

    fn accept(&self, token: Token) -> io::Result<Option<Box<dyn Stream>>> {
        for listener in &self.listeners {
            match CloseOnFork::open_with(|| listener.accept()) {
                Ok((socket, address)) => {
                    configure(&socket, &address)?;
                    return self.register(socket, &address, Role::Server, token).map(Some);
                }
                // With no descriptor free, `accept` fails even if no connection is waiting.
                Err(error) if is_exhaustion(&error) && !has_incoming(listener) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn nonce(&self) -> io::Result<[u8; 32]> {
        sys::random_secret()
    }

    fn max_descriptors(&self) -> usize {
        getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize
    }

    fn allocate(&self, peer: &Member, on_host: usize) -> io::Result<Option<OwnedFd>> {
        self.local.connector_for(peer).allocate(on_host)
    }

    fn open_link(
        &self,
        peer: Arc<Member>,
        stream: Box<dyn Stream>,
        memory: io::Result<Arc<OwnedFd>>,
    ) -> io::Result<()> {
        let stream = (stream as Box<dyn Any>).downcast::<SocketStream>();
        let SocketStream(socket) = *stream.expect("every stream of this network is a socket");
        self.registry.deregister(&mut SourceFd(&socket.inner().as_raw_fd()))?;
        let connector = self.local.connector_for(&peer);
        connector.open(&self.local, Connected { peer, socket, memory })
    }
}

impl Stream for SocketStream {
    fn read(&mut self, into: &mut [u8], attachment: &mut Option<OwnedFd>) -> io::Result<usize> {
        if self.0.is_encrypted() {
            return self.0.read(into);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let (mut room, flags) = ([IoSliceMut::new(into)], sys::RECEIVE_FLAGS);
        let read = rustix::net::recvmsg(self.0.inner(), &mut room, &mut ancillary, flags)?.bytes;
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                *attachment = descriptors.last();
            }
        }
        // Where `recvmsg` has no flag to make descriptors close-on-exec, that is a second step.
        if let Some(attachment) = attachment.as_ref().filter(|_| flags.is_empty()) {
            rustix::io::fcntl_setfd(attachment, rustix::io::FdFlags::CLOEXEC)?;
        }
        Ok(read)
    }

    fn write(&mut self, bytes: &[u8], attachment: Option<BorrowedFd<'_>>) -> io::Result<usize> {
        if self.0.is_encrypted() {
            return self.0.write(bytes);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if attachment.is_some() {
            ancillary.push(SendAncillaryMessage::ScmRights(attachment.as_slice()));
        }
        let flags = SendFlags::from_bits_retain(sys::NO_SIGPIPE as u32);
        Ok(rustix::net::sendmsg(self.0.inner(), &[IoSlice::new(bytes)], &mut ancillary, flags)?)
    }

    fn exchange_keys(&mut self) -> io::Result<()> {
        self.0.handshake()
    }

    fn awaits_keys(&self) -> bool {
        self.0.awaits_handshake()
    }

    fn peer_ip(&self) -> Option<IpAddr> {
        Some(self.0.inner().peer_addr().ok()?.ip().to_canonical())
    }

    fn is_same_user(&self) -> bool {
        // Some systems answer for a TCP socket too, and say that it is root's.
        let socket = SockRef::from(self.0.inner());
        socket.local_addr().is_ok_and(|it| it.is_unix()) && sys::is_same_user(socket.as_fd())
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
