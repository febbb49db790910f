//! The control plane: one thread per process that opens every connection, detects failed peers, and
//! spreads what all processes must know.
//!
//! - A *neighbour* is a peer with which this process keeps a control connection. Each process has
//!   only a few, and all those connections together form the *overlay*.
//! - A *heartbeat* is a message that goes to every neighbour at a fixed interval, and that it answers.
//! - An *event* is something that all must know, such as an exit or a communicator's failure.
//!   Events spread by *gossip*: a process forwards each new one to its neighbours.
//! - *Consensus* is how the ranks that call `shrink` or `grow` agree on who goes on. Its messages are events.
//! - A process *gives up* on a peer that stays silent. One that resumes after a pause, and finds that it
//!   was given up, is *fenced*: all its communicators fail.
//!
//! The thread carries no user data and waits for no call to end, so it keeps running while
//! the rank computes. Other threads send it a [`Command`], and it reaches them through [`Runtime`].
//!
//! | File | Job |
//! |---|---|
//! | `driver` | The thread's loop, and its sockets. Nothing else here has a socket or a clock |
//! | `simulator` | Runs many agents on a virtual network, with faults |
//! | `agent` | The state machine that owns and connects the parts below |
//! | `network`, `timing` | What the agent knows of sockets and of time |
//! | `connection_manager`, `dial` | Accepting, dialling and retrying connections |
//! | `connection`, `handshake` | Messages on a stream, and authentication |
//! | `ring`, `overlay` | Which peers are neighbours, and what is sent to them |
//! | `event`, `event_log` | The events, and which of them are duplicates |
//! | `detector` | Which peers are suspected, absent or gone |
//! | `consensus` | Paxos, for `shrink` and `grow` |
//! | `status` | Asking where every rank is, and wording the result |

mod agent;
mod connection;
mod connection_manager;
mod consensus;
mod detector;
mod dial;
mod driver;
mod event;
mod event_log;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshake;
mod network;
mod overlay;
mod ring;
#[cfg(test)]
mod simulator;
pub(crate) mod status;
mod timing;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

pub(crate) use consensus::{Decision, Outcome, PaxosMessage, PeerStatus, ShrinkRequest};
use crossbeam_channel::Sender;
use dist_rdzv::guest::{CloseOnFork, spawn_thread};
pub(crate) use event::{Event, InstanceId};
use event_log::Subjects;
pub(crate) use handshake::Secret;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::link::{Change, Report, Watch};
use crate::transport::{LocalEnd, Owner};
use crate::types::{Cause, ContextId, ErrorKind, ExitReason, Member, ProcessId};
use crate::util::{BoundedMap, IdMap, IdSet, lock};

/// Changes whenever anything that travels between ranks does.
pub(crate) const PROTOCOL_VERSION: u8 = 10;

const WAKER: mio::Token = mio::Token(0);

/// What the other threads of a process ask of its control thread.
pub(crate) enum Command {
    Links(Report),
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
    /// In a spawn or a grow: add the ring of both sides to the overlay. This process is at
    /// `own_index` in it, and the other side is at `new`.
    AddPeers {
        ring: Vec<Arc<Member>>,
        own_index: usize,
        new: Range<usize>,
        heartbeat: Duration,
        /// Whether this process is a newcomer, which has yet to be admitted by that side.
        is_on_trial: bool,
    },
    /// After [`AddPeers`](Self::AddPeers) in a grow: keep the side that begins with this process, or
    /// forget it.
    EndTrial {
        other_side: ProcessId,
        has_passed: bool,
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
    /// The open communicators that have this process.
    fn contexts_with(&self, process: ProcessId) -> Vec<ContextId>;
    /// Moves the links' traffic, for the peers that would otherwise wait for this process's next call.
    fn progress_links(&self);
    /// The same, and then see [`Links::watch`](crate::link::Links::watch). It alone may wait, for a lock
    /// whose holders wait for nothing.
    fn watch_links(&self, watch: Watch) -> Vec<(ProcessId, Duration)>;
    /// Has the links make this change, after those asked for earlier.
    fn change_link(&self, peer: ProcessId, change: Change);
    /// Makes the threads that are asleep in calls look again.
    fn wake(&self);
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
    pub me: Arc<Member>,
    pub peer_timeout: Duration,
    pub parameters: JoinParameters,
    pub members: Vec<Arc<Member>>,
    /// In a spawned world, the parents. Their connections are accepted from the start.
    pub parents: Vec<Arc<Member>>,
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
    parents: OnceLock<IdSet<ProcessId>>,
    #[cfg(test)]
    pub commands_sent: std::sync::atomic::AtomicUsize,
    started: OnceLock<(Sender<Command>, mio::Waker, JoinParameters)>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Control {
    pub(crate) fn start(
        self: &Arc<Self>,
        setup: Setup,
        local: Arc<LocalEnd>,
        listeners: Vec<CloseOnFork<Socket>>,
    ) -> io::Result<()> {
        let (poll, (sender, commands)) = (mio::Poll::new()?, crossbeam_channel::unbounded());
        let waker = mio::Waker::new(poll.registry(), WAKER)?;
        self.started.get_or_init(|| (sender, waker, setup.parameters.clone()));
        self.parents.get_or_init(|| setup.parents.iter().map(|parent| parent.id).collect());
        let runtime = Arc::clone(&setup.runtime);
        let secret = setup.parameters.secret.clone();
        let sockets = driver::Sockets::new(local, secret, listeners, poll.registry().try_clone()?)?;
        let control = Arc::clone(self);
        let run = move || driver::run(setup, control, sockets, poll, commands);
        let thread = spawn_thread("dist-control", move || {
            // Only this thread advances the clock, so without it no timeout would end a wait.
            if panic::catch_unwind(AssertUnwindSafe(run)).is_err() {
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

    /// Whether `process` is one of those that spawned this one.
    pub(crate) fn is_parent(&self, process: ProcessId) -> bool {
        self.parents.get().is_some_and(|parents| parents.contains(&process))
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
