//! Process groups, descendants and CPU affinity on Linux.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use rustix::thread::CpuSet;

use super::procfs;

/// Makes this process lead a new process group, and detaches it from the controlling terminal,
/// whose job control would silently stop a background group that reads.
///
/// A new session would do both, but the scheduler may then give each rank an autogroup of its own,
/// and ranks that share a core could not yield to each other.
pub fn lead_own_group(has_terminal: bool) -> io::Result<()> {
    rustix::process::setpgid(None, None)?;
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    if has_terminal && let Ok(terminal) = rustix::fs::open(c"/dev/tty", flags, Mode::empty()) {
        // SAFETY: this request takes no argument and touches no memory of ours.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
    Ok(())
}

/// Adds to `groups` each group that has a member whose parent is in one of `groups`, until no more
/// are found. Stays within the vector's capacity, since the watchdog must not allocate.
pub fn add_descendants(groups: &mut Vec<Pid>) {
    let ours = rustix::process::getpgrp();
    let mut known = 0;
    while known < groups.len() {
        known = groups.len();
        procfs::for_each_process(|process| {
            if process.group != ours
                && groups.len() < groups.capacity()
                && !groups.contains(&process.group)
                && parents_group(process.parent).is_some_and(|group| groups.contains(&group))
            {
                groups.push(process.group);
            }
        });
    }
}

fn parents_group(parent: Pid) -> Option<Pid> {
    // SAFETY: `getpgid` takes a number and touches no memory. It gives 0 for a group
    // outside our namespace, which the safe wrapper does not allow for.
    Pid::from_raw(unsafe { libc::getpgid(parent.as_raw_nonzero().get()) }.max(0))
}

/// Whether these groups hold a process that is no zombie. Zombies do not count, because a
/// container's init may never reap them. True if `/proc` cannot tell.
pub fn any_alive(groups: &[Pid]) -> bool {
    let mut alive = false;
    let looked = procfs::for_each_process(|p| alive |= !p.zombie && groups.contains(&p.group));
    alive || !looked
}

/// Closes every descriptor but `keep`. Returns false if the kernel is too old to have
/// `close_range`.
pub fn close_all_except(keep: RawFd) -> bool {
    // SAFETY: only the watchdog calls this, and the descriptors' owners never run in it.
    let close = |first: u32, last: u32| unsafe {
        libc::syscall(libc::SYS_close_range, first, last, 0u32) == 0
    };
    let keep = keep.unsigned_abs();
    (keep == 0 || close(0, keep - 1)) && close(keep + 1, u32::MAX)
}

/// Changes the name and command line that `ps` shows. The watchdog would otherwise keep its
/// parent's, and killing the parent by name would kill the watchdog before it could clean up.
pub fn rename(name: &CStr) {
    let _ = rustix::thread::set_name(name);
    procfs::overwrite_arguments(name.to_bytes());
}

/// Frees the watchdog's copy of the parent's large buffers, except around the address `keep`. The
/// watchdog would otherwise keep the old copy of every page that the parent writes, which doubles
/// the memory of a rank that spawns.
pub fn release_memory(keep: usize) {
    /// More than the watchdog uses around its stack, its thread's variables or its list of groups.
    const STEP: usize = 1 << 20;
    // SAFETY: it only gives an address.
    let errno = unsafe { libc::__errno_location() }.addr();
    let in_use = [keep, std::ptr::from_ref(&keep).addr(), errno];
    procfs::for_each_heap(|heap| {
        // The C library's own tables must survive. They lie in small mappings or at the start of a
        // large one, so the first steps of each mapping are skipped.
        for start in heap.clone().step_by(STEP).skip(4) {
            if in_use.iter().all(|&address| address.abs_diff(start) > 2 * STEP) {
                let place = std::ptr::without_provenance_mut(start);
                // SAFETY: the pages read as zeros afterwards, and their owners never run in this process.
                unsafe { libc::madvise(place, STEP.min(heap.end - start), libc::MADV_DONTNEED) };
            }
        }
    });
}

/// The CPUs that this thread may use, grouped by physical core.
pub fn allowed_cores() -> io::Result<Vec<Vec<usize>>> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let mut cores = BTreeMap::<String, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let core = std::fs::read_to_string(siblings).unwrap_or_else(|_| cpu.to_string());
        cores.entry(core).or_default().push(cpu);
    }
    let mut cores: Vec<_> = cores.into_values().collect();
    cores.sort();
    Ok(cores)
}

pub fn bind_to(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    Ok(rustix::thread::sched_setaffinity(None, &set)?)
}
