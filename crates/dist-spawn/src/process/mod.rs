//! A [`ProcessTree`]: a set of child processes that end together, along with everything that they
//! started.
//!
//! Knows nothing of ranks or worlds. Each child leads a process group, and signals go to whole
//! groups. Invariant: a group is forgotten once it is empty, because from then on the system may
//! reuse its id for unrelated processes.

mod bind;
mod sys;
mod watchdog;

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};

pub use bind::Bind;
#[cfg(all(target_os = "linux", any(test, fuzzing)))]
pub(crate) use sys::procfs::fuzz as fuzz_procfs;
use watchdog::Watchdog;

/// The most process groups that one tree tracks: its children's, and those that their descendants
/// made.
const MAX_GROUPS: usize = 1 << 16;

/// One child, running or not.
#[derive(Debug)]
pub(crate) struct Child {
    pid: Pid,
    pub stopped: bool,
    pub status: Option<ExitStatus>,
}

impl Child {
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }
}

/// Children that die when this is dropped, or when this process dies in any way.
pub(crate) struct ProcessTree {
    children: Vec<Child>,
    groups: Vec<Pid>,
    watchdog: Watchdog,
    has_terminal: bool,
}

impl ProcessTree {
    pub fn new() -> io::Result<Self> {
        let has_terminal = std::fs::File::open("/dev/tty").is_ok();
        let groups = Vec::with_capacity(MAX_GROUPS);
        Ok(Self { children: Vec::new(), groups, watchdog: Watchdog::start()?, has_terminal })
    }

    /// Starts a child that runs on `cpus` (any, if empty) and inherits the descriptor `pass`.
    pub fn spawn(
        &mut self,
        mut command: Command,
        cpus: &[usize],
        pass: BorrowedFd<'_>,
    ) -> io::Result<()> {
        self.start(
            &mut command,
            1,
            sys::ChildSetup { pass: Some(pass), withhold: &[], cpus },
            |_, _| {},
        )
    }

    /// Starts `count` children that don't inherit the descriptors in `withhold`. Before each,
    /// `adjust` is given that child's index in the tree. The command cannot be started again
    /// afterwards.
    pub fn spawn_copies(
        &mut self,
        command: &mut Command,
        count: usize,
        withhold: &[RawFd],
        adjust: impl Fn(usize, &mut Command),
    ) -> io::Result<()> {
        self.start(command, count, sys::ChildSetup { pass: None, withhold, cpus: &[] }, adjust)
    }

    fn start(
        &mut self,
        command: &mut Command,
        count: usize,
        setup: sys::ChildSetup<'_>,
        adjust: impl Fn(usize, &mut Command),
    ) -> io::Result<()> {
        let mut prepared = sys::PreparedCommand::new(
            command,
            self.watchdog.death_pipe(),
            setup,
            self.has_terminal,
        );
        for _ in 0..count {
            adjust(self.children.len(), prepared.command);
            let pid = Pid::from_child(&prepared.spawn()?);
            self.children.push(Child { pid, stopped: false, status: None });
            self.groups.push(pid);
        }
        Ok(())
    }

    /// Lets the children outlive this process. Dropping the tree still ends them.
    pub fn detach(&mut self) {
        self.groups.drain(..).for_each(|group| self.watchdog.remove_group(group));
    }

    /// The children, in the order in which they were started.
    pub fn children(&self) -> &[Child] {
        &self.children
    }

