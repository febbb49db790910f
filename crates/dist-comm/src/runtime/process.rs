//! What all the communicators of one joined process share.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{ExitReason, Member};
use crate::backend::mlx_ring::Ring;
use crate::control::{Command, Control, Event, Secret};
use crate::link::Links;
use crate::progress::{Clock, Doorbell, Parker, TaskQueue};
use crate::runtime::CommState;
use crate::transport::rdma::Fabric;
use crate::types::{ContextId, ErrorKind, Fault, Options};
use crate::util::{BoundedMap, IdMap, lock};
use crate::{progress, sys};

pub(crate) struct ProcessState {
    pub me: Arc<Member>,
    pub options: Options,
    pub clock: Clock,
    pub sleep: Parker,
    pub tasks: TaskQueue,
    /// Set if the process speaks MLX's wire, which then carries every call in place of the links.
    pub mlx_ring: Option<Box<Ring>>,
    /// Shared memory that a communicator's first rank has sent, until it is mapped.
    pub segments: Mutex<IdMap<ContextId, Arc<OwnedFd>>>,
    /// This process's rank in each communicator that it has closed, and how many collectives it made there.
    pub closed: Mutex<BoundedMap<ContextId, (usize, u64)>>,
    /// Why no communicator works here any more, present or future.
    pub fatal_error: OnceLock<ErrorKind>,
    pub doorbell: Option<Arc<Doorbell>>,
    /// Set on joining.
    pub fabric: OnceLock<Fabric>,
    pub(super) control_thread: Mutex<Option<JoinHandle<()>>>,
    control: Option<Control>,
    links: Mutex<Links>,
    comms: Mutex<IdMap<ContextId, Weak<CommState>>>,
    calls: AtomicU64,
    leaving: Once,
}

impl ProcessState {
    /// A world of one has no `network`.
    pub(super) fn new(
        me: Arc<Member>,
        options: Options,
        network: Option<(Control, Arc<Doorbell>)>,
        links: Links,
    ) -> Self {
        let (control, doorbell) = network.unzip();
        Self {
            me,
            options,
            clock: Clock::new(control.is_some()),
            sleep: Parker::new(doorbell.clone()),
            tasks: TaskQueue::default(),
            mlx_ring: None,
            segments: Mutex::default(),
            closed: Mutex::new(BoundedMap::new(4096)),
            fatal_error: OnceLock::new(),
            doorbell,
            fabric: OnceLock::new(),
            control_thread: Mutex::default(),
            control,
            links: Mutex::new(links),
            comms: Mutex::default(),
            calls: AtomicU64::new(0),
            leaving: Once::new(),
        }
    }

