//! The control plane: one thread per process that opens every connection, detects failed peers, and
//! spreads what all processes must know.
//!
//! - A *neighbour* is a peer with which this process keeps a control connection. Each process has
//!   only a few, and all those connections together form the *overlay*.
//! - A *heartbeat* is a message that goes to every neighbour at a fixed interval. A neighbour that
//!   sends nothing for the peer timeout is declared silent.
//! - An *event* is something that all must know, such as an exit or a communicator's failure.
//!   Events spread by *gossip*: a process forwards each new one to its neighbours.
//! - *Consensus* is how the ranks that call `shrink` agree on who goes on. Its messages are events.
//! - A process that the others have declared lost, but that still runs, is *fenced*: when it finds
//!   out, all its communicators fail.
//!
//! The thread carries no user data and never waits for a caller, so it keeps running while
//! the rank computes. Other threads send it a [`Command`], and it reaches them through [`Runtime`].
//!
//! | File | Job |
//! |---|---|
//! | `driver` | The thread's loop, which owns and connects the parts below |
//! | `connection_manager`, `dial` | Accepting, dialling and retrying connections |
//! | `connection`, `handshake` | Messages on a socket, and authentication |
//! | `overlay` | Which peers are neighbours, and what is sent to them |
//! | `event`, `event_log` | The events, and which of them are duplicates |
//! | `consensus` | Paxos, for `shrink` |
//! | `status` | Asking where every rank is, and wording the result |

mod connection;
mod connection_manager;
mod consensus;
mod dial;
mod driver;
mod event;
mod event_log;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshake;
mod overlay;
pub(crate) mod status;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

pub(crate) use consensus::{Decision, PaxosMessage, PeerStatus, ShrinkRequest};
use crossbeam_channel::Sender;
pub(crate) use event::{Event, InstanceId};
use event_log::Subjects;
pub(crate) use handshake::Secret;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::link::Links;
use crate::transport::{LocalEnd, Owner};
use crate::types::{Cause, ContextId, ErrorKind, ExitReason, Member, ProcessId};
use crate::util::{BoundedMap, IdMap, SpinLock, lock};

/// Changes whenever anything that travels between ranks does.
pub(crate) const PROTOCOL_VERSION: u8 = 3;

const WAKER: mio::Token = mio::Token(0);

/// What the other threads of a process ask of its control thread.
pub(crate) enum Command {
    /// Open the link to this process.
    OpenLink(ProcessId),
    /// Send shared memory to these processes, who will find it in [`Control::segments`].
    ShareSegment {
        context: ContextId,
        memory: OwnedFd,
        with: Vec<ProcessId>,
    },
    /// Drop this sender once all neighbours are connected. From then on they would notice if this
    /// process died, and gossip would reach it.
    NotifyWhenConnected(Sender<()>),
    Gossip(Event),
    /// This communicator has just been formed or closed here, or has refused a call. Apply the
    /// logged events about it again, since they may have arrived too early to have any effect.
    Replay(ContextId),
    /// Ask every process for the status of its communicators.
    Status(status::Requester),
    /// Take part in a shrink's consensus, until there is a decision.
    Shrink(ShrinkRequest),
    /// After a spawn: add the ring of parents and children to the overlay. This process is at
    /// `own_index` in it, and the other side is at `new`.
    AddPeers {
        ring: Vec<Arc<Member>>,
        own_index: usize,
        new: Range<usize>,
        heartbeat: Duration,
    },
    /// Gossip this process's exit, and end the thread.
    Leave(ExitReason),
    /// End the thread and tell nobody, as if the process had been killed.
    Kill,
}

/// The process's communicators, as far as the control thread needs them. No method may wait.
pub(crate) trait Runtime: Owner {
    /// Applies an event to the communicators that it concerns. If it shows that a peer made another
    /// call than this rank did, returns that mismatch.
    fn on_event(&self, event: &Event) -> Option<Cause>;
    /// Whether any open communicator has this process.
    fn has_member(&self, process: ProcessId) -> bool;
    /// Tells the supervisor, if there is one, who is at fault.
    fn blame(&self, culprit: &Member);
    /// Fails every communicator of this process, present or future, and tells nobody.
    fn fail_all(&self, cause: ErrorKind);
}

