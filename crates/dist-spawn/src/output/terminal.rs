//! Gives rank 0 the use of the user's terminal.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;

use rustix::termios;

/// Our own input, unless it is a terminal that the shell has given to another job: ranks
/// are outside job control, so rank 0 would take what the user types to that job.
pub(crate) fn input_for_rank_zero() -> Stdio {
    let foreground = termios::tcgetpgrp(io::stdin());
    let in_background = foreground.is_ok_and(|group| group != rustix::process::getpgrp());
    if in_background { Stdio::null() } else { Stdio::inherit() }
}

/// A pseudo-terminal to stand in for our stderr, if that is a terminal, as (reader, writer).
/// Through a pipe, a rank would hide its progress bars and colours.
pub(super) fn stand_in() -> Option<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::stderr().is_terminal().then(open_pair)?.ok()?;
    let mut settings = termios::tcgetattr(&writer).ok()?;
    // The real terminal will translate line ends.
    settings.make_raw();
    termios::tcsetattr(&writer, termios::OptionalActions::Now, &settings).ok()?;
    copy_size(&reader);
    Some((reader, writer))
}

pub(super) fn copy_size(stand_in: impl AsFd) {
    if let Ok(size) = termios::tcgetwinsize(io::stderr()) {
        let _ = termios::tcsetwinsize(stand_in, size);
    }
}

#[cfg(target_os = "linux")]
fn open_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    use rustix::pty::{self, OpenptFlags};
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = pty::openpt(flags)?;
    pty::unlockpt(&reader)?;
    let writer = pty::ioctl_tiocgptpeer(&reader, flags)?;
    Ok((reader, writer))
}

/// macOS cannot `poll` a terminal.
#[cfg(not(target_os = "linux"))]
fn open_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Err(io::ErrorKind::Unsupported.into())
}
