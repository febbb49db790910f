//! The processes that a root has spawned, from their joining to their end.
//!
//! A thread reaps them, so that none stays a zombie whatever becomes of the handle.

use std::io;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::{Duration, Instant};

use dist_comm::spawning;

use crate::config::Config;
use crate::output::say;
use crate::process::Family;
use crate::util::lock;

/// No signal is ours to take inside a user's program, so we look, at most this far apart.
const LONGEST_LOOK: Duration = Duration::from_millis(50);

/// The exit hook's way to the children that may still run.
static BROODS: Mutex<Vec<Weak<Brood>>> = Mutex::new(Vec::new());

/// The processes of one spawn, in order of rank. Dropping this leaves them running.
///
/// They die with a root that is killed. A root that exits gives them five seconds to follow, and
/// then kills them. So [`wait`](Self::wait) for children that have more to do, or
/// [`detach`](Self::detach) them. Unless they are detached, whatever they started and left running
/// is killed when the last of them has exited.
#[derive(Clone)]
pub struct Children(Arc<Brood>);

struct Brood {
    /// A forked copy of this process has no children.
    owner: u32,
    pids: Vec<u32>,
    state: Mutex<State>,
}

enum State {
    Running { family: Family, is_detached: bool },
    Ended(Vec<ExitStatus>),
}

/// A thread that awaits its children. It is started first, since nothing may fail once they have joined.
pub(super) struct Reaper(mpsc::Sender<Children>);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let (sender, children) = mpsc::channel::<Children>();
        let reap = move || children.recv().map(|children| children.wait());
        std::thread::Builder::new().name("dist-reaper".into()).spawn(reap)?;
        Ok(Self(sender))
    }

    pub fn take_over(self, family: Family) -> Children {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| _ = spawning::at_exit(see_off));
        let pids = family.children().iter().map(|child| child.pid()).collect();
        let state = Mutex::new(State::Running { family, is_detached: false });
        let children = Children(Arc::new(Brood { owner: std::process::id(), pids, state }));
        let mut broods = lock(&BROODS);
        broods.retain(|brood| brood.strong_count() > 0);
        broods.push(Arc::downgrade(&children.0));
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
        let mut state = lock(&self.0.state);
        let statuses: Vec<_> = match &mut *state {
            State::Ended(statuses) => return Some(statuses.clone()),
            State::Running { family, .. } => {
                family.reap();
                family.children().iter().map(|child| child.status).collect::<Option<_>>()?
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
            pause = LONGEST_LOOK.min(pause * 2);
        }
    }

    /// Kills those that still run, and whatever they have started.
    pub fn kill(&self) {
        if let State::Running { family, .. } = &mut *lock(&self.0.state) {
            family.kill_all();
        }
    }

    /// Lets them outlive this process, however it ends.
    pub fn detach(&self) {
        if let State::Running { family, is_detached } = &mut *lock(&self.0.state) {
            family.disown();
            *is_detached = true;
        }
    }

    fn must_be_seen_off(&self) -> bool {
        self.try_wait().is_none()
            && matches!(*lock(&self.0.state), State::Running { is_detached: false, .. })
    }
}

impl std::fmt::Debug for Children {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Children").field("pids", &self.pids()).finish_non_exhaustive()
    }
}

/// Children that finish with their root must not lose their last output to the guardian.
extern "C" fn see_off() {
    let broods: Vec<_> = lock(&BROODS).iter().filter_map(Weak::upgrade).collect();
    let ours = broods.into_iter().filter(|brood| brood.owner == std::process::id());
    let mut left: Vec<_> = ours.map(Children).collect();
    let deadline = Instant::now() + Config::DEFAULT_GRACE;
    loop {
        left.retain(Children::must_be_seen_off);
        if left.is_empty() || Instant::now() >= deadline {
            break;
        }
        // They may be waiting for this process.
        spawning::leave_all();
        std::thread::sleep(Duration::from_millis(2));
    }
    for children in left {
        say(format_args!(
            "killing spawned children that still run at their root's exit (pids {:?}); wait for them, or detach them",
            children.pids()
        ));
        children.kill();
    }
}
