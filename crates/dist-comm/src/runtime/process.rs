//! What all the communicators of one joined process share, and how that process leaves its job.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::time::Instant;

use crossbeam_channel::Sender;
use dist_rdzv::dial::Relay;

use super::CommState;
use super::history::History;
use super::join::newcomers::Listener;
use super::membership::keep_relaying;
use super::waits::Waits;
use crate::backend::{Native, Protocol};
use crate::control::{Command, Control, Event, Runtime};
use crate::link::{Change, Links};
use crate::progress::{Doorbell, ProgressEngine, activity, until};
use crate::sys;
use crate::types::{
    ContextId, ErrorKind, ExitReason, Fault, LocalSocket, Member, Options, Peer, ProcessId,
};
use crate::util::{IdMap, SpinLock, lock, notify};

pub(crate) struct ProcessState {
    pub me: Arc<Member>,
    pub options: Options,
    /// Whether it can have no peers.
    pub is_alone: bool,
    pub progress: Arc<ProgressEngine>,
    pub protocol: Protocol,
    pub control: Arc<Control>,
    pub links: Arc<SpinLock<Links>>,
    /// They wait here for the links, so that asking for one never waits for that lock.
    pub(super) link_changes: Sender<(ProcessId, Change)>,
    pub(super) waits: Waits,
    pub(super) history: History,
    /// Set when a communicator fails, since the thread that fails it may not wait for the links.
    pub(super) is_sweep_due: AtomicBool,
    /// Why no communicator of this process works any more, present or future.
    pub(super) fatal_error: OnceLock<ErrorKind>,
    pub(super) comms: Mutex<IdMap<ContextId, Weak<CommState>>>,
    /// How many calls the tests' hook has seen.
    calls: AtomicU64,
    /// Set when it joins: what forwards for ranks that cannot reach each other.
    pub(super) relay: Mutex<Option<Relay>>,
    /// Set once it takes requests to join.
    pub listener: OnceLock<Listener>,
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
        let (control, (link_changes, queue)) =
            (Arc::<Control>::default(), crossbeam_channel::unbounded());
        let reporter = Arc::clone(&control);
        let report = Box::new(move |report| reporter.send(Command::Links(report)));
        let links = Arc::new(SpinLock::new(Links::new(me.id, report, queue)));
        let is_alone = doorbell.is_none() && me.addresses.is_empty();
        let native =
            Native { links: links.clone(), control: control.clone(), doorbell: doorbell.clone() };
        Arc::new_cyclic(|this| Self {
            progress: Arc::new(ProgressEngine::new(&me, doorbell, Box::new(Weak::clone(this)))),
            is_alone,
            me,
            options,
            protocol: protocol(native),
            control,
            links,
            link_changes,
            waits: Waits::default(),
            history: History::default(),
            is_sweep_due: AtomicBool::new(false),
            fatal_error: OnceLock::new(),
            comms: Mutex::default(),
            calls: AtomicU64::new(0),
            relay: Mutex::default(),
            listener: OnceLock::new(),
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

    /// Ends this process's threads and sockets. Unless it `Died`, it shuts down gracefully: it tells
    /// its peers why it leaves, and waits until they have what it sent.
    pub(super) fn leave(&self, reason: ExitReason) {
        self.leaving.call_once(|| {
            tracing::debug!(rank = self.me.world_rank, ?reason, "leaving the job");
            self.bid_farewell(&reason);
            if reason == ExitReason::Left {
                let (comms, end) = (self.comms(), Instant::now() + self.options.peer_timeout);
                comms.iter().for_each(|comm| comm.flush(end));
                comms.iter().for_each(|comm| comm.close_links(true));
                // What arrives now will never be received, which is worth a warning.
                self.with_links(Links::drain_all);
            }
            let stays_to_relay = reason == ExitReason::Left;
            self.fail_all(ErrorKind::Closed);
            if reason == ExitReason::Died {
                self.control.send(Command::Kill);
            } else {
                self.links.lock().shutdown_write();
                self.control.send(Command::Leave(reason));
                let end = Instant::now() + self.options.peer_timeout;
                self.wait_until(end, || !self.links.lock().has_unacked());
            }
            self.control.join();
            self.listener.get().inspect(|listener| listener.join());
            for socket in [LocalSocket::Listener, LocalSocket::Doorbell] {
                sys::remove_local_name(&self.me.socket_name(socket));
            }
            self.with_links(Links::close_all);
            self.progress.stop();
            if let Some(relay) = lock(&self.relay).take().filter(|_| stays_to_relay) {
                keep_relaying(relay, self.options.peer_timeout);
            }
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

    /// Waits for `is_over`, until `end` at the latest, and returns whether it came. The limit is in real
    /// time, because the control thread may have ended, and the process's clock with it.
    pub(crate) fn wait_until(&self, end: Instant, mut is_over: impl FnMut() -> bool) -> bool {
        self.progress.block_on(until(|| {
            activity::wake_by(end);
            if is_over() { Some(true) } else { (Instant::now() >= end).then_some(false) }
        }))
    }
}
