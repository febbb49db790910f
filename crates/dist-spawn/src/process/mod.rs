//! A set of child processes that end together, along with everything that they started.
//!
//! Knows nothing of ranks or worlds. Each child leads a process group, and signals go to
//! whole groups. Invariant: a group is forgotten once it is empty, since only then can
//! its id be given to a stranger.

mod bind;
mod guardian;
mod sys;

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};

pub use bind::Bind;
use guardian::Guardian;
#[cfg(all(target_os = "linux", any(test, fuzzing)))]
pub(crate) use sys::procfs::fuzz as fuzz_procfs;

/// The most process groups that one family tracks: its children's, and those they made.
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
pub(crate) struct Family {
    children: Vec<Child>,
    groups: Vec<Pid>,
    guardian: Guardian,
    has_terminal: bool,
}

impl Family {
    pub fn new() -> io::Result<Self> {
        let has_terminal = std::fs::File::open("/dev/tty").is_ok();
        let groups = Vec::with_capacity(MAX_GROUPS);
        Ok(Self { children: Vec::new(), groups, guardian: Guardian::start()?, has_terminal })
    }

    /// Starts a child that runs on `cpus` (any, if empty) and inherits the descriptor `pass`.
    pub fn spawn(
        &mut self,
        mut command: Command,
        cpus: &[usize],
        pass: BorrowedFd<'_>,
    ) -> io::Result<()> {
        self.start(&mut command, 1, sys::Setup { pass: Some(pass), withhold: &[], cpus }, |_, _| {})
    }

    /// Starts `count` children that don't inherit the descriptors in `withhold`. Before each, `adjust`
    /// is given its index in the family. The command cannot be started again afterwards.
    pub fn spawn_copies(
        &mut self,
        command: &mut Command,
        count: usize,
        withhold: &[RawFd],
        adjust: impl Fn(usize, &mut Command),
    ) -> io::Result<()> {
        self.start(command, count, sys::Setup { pass: None, withhold, cpus: &[] }, adjust)
    }

    fn start(
        &mut self,
        command: &mut Command,
        count: usize,
        setup: sys::Setup<'_>,
        adjust: impl Fn(usize, &mut Command),
    ) -> io::Result<()> {
        let mut prepared =
            sys::Prepared::new(command, self.guardian.lifeline(), setup, self.has_terminal);
        for _ in 0..count {
            adjust(self.children.len(), prepared.command);
            let pid = Pid::from_child(&prepared.spawn()?);
            self.children.push(Child { pid, stopped: false, status: None });
            self.groups.push(pid);
        }
        Ok(())
    }

    /// Lets the children outlive this process. Dropping the family still ends them.
    pub fn disown(&mut self) {
        self.groups.drain(..).for_each(|group| self.guardian.forget(group));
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
                    // Other code in this process took the status. Unknown is not success.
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
                self.guardian.forget(group);
            }
            occupied
        });
    }

    pub fn running(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.status.is_none())
    }

    /// Whether a group has outlived the child that led it. Nothing tells us when it empties.
    pub fn has_leftovers(&self) -> bool {
        self.groups.len() > self.running().count()
    }

    /// Whether every child has been reaped, and nothing that they started still runs.
    pub fn is_gone(&self) -> bool {
        self.running().next().is_none() && (self.groups.is_empty() || !sys::any_alive(&self.groups))
    }

    /// Adds the groups that descendants have made for themselves, as shells and `timeout` do.
    /// They can only be found while their parents live.
    pub fn adopt_descendants(&mut self) {
        let known = self.groups.len();
        sys::add_descendants(&mut self.groups);
        self.groups[known..].iter().for_each(|&group| self.guardian.watch(group));
    }

    /// Signals the children themselves, and nothing that they started.
    pub fn signal_children(&self, signal: Signal) {
        self.running().for_each(|child| _ = kill_process(child.pid, signal));
    }

    /// Signals the children and all their descendants.
    pub fn signal_all(&mut self, signal: Signal) {
        self.adopt_descendants();
        self.groups.iter().for_each(|&group| _ = kill_process_group(group, signal));
    }

    /// Lets stopped processes run again.
    pub fn resume_all(&self) {
        self.groups.iter().for_each(|&group| _ = kill_process_group(group, Signal::CONT));
    }

    /// Kills the children and all their descendants.
    pub fn kill_all(&mut self) {
        if self.groups.is_empty() {
            // They were disowned. The id of a child that is not reaped is still its own.
            self.groups.extend(self.children.iter().filter(|c| c.status.is_none()).map(|c| c.pid));
        }
        self.signal_all(Signal::KILL);
        // A child may have moved to a group that is not its own.
        self.signal_children(Signal::KILL);
    }
}

impl Drop for Family {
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
    fn killing_disowned_children_kills_their_descendants_too() {
        let (mut output, writer) = io::pipe().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", "(echo; sleep 10; echo survived) & wait"]).stdout(writer);
        let mut family = Family::new().unwrap();
        family.spawn(shell, &[], io::stderr().as_fd()).unwrap();
        output.read_exact(&mut [0]).unwrap();
        family.disown();
        family.kill_all();
        assert_eq!(io::read_to_string(output).unwrap(), "");
    }

    #[test]
    fn children_outlive_the_thread_that_started_them() {
        let (input, typed) = io::pipe().unwrap();
        let start = move || {
            let mut family = Family::new().unwrap();
            let mut cat = Command::new("cat");
            cat.stdin(input);
            family.spawn(cat, &[], io::stderr().as_fd()).unwrap();
            family
        };
        let mut family = std::thread::spawn(start).join().unwrap();
        // Time for a wrongful kill to arrive before `cat` can end by itself.
        std::thread::sleep(std::time::Duration::from_millis(100));
        drop(typed);
        while family.reap().is_empty() {
            std::thread::yield_now();
        }
        assert!(family.children()[0].status.unwrap().success() && family.is_gone());
    }
}
