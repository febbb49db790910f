//! What all the communicators of one joined process share, and how that process leaves its job.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::time::Instant;

use crossbeam_channel::Sender;

use super::CommState;
use crate::backend::{Native, Protocol};
use crate::control::{Command, Control, Event, Runtime};
use crate::link::{Links, Opened};
use crate::progress::{Doorbell, ProgressEngine, until};
use crate::sys;
use crate::types::{ContextId, ErrorKind, ExitReason, Fault, LocalSocket, Member, Options, Peer};
use crate::util::{IdMap, lock, notify};

pub(crate) struct ProcessState {
    pub me: Arc<Member>,
    pub options: Options,
    pub progress: Arc<ProgressEngine>,
    pub protocol: Protocol,
    pub control: Arc<Control>,
    pub links: Arc<Mutex<Links>>,
    /// New transports wait here for the links, whose lock the control thread must never wait for.
    pub(super) opened: Sender<Opened>,
    /// Why no communicator of this process works any more, present or future.
    pub(super) fatal_error: OnceLock<ErrorKind>,
    pub(super) comms: Mutex<IdMap<ContextId, Weak<CommState>>>,
    /// How many calls the tests' hook has seen.
    calls: AtomicU64,
    leaving: Once,
}

impl ProcessState {
    /// Starts no thread. `protocol` may take distworld's own, or leave it unused.
    pub(super) fn new(
        me: Arc<Member>,
        options: Options,
        doorbell: Option<Arc<Doorbell>>,
        protocol: impl FnOnce(Native) -> Protocol,
    ) -> Arc<Self> {
        let (control, (opened, queue)) =
            (Arc::<Control>::default(), crossbeam_channel::unbounded());
        let dialer = Arc::clone(&control);
        let dial = Box::new(move |peer| dialer.send(Command::OpenLink(peer)));
        let links = Arc::new(Mutex::new(Links::new(me.id, dial, queue)));
        let native =
            Native { links: links.clone(), control: control.clone(), doorbell: doorbell.clone() };
        let protocol = protocol(native);
        Arc::new(Self {
            progress: Arc::new(ProgressEngine::new(&me, doorbell, protocol.reactor())),
            me,
            options,
            protocol,
            control,
            links,
            opened,
            fatal_error: OnceLock::new(),
            comms: Mutex::default(),
            calls: AtomicU64::new(0),
            leaving: Once::new(),
        })
    }

    pub(super) fn comm(&self, context: ContextId) -> Option<Arc<CommState>> {
        lock(&self.comms).get(&context)?.upgrade()
    }

    /// The communicators that are open.
    pub(super) fn comms(&self) -> Vec<Arc<CommState>> {
        lock(&self.comms).values().filter_map(Weak::upgrade).collect()
    }

    /// Runs the tests' hook, at the start of a call.
    #[inline]
    pub(super) fn inject_fault(&self) {
        if let Some(hook) = &self.options.on_call
            && hook(self.calls.fetch_add(1, Ordering::Relaxed)) == Fault::Die
        {
            let peer = Peer::new(self.me.world_rank, self.me.host_name.clone());
            self.fail_all(ErrorKind::PeerDied { peer });
            self.leave(ExitReason::Died);
        }
    }

    /// Finishes the pending sends and collectives, which peers wait for, on one communicator or on all.
    pub(super) fn flush(&self, context: Option<ContextId>) {
        let mut tasks = self.progress.tasks.pending();
        tasks.retain(|task| task.must_complete && context.is_none_or(|it| task.context == it));
        self.wait_briefly(|| {
            self.progress.tasks.poll_all();
            tasks.iter().all(|task| task.is_done())
        });
    }

    /// Ends this process's threads and sockets. Unless it `Died`, it shuts down gracefully: it tells
    /// its peers why it leaves, and waits until they have what it sent.
    pub(super) fn leave(&self, reason: ExitReason) {
        self.leaving.call_once(|| {
            tracing::debug!(rank = self.me.world_rank, ?reason, "leaving the job");
            if reason == ExitReason::Left {
                self.flush(None);
            }
            self.fail_all(ErrorKind::Closed);
            if reason == ExitReason::Died {
                self.control.send(Command::Kill);
            } else {
                lock(&self.links).shutdown_write();
                self.control.send(Command::Leave(reason));
                self.wait_briefly(|| !lock(&self.links).has_unacked());
            }
            self.control.join();
            for socket in [LocalSocket::Listener, LocalSocket::Doorbell] {
                sys::remove_local_name(&self.me.socket_name(socket));
            }
            lock(&self.links).close_all();
            self.progress.tasks.stop();
        });
    }

    /// Ends, with `code`, every process of each world that this one shares a communicator with.
    pub(crate) fn abort(&self, code: i32) -> ! {
        let Member { id, world, world_rank, host_name, .. } = &*self.me;
        let _ = io::stdout().flush();
        notify(format_args!("rank {world_rank} on {host_name} aborts the job with code {code}"));
        let mut worlds = BTreeSet::from([*world]);
        for comm in self.comms() {
            worlds.extend(comm.group.members.iter().map(|member| member.world));
        }
        self.control.send(Command::Gossip(Event::Aborted(*id, code, Vec::from_iter(worlds))));
        // The control thread ends the process once its neighbours have heard. This returns only if that
        // thread has ended already, or never began.
        self.control.join();
        sys::exit_immediately(code)
    }

    /// Waits for `is_over`, for at most the peer timeout. That is in real time, because the control
    /// thread may have ended, and the process's clock with it.
    fn wait_briefly(&self, mut is_over: impl FnMut() -> bool) {
        let end = Instant::now() + self.options.peer_timeout;
        self.progress.block_on(until(|| (is_over() || Instant::now() >= end).then_some(())));
    }
}
