//! Process groups on a Unix with no `/proc` and no CPU affinity.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;

use rustix::process::Pid;

/// Leads a new session, outside the terminal's job control.
pub fn lead_own_group(_has_terminal: bool) -> io::Result<()> {
    rustix::process::setsid()?;
    Ok(())
}

/// Descendants that left their parent's group cannot be found here.
#[allow(clippy::ptr_arg, reason = "the signature is shared with Linux")]
pub fn add_descendants(_groups: &mut Vec<Pid>) {}

pub fn any_alive(groups: &[Pid]) -> bool {
    groups.iter().any(|&group| rustix::process::test_kill_process_group(group).is_ok())
}

pub fn close_all_except(_keep: RawFd) -> bool {
    false
}

pub fn rename(_name: &CStr) {}

pub fn release_memory(_keep: usize) {}

pub fn allowed_cores() -> io::Result<Vec<Vec<usize>>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system has no CPU affinity"))
}

pub fn bind_to(_cpus: &[usize]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
