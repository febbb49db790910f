//! The control plane: one thread that opens every connection, watches a few neighbours, and floods
//! what all must know.
//!
//! It carries no user data and never waits for a caller, so it keeps running while a rank computes.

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
mod job_status;
mod overlay;
mod status_query;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use socket2::Socket;

pub(crate) use consensus::{PaxosMessage, PeerStatus, ShrinkRequest, Verdict};
pub(crate) use event::{Event, InstanceId};
pub(crate) use handshake::Secret;
pub use job_status::job_status;
pub(crate) use status_query::{Answers, CommStatus};

use crate::link::Opened;
use crate::runtime::ProcessState;
use crate::types::{ContextId, ErrorKind, ExitReason, Member, ProcessId};

/// Changes whenever anything that travels between ranks does.
pub(crate) const PROTOCOL_VERSION: u8 = 1;

const WAKER: mio::Token = mio::Token(0);

pub(crate) enum Command {
    /// Open the data link to this process.
    OpenLink(ProcessId),
    /// Give a communicator's shared memory to these processes.
    Share {
        context: ContextId,
        memory: OwnedFd,
        with: Vec<ProcessId>,
    },
    /// Drop this once the neighbours are connected.
    WhenWatched(Sender<()>),
    Announce(Event),
    /// This communicator has changed here: look again at what is known about it.
    Review(ContextId),
    /// Ask every process where it is.
    Survey(Sender<Answers>),
    /// Take part in an consensus, until there is a verdict.
    Shrink(ShrinkRequest),
    /// Watch over another ring of processes, of which `guests` are new, and beat at least this often.
    Admit {
        ring: Vec<Arc<Member>>,
        own_place: usize,
        guests: Range<usize>,
        beat: Duration,
    },
    /// Say goodbye, and end the thread.
    Leave(ExitReason),
    /// End the thread with no goodbye.
    Kill,
}

/// The way to the control thread. Commands sent after it has ended are dropped.
#[derive(Clone)]
pub(crate) struct Control {
    commands: Sender<Command>,
    waker: Arc<mio::Waker>,
    pub secret: Secret,
    pub beat: Duration,
}

impl Control {
    pub(crate) fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            // If this fails, the next tick finds the command.
            let _ = self.waker.wake();
        }
    }
}

pub(crate) struct Setup {
    pub listeners: [Socket; 2],
    pub secret: Secret,
    pub members: Vec<Arc<Member>>,
    /// Those of a spawned world, whose calls it takes from the start.
    pub parents: Vec<Arc<Member>>,
    /// The time between heartbeats.
    pub beat: Duration,
}

/// A control thread that lacks only its node, which in turn is built around the way to the thread.
pub(crate) struct Starter {
    setup: Setup,
    poll: mio::Poll,
    commands: Receiver<Command>,
    opened: Sender<Opened>,
}

/// Also returns the queue on which data links arrive as they open.
pub(crate) fn prepare(setup: Setup) -> io::Result<(Control, Starter, Receiver<Opened>)> {
    let poll = mio::Poll::new()?;
    let waker = Arc::new(mio::Waker::new(poll.registry(), WAKER)?);
    let (command_sender, commands) = crossbeam_channel::unbounded();
    let (opened, wires) = crossbeam_channel::unbounded();
    Ok((
        Control { commands: command_sender, waker, secret: setup.secret.clone(), beat: setup.beat },
        Starter { setup, poll, commands, opened },
        wires,
    ))
}

impl Starter {
    pub(crate) fn start(self, process: &Arc<ProcessState>) -> io::Result<JoinHandle<()>> {
        let driver = driver::Driver::new(self, Arc::clone(process))?;
        let process = Arc::clone(process);
        std::thread::Builder::new().name("dist-control".to_owned()).spawn(move || {
            // With this thread goes the clock, so no wait would ever end by itself.
            if panic::catch_unwind(AssertUnwindSafe(|| driver.run())).is_err() {
                let cause = io::Error::other("the control thread panicked");
                process.fail_all(ErrorKind::system("watch the other ranks", cause));
            }
        })
    }
}