/// What a process must know to become a member of a job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JoinParameters {
    pub secret: Secret,
    /// The time between heartbeats.
    pub heartbeat: Duration,
}

/// What a control thread starts from.
pub(crate) struct Setup {
    pub listeners: Vec<Socket>,
    pub parameters: JoinParameters,
    pub members: Vec<Arc<Member>>,
    /// In a spawned world, the parents. Their connections are accepted from the start.
    pub parents: Vec<Arc<Member>>,
    pub local: Arc<LocalEnd>,
    pub links: Arc<SpinLock<Links>>,
    pub runtime: Arc<dyn Runtime>,
    pub inspect: Arc<dyn status::Inspect + Send + Sync>,
}

/// The handle of a process's control thread. With no thread running, commands are dropped.
#[derive(Default)]
pub(crate) struct Control {
    /// Shared memory that a communicator's rank 0 has sent, until this rank maps it. It is an error
    /// if this process had no descriptor free for it.
    pub segments: Mutex<IdMap<ContextId, io::Result<Arc<OwnedFd>>>>,
    /// For each communicator that this process has closed: its rank there, and how many collectives it
    /// made. Closing tells nobody, so a peer that later waits in a collective, or shrinks, is answered
    /// from this. An entry is removed early once all its ranks are known to have closed it.
    pub closed: Mutex<BoundedMap<ContextId, (usize, u64)>>,
    subjects: Arc<Subjects>,
    #[cfg(test)]
    pub commands_sent: std::sync::atomic::AtomicUsize,
    started: OnceLock<(Sender<Command>, mio::Waker, JoinParameters)>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Control {
    pub(crate) fn start(self: &Arc<Self>, setup: Setup) -> io::Result<()> {
        let (poll, (sender, commands)) = (mio::Poll::new()?, crossbeam_channel::unbounded());
        let waker = mio::Waker::new(poll.registry(), WAKER)?;
        self.started.get_or_init(|| (sender, waker, setup.parameters.clone()));
        let runtime = Arc::clone(&setup.runtime);
        let driver = driver::Driver::new(setup, Arc::clone(self), poll, commands)?;
        let thread =
            std::thread::Builder::new().name("dist-control".to_owned()).spawn(move || {
                // Only this thread advances the clock, so without it no timeout would end a wait.
                if panic::catch_unwind(AssertUnwindSafe(|| driver.run())).is_err() {
                    let cause = io::Error::other("the control thread panicked");
                    runtime.fail_all(ErrorKind::system("watch the other ranks", cause));
                }
            })?;
        *lock(&self.thread) = Some(thread);
        Ok(())
    }

    /// `None` if no thread was started: in a world of one that was not spawned, or on MLX's ring.
    pub(crate) fn parameters(&self) -> Option<&JoinParameters> {
        self.started.get().map(|(.., parameters)| parameters)
    }

    /// Sends [`Command::Replay`], but only if a logged event is about `context`.
    ///
    /// Call it after the change that the events must see. The thread logs an event before it
    /// applies it, so an event that is not logged yet will see that change with no replay.
    pub(crate) fn replay(&self, context: ContextId) {
        if self.subjects.contains(context) {
            self.send(Command::Replay(context));
        }
    }

    pub(crate) fn send(&self, command: Command) {
        #[cfg(test)]
        self.commands_sent.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        if let Some((commands, waker, _)) = self.started.get()
            && commands.send(command).is_ok()
        {
            // If this fails, the thread finds the command at its next tick.
            let _ = waker.wake();
        }
    }

    /// Waits for the thread to end, after a command that ends it.
    pub(crate) fn join(&self) {
        // The lock is held throughout, so that a second caller waits too. Otherwise it could exit the
        // process before the thread has told the peers why.
        let mut thread = lock(&self.thread);
        thread.take().map(JoinHandle::join);
    }
}