    /// Collects changes of state without waiting, and returns the children that have just exited.
    pub fn reap(&mut self) -> Vec<usize> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        let mut exited = Vec::new();
        for (index, child) in self.children.iter_mut().enumerate() {
            while child.status.is_none() {
                let raw = match waitpid(Some(child.pid), options) {
                    Ok(None) => break,
                    Err(Errno::INTR) => continue,
                    Ok(Some((_, change))) if change.stopped() || change.continued() => {
                        child.stopped = change.stopped();
                        continue;
                    }
                    Ok(Some((_, change))) => change.as_raw(),
                    // Other code in this process has reaped the child, so its status is lost.
                    // Report exit code 255, since an unknown status must not count as success.
                    Err(_) => 255 << 8,
                };
                child.status = Some(ExitStatus::from_raw(raw));
                exited.push(index);
            }
        }
        self.forget_empty_groups();
        exited
    }

    fn forget_empty_groups(&mut self) {
        let mut running: Vec<i32> = self.running().map(|c| c.pid.as_raw_nonzero().get()).collect();
        running.sort_unstable();
        self.groups.retain(|&group| {
            let occupied = running.binary_search(&group.as_raw_nonzero().get()).is_ok()
                || rustix::process::test_kill_process_group(group).is_ok();
            if !occupied {
                self.watchdog.remove_group(group);
            }
            occupied
        });
    }

    pub fn running(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.status.is_none())
    }

    /// Whether some group has no running child as its leader. No signal comes when such a group
    /// empties, so the caller must poll.
    pub fn has_leaderless_groups(&self) -> bool {
        self.groups.len() > self.running().count()
    }

    /// Whether every child has been reaped, and nothing that they started still runs.
    pub fn has_ended(&self) -> bool {
        self.running().next().is_none() && (self.groups.is_empty() || !sys::any_alive(&self.groups))
    }

    /// Starts tracking the process groups that descendants have made for themselves, as shells and
    /// `timeout` do. Such a group can be found only while its parent process lives.
    pub fn track_descendants(&mut self) {
        let known = self.groups.len();
        sys::add_descendants(&mut self.groups);
        self.groups[known..].iter().for_each(|&group| self.watchdog.add_group(group));
    }

    /// Signals the children themselves, and nothing that they started.
    pub fn signal_children(&self, signal: Signal) {
        self.running().for_each(|child| _ = kill_process(child.pid, signal));
    }

    /// Signals the children and all their descendants.
    pub fn signal_all(&mut self, signal: Signal) {
        self.track_descendants();
        self.groups.iter().for_each(|&group| _ = kill_process_group(group, signal));
    }

    /// Lets stopped processes run again.
    pub fn resume_all(&self) {
        self.groups.iter().for_each(|&group| _ = kill_process_group(group, Signal::CONT));
    }

    /// Kills the children and all their descendants.
    pub fn kill_all(&mut self) {
        if self.groups.is_empty() {
            // Detaching forgot the groups. A child's id cannot be reused until the child is reaped,
            // so the groups of unreaped children are still safe to signal.
            self.groups.extend(self.children.iter().filter(|c| c.status.is_none()).map(|c| c.pid));
        }
        self.signal_all(Signal::KILL);
        // A child may have moved to a process group that is not tracked, so kill each by its id
        // too.
        self.signal_children(Signal::KILL);
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        self.kill_all();
        self.running().for_each(|child| wait_for(child.pid));
    }
}

fn wait_for(pid: Pid) {
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn killing_detached_children_kills_their_descendants_too() {
        let (mut output, writer) = io::pipe().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", "(echo; sleep 10; echo survived) & wait"]).stdout(writer);
        let mut tree = ProcessTree::new().unwrap();
        tree.spawn(shell, &[], io::stderr().as_fd()).unwrap();
        output.read_exact(&mut [0]).unwrap();
        tree.detach();
        tree.kill_all();
        assert_eq!(io::read_to_string(output).unwrap(), "");
    }

    #[test]
    fn children_outlive_the_thread_that_started_them() {
        let (input, typed) = io::pipe().unwrap();
        let start = move || {
            let mut tree = ProcessTree::new().unwrap();
            let mut cat = Command::new("cat");
            cat.stdin(input);
            tree.spawn(cat, &[], io::stderr().as_fd()).unwrap();
            tree
        };
        let mut tree = std::thread::spawn(start).join().unwrap();
        // If the thread's end wrongly killed `cat`, give that signal time to arrive before `cat`
        // can exit by itself.
        std::thread::sleep(std::time::Duration::from_millis(100));
        drop(typed);
        while tree.reap().is_empty() {
            std::thread::yield_now();
        }
        assert!(tree.children()[0].status.unwrap().success() && tree.has_ended());
    }
}
