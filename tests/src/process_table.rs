//! Looks at other processes, and finds the ones that a test's process started.
//!
//! Reads `/proc` where there is one, and asks `ps` elsewhere.

use rustix::process::{Pid, Signal};

struct Entry {
    pid: u32,
    parent: u32,
    state: char,
}

/// Whether the process exists and has not exited.
pub fn is_alive(pid: u32) -> bool {
    entries(Some(pid)).iter().any(|entry| !matches!(entry.state, 'Z' | 'X'))
}

/// Whether the process is stopped by a signal.
pub fn is_stopped(pid: u32) -> bool {
    entries(Some(pid)).iter().any(|entry| entry.state == 'T')
}

/// Signals one process, such as a rank that printed its id.
#[track_caller]
pub fn send_signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(to_pid(pid), signal)
        .unwrap_or_else(|error| panic!("cannot send {signal:?} to process {pid}: {error}"));
}

/// A process id as rustix takes it.
pub fn to_pid(pid: u32) -> Pid {
    Pid::from_raw(pid as i32).expect("a process id is positive")
}

/// The live processes of `leader`'s session, and their descendants in other sessions.
pub(crate) fn members(leader: u32) -> Vec<u32> {
    let mut rest = entries(None);
    rest.retain(|entry| entry.pid > 0 && !matches!(entry.state, 'Z' | 'X'));
    // SAFETY: `getsid` takes a number and touches no memory.
    let in_session = |pid: u32| unsafe { libc::getsid(pid as i32) } == leader as i32;
    let mut found: Vec<u32> = rest.extract_if(.., |e| in_session(e.pid)).map(|e| e.pid).collect();
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(rest.extract_if(.., |e| e.parent == parent).map(|e| e.pid));
        next += 1;
    }
    found
}

#[cfg(target_os = "linux")]
fn entries(only: Option<u32>) -> Vec<Entry> {
    let read = |pid: u32| {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let state = fields.next()?.chars().next()?;
        Some(Entry { pid, state, parent: fields.next()?.parse().ok()? })
    };
    if let Some(pid) = only {
        return read(pid).into_iter().collect();
    }
    let all = std::fs::read_dir("/proc").expect("/proc is mounted").flatten();
    all.filter_map(|entry| read(entry.file_name().to_str()?.parse().ok()?)).collect()
}

#[cfg(not(target_os = "linux"))]
fn entries(only: Option<u32>) -> Vec<Entry> {
    let ps = std::process::Command::new("ps").args(["-A", "-o", "pid=,ppid=,state="]).output();
    let parse = |line: &str| {
        let mut fields = line.split_whitespace();
        let (pid, parent) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        Some(Entry { pid, parent, state: fields.next()?.chars().next()? })
    };
    let table = String::from_utf8_lossy(&ps.expect("ps starts").stdout).into_owned();
    table.lines().filter_map(parse).filter(|e| only.is_none_or(|pid| pid == e.pid)).collect()
}
