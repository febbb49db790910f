//! Gives rank 0 the use of the user's terminal.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;

use rustix::termios;

/// Rank 0's stdin: the supervisor's own, unless that is a terminal and the supervisor is in the
/// background. Ranks are outside the shell's job control, so nothing would stop rank 0 from reading
/// what the user types to the foreground job.
pub(crate) fn input_for_rank_zero() -> Stdio {
    if is_in_background() { Stdio::null() } else { Stdio::inherit() }
}

pub(crate) fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// Opens a pseudo-terminal for rank 0's stderr, as (reader, writer), if the supervisor's stderr is
/// a terminal. A program whose stderr is a pipe would hide its progress bars and colours.
pub(super) fn open_pty() -> Option<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::stderr().is_terminal().then(open_pair)?.ok()?;
    let mut settings = termios::tcgetattr(&writer).ok()?;
    // The real terminal translates line ends, so this one must not do so too.
    settings.make_raw();
    termios::tcsetattr(&writer, termios::OptionalActions::Now, &settings).ok()?;
    copy_size(&reader);
    Some((reader, writer))
}

pub(super) fn copy_size(pty: impl AsFd) {
    if let Ok(size) = termios::tcgetwinsize(io::stderr()) {
        let _ = termios::tcsetwinsize(pty, size);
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
