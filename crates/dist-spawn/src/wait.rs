//! Sleeps until a descriptor can be read.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};

/// Says which of `fds` have data or have ended. It may return early, with none.
pub(crate) fn readable<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> Vec<bool> {
    let mut fds: Vec<_> =
        fds.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    // Some systems count the timeout in 32 bits of milliseconds.
    let longest = std::time::Duration::from_secs(86_400);
    let left = deadline.map(|at| at.saturating_duration_since(Instant::now()).min(longest));
    let timeout = left.and_then(|left| Timespec::try_from(left).ok());
    let _ = rustix::event::poll(&mut fds, timeout.as_ref());
    fds.iter().map(|fd| !fd.revents().is_empty()).collect()
}
