//! What every crate needs to be a good guest in the user's process: threads that take no signals,
//! state that a forked child lets go of, and arithmetic that ignores the caller's floating-point mode.
//!
//! It is here because this is the lowest crate that has threads and sockets. It is no part of the
//! stable API.

mod float_mode;
mod fork;
mod own_threads;
mod signals;

pub use float_mode::{DefaultFloatMode, in_default_float_mode};
pub use fork::{
    CloseOnFork, LeakOnFork, Origin, fork_with_descriptors, get_or_race, without_forks,
};
pub use own_threads::with_own_threads;
pub use signals::{spawn_thread, with_signals_blocked};

/// Standard error, without the standard library's lock. A child that was forked while one of our
/// threads held that lock would hang in its first `eprintln!`.
pub struct UnlockedStderr;

impl std::io::Write for UnlockedStderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        Ok(rustix::io::write(std::io::stderr(), bytes)?)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
