//! The processes that a root has spawned, from their joining to their end.
//!
//! A thread reaps them, so that none stays a zombie whatever becomes of the handle.

use std::io;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak, mpsc};
use std::time::{Duration, Instant};

use dist_comm::spawning;
use dist_rdzv::guest::{LeakOnFork, spawn_thread, without_forks};

use crate::config::Config;
use crate::output::print_message;
use crate::process::ProcessTree;
use crate::util::lock;

/// The longest pause between two checks for exits. This code runs inside a user's program, where it
/// must not take over SIGCHLD, so it polls.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The children that may still be running, for [`wait_at_exit`].
static CHILD_SETS: Mutex<Vec<Weak<ChildSet>>> = Mutex::new(Vec::new());

/// The processes of one spawn, in order of rank. Dropping this leaves them running.
///
/// They die with a root that is killed. A root that exits gives them five seconds to follow, and
/// then kills them. So [`wait`](Self::wait) for children that have more to do, or
/// [`detach`](Self::detach) them. Unless they are detached, whatever they started and left running
/// is killed when the last of them has exited.
///
/// They are not the children of a fork of the root. There this does nothing, and has no exit statuses.
#[derive(Clone)]
pub struct Children(Arc<ChildSet>);

struct ChildSet {
    /// Tells apart even a child that was made without the handlers of `fork`.
    root: u32,
    pids: Vec<u32>,
    state: LeakOnFork<Mutex<State>>,
}

enum State {
    Running { tree: ProcessTree, is_detached: bool },
    Ended(Vec<ExitStatus>),
}

/// A thread that waits for one set of children. It is started before they are, because starting a
/// thread can fail, and a spawn must not fail on the root alone once the children have joined.
pub(super) struct Reaper(mpsc::Sender<Children>);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let (sender, children) = mpsc::channel::<Children>();
        let reap = move || children.recv().map(|children| children.wait());
        spawn_thread("dist-reaper", reap)?;
        Ok(Self(sender))
    }

    pub fn adopt(self, tree: ProcessTree) -> Children {
        static HOOK: Once = Once::new();
        let pids = tree.children().iter().map(|child| child.pid()).collect();
        let state = LeakOnFork::new(Mutex::new(State::Running { tree, is_detached: false }));
        let children = Children(Arc::new(ChildSet { root: std::process::id(), pids, state }));
        without_forks(|| {
            HOOK.call_once(|| _ = spawning::at_exit(wait_at_exit));
            let mut sets = lock(&CHILD_SETS);
            sets.retain(|set| set.strong_count() > 0);
            sets.push(Arc::downgrade(&children.0));
        });
        let _ = self.0.send(children.clone());
        children
    }
}

impl Children {
    /// Their process ids.
    pub fn pids(&self) -> &[u32] {
        &self.0.pids
    }

    /// Their exit statuses, if all have ended.
    pub fn try_wait(&self) -> Option<Vec<ExitStatus>> {
        let Some(mut state) = self.state() else { return Some(Vec::new()) };
        let statuses: Vec<_> = match &mut *state {
            State::Ended(statuses) => return Some(statuses.clone()),
            State::Running { tree, .. } => {
                tree.reap();
                tree.children().iter().map(|child| child.status).collect::<Option<_>>()?
            }
        };
        *state = State::Ended(statuses.clone());
        Some(statuses)
    }

    /// Waits until all have ended, and returns their exit statuses.
    pub fn wait(&self) -> Vec<ExitStatus> {
        let mut pause = Duration::from_micros(250);
        loop {
            if let Some(statuses) = self.try_wait() {
                return statuses;
            }
            std::thread::sleep(pause);
            pause = MAX_POLL_INTERVAL.min(pause * 2);
        }
    }

    /// Kills those that still run, and whatever they have started.
    pub fn kill(&self) {
        if let Some(State::Running { tree, .. }) = self.state().as_deref_mut() {
            tree.kill_all();
        }
    }

    /// Lets them outlive this process, however it ends.
    pub fn detach(&self) {
        if let Some(State::Running { tree, is_detached }) = self.state().as_deref_mut() {
            tree.detach();
            *is_detached = true;
        }
    }

    fn is_running_attached(&self) -> bool {
        self.try_wait().is_none()
            && matches!(self.state().as_deref(), Some(State::Running { is_detached: false, .. }))
    }

    /// `None` in a fork of the root, which must not wait for or kill children that are not its own.
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (!self.0.state.is_inherited() && self.0.root == std::process::id())
            .then(|| lock(&self.0.state))
    }
}

impl std::fmt::Debug for Children {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Children").field("pids", &self.pids()).finish_non_exhaustive()
    }
}

/// The exit hook: gives attached children a grace period to exit, and then kills the rest.
///
/// The watchdog kills them as soon as this process is gone, so without this wait a child that
/// finishes together with its root could lose its last output.
extern "C" fn wait_at_exit() {
    let sets = without_forks(|| lock(&CHILD_SETS).clone());
    let mut left: Vec<_> = sets.iter().filter_map(Weak::upgrade).map(Children).collect();
    let deadline = Instant::now() + Config::DEFAULT_GRACE;
    loop {
        left.retain(Children::is_running_attached);
        if left.is_empty() || Instant::now() >= deadline {
            break;
        }
        // The children may be blocked in a call with this process. Leaving every communicator ends
        // such calls.
        spawning::leave_all();
        std::thread::sleep(Duration::from_millis(2));
    }
    for children in left {
        print_message(format_args!(
            "killing spawned children that still run at their root's exit (pids {:?}); wait for them, or detach them",
            children.pids()
        ));
        children.kill();
    }
}