    pub(crate) fn links(&self) -> MutexGuard<'_, Links> {
        lock(&self.links)
    }

    /// For the control thread, which must never wait for a transfer.
    pub(crate) fn links_if_free(&self) -> Option<MutexGuard<'_, Links>> {
        self.links.try_lock().ok()
    }

    pub(crate) fn tell_control(&self, command: Command) {
        if let Some(control) = &self.control {
            control.send(command);
        }
    }

    /// A world of one has no sockets, unless it was spawned.
    pub(crate) fn is_listening(&self) -> bool {
        self.control.is_some()
    }

    /// What a process must know to join this one: the job's secret, and the time between heartbeats.
    pub(super) fn terms(&self) -> (Secret, Duration) {
        let control = self.control.as_ref().expect("only a node that listens takes others in");
        (control.secret.clone(), control.beat)
    }

    /// Runs the hook for failures, which knows only the ranks of this process's own world.
    pub(crate) fn blame(&self, culprit: &Member) {
        if let Some(hook) = &self.options.on_failure
            && culprit.world == self.me.world
        {
            hook(culprit.world_rank);
        }
    }

    pub(crate) fn register(&self, comm: &Arc<CommState>) {
        lock(&self.comms).insert(comm.group.context(), Arc::downgrade(comm));
    }

    pub(crate) fn unregister(&self, context: ContextId) {
        lock(&self.comms).remove(&context);
        lock(&self.segments).remove(&context);
    }

    pub(crate) fn comm(&self, context: ContextId) -> Option<Arc<CommState>> {
        lock(&self.comms).get(&context)?.upgrade()
    }

    pub(crate) fn comms(&self) -> Vec<Arc<CommState>> {
        lock(&self.comms).values().filter_map(Weak::upgrade).collect()
    }

    /// Fails every communicator here, and tells nobody.
    pub(crate) fn fail_all(&self, fatal_error: ErrorKind) {
        let fatal_error = self.fatal_error.get_or_init(|| fatal_error);
        self.comms().iter().for_each(|comm| drop(comm.fail_local(fatal_error.clone())));
    }

    /// Runs the tests' hook at the start of a call.
    #[inline]
    pub(crate) fn inject_fault(&self) {
        if let Some(hook) = &self.options.on_call
            && hook(self.calls.fetch_add(1, Ordering::Relaxed)) == Fault::Die
        {
            let me = crate::types::Peer::new(self.me.world_rank, self.me.host_name.clone());
            self.fail_all(ErrorKind::PeerDied { peer: me });
            self.leave(ExitReason::Died);
        }
    }

    /// Waits for the pending operations that peers need, on one communicator or on all.
    pub(crate) fn settle(&self, context: Option<ContextId>) {
        let mut owed = self.tasks.pending();
        owed.retain(|task| {
            task.must_complete && context.is_none_or(|context| task.context == context)
        });
        self.wait_briefly(|| {
            self.tasks.help();
            owed.iter().all(|task| task.is_done())
        });
    }

    /// Delivers what was sent, says goodbye, and ends this process's threads and sockets.
    /// `Died` skips the courtesies.
    pub(crate) fn leave(&self, how: ExitReason) {
        self.leaving.call_once(|| {
            tracing::debug!(rank = self.me.world_rank, ?how, "leaving the job");
            if how == ExitReason::Left {
                self.settle(None);
            }
            self.fail_all(ErrorKind::Closed);
            if how == ExitReason::Died {
                self.tell_control(Command::Kill);
            } else {
                self.links().stop_writing();
                self.tell_control(Command::Leave(how));
                self.wait_briefly(|| !self.links().has_undelivered());
            }
            if let Some(thread) = lock(&self.control_thread).take() {
                let _ = thread.join();
                sys::remove_local_name(&self.me.listener_name());
            }
            sys::remove_local_name(&self.me.doorbell_name());
            self.links().end_all();
            self.tasks.stop();
        });
    }

    /// Ends every process of the job with `code`.
    pub(crate) fn abort(&self, code: i32) -> ! {
        let Member { id, world_rank, host_name, .. } = &*self.me;
        let _ = io::stdout().flush();
        crate::util::notify(format_args!(
            "rank {world_rank} on {host_name} aborts the job with code {code}"
        ));
        let mut worlds = BTreeSet::from([self.me.world]);
        for comm in self.comms() {
            worlds.extend(comm.group.members.iter().map(|member| member.world));
        }
        self.tell_control(Command::Announce(Event::Aborted(
            *id,
            code,
            worlds.into_iter().collect(),
        )));
        // The thread ends the process once it has spread the word, unless it has ended already.
        lock(&self.control_thread).take().map(JoinHandle::join);
        sys::exit_at_once(code)
    }

    /// Waits for `is_over`, for at most the peer timeout. The control thread's clock may have stopped.
    fn wait_briefly(&self, mut is_over: impl FnMut() -> bool) {
        let start = Instant::now();
        let limit = self.options.peer_timeout;
        progress::block_on(
            self,
            progress::until(|| (is_over() || start.elapsed() >= limit).then_some(())),
        );
    }
}
