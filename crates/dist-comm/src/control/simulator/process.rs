//! What an agent needs of its process, in the simulator: the network, and a runtime with one
//! communicator, or two during a grow.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use mio::Token;
use socket2::SockAddr;

use super::network::{Net, SocketId, VirtualStream};
use crate::control::network::{Network, Stream};
use crate::control::{Event, Runtime};
use crate::link::{Change, Watch};
use crate::transport::{Owner, Transport};
use crate::types::{Cause, ContextId, ErrorKind, Group, Member, ProcessId};
use crate::util::lock;

pub(super) struct Communicator {
    pub group: Group,
    pub failure: OnceLock<ErrorKind>,
}

pub(super) struct VirtualRuntime {
    pub comm: Mutex<Arc<Communicator>>,
    pub trial: Mutex<Option<Arc<Communicator>>>,
    pub fatal_error: OnceLock<ErrorKind>,
    /// The links that have been opened, or with no socket reset, in order.
    pub link_changes: Mutex<Vec<(ProcessId, Option<SocketId>)>>,
    /// When each open link last brought anything.
    pub heard: Mutex<Vec<(ProcessId, Duration)>>,
}

impl VirtualRuntime {
    pub(super) fn comm(&self) -> Arc<Communicator> {
        Arc::clone(&lock(&self.comm))
    }

    fn comms(&self) -> impl Iterator<Item = Arc<Communicator>> {
        std::iter::once(self.comm()).chain(lock(&self.trial).clone())
    }
}

impl Runtime for VirtualRuntime {
    fn on_event(&self, event: &Event) -> Option<Cause> {
        for comm in self.comms() {
            let Communicator { group, failure } = &*comm;
            let kind = match event {
                Event::Exited(process, reason) if reason.is_fatal() => {
                    group.rank_of(*process).map(|rank| reason.blame(group.peer(rank)))
                }
                Event::Failed(context, cause) if *context == group.context => {
                    Some(cause.explain(group, |_| None))
                }
                _ => None,
            };
            kind.map(|kind| failure.set(kind));
        }
        None
    }

    fn contexts_with(&self, process: ProcessId) -> Vec<ContextId> {
        self.comms().filter_map(|it| it.group.rank_of(process).map(|_| it.group.context)).collect()
    }

    fn change_link(&self, peer: ProcessId, _: Change) {
        lock(&self.link_changes).push((peer, None));
    }

    fn watch_links(&self, _: Watch) -> Vec<(ProcessId, Duration)> {
        lock(&self.heard).clone()
    }

    fn fail_all(&self, cause: ErrorKind) {
        let _ = self.fatal_error.set(cause);
    }

    // The program runs after each turn of the agent, and there is no supervisor.
    fn progress_links(&self) {}
    fn wake(&self) {}
    fn blame(&self, _: &Member) {}
}

impl Owner for VirtualRuntime {
    fn add_transport(&self, _: Arc<Member>, _: Box<dyn Transport>) {
        unreachable!("the virtual network has no connectors");
    }

    fn break_down(&self, cause: ErrorKind) {
        panic!("{cause}");
    }

    fn has_stopped(&self) -> bool {
        self.fatal_error.get().is_some()
    }
}

pub(super) struct VirtualNetwork {
    pub net: Rc<RefCell<Net>>,
    pub host: usize,
    pub runtime: Arc<VirtualRuntime>,
}

impl VirtualNetwork {
    fn stream(&self, socket: SocketId) -> Box<dyn Stream> {
        Box::new(VirtualStream { net: Rc::clone(&self.net), socket })
    }
}

impl Network for VirtualNetwork {
    fn connect(&self, address: &SockAddr, token: Token) -> io::Result<Box<dyn Stream>> {
        let to = address.as_socket().unwrap().ip();
        Ok(self.stream(self.net.borrow_mut().connect(self.host, to, token)))
    }

    fn accept(&self, token: Token) -> io::Result<Option<Box<dyn Stream>>> {
        Ok(self.net.borrow_mut().accept(self.host, token).map(|socket| self.stream(socket)))
    }

    fn nonce(&self) -> io::Result<[u8; 32]> {
        let mut nonce = [0; 32];
        self.net.borrow_mut().random.fill(&mut nonce);
        Ok(nonce)
    }

    fn max_descriptors(&self) -> usize {
        1024
    }

    fn allocate(&self, _: &Member, _: usize) -> io::Result<Option<OwnedFd>> {
        Ok(None)
    }

    fn open_link(
        &self,
        peer: Arc<Member>,
        stream: Box<dyn Stream>,
        _: io::Result<Arc<OwnedFd>>,
    ) -> io::Result<()> {
        let stream = (stream as Box<dyn Any>).downcast::<VirtualStream>().unwrap();
        self.net.borrow_mut().sockets[stream.socket].is_link = true;
        lock(&self.runtime.link_changes).push((peer.id, Some(stream.socket)));
        Ok(())
    }
}
