//! Keeps the program's signals away from the library's threads.
//!
//! The kernel gives a signal to any thread that does not block it. So a single thread of ours that
//! did not would defeat a program's `sigwait` or `signalfd`, or run its handler in our place.

use std::io;
use std::mem::MaybeUninit;
use std::thread::{self, JoinHandle};

use super::float_mode::DefaultFloatMode;
use super::own_threads::Counted;

/// The signals that a thread's own instruction raises. Blocking one does not defer it: the kernel
/// then ends the process, and bypasses the program's crash handler.
const SYNCHRONOUS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// Starts a thread that blocks signals from its first instruction, and has the default
/// floating-point mode. It must start no process, since that would inherit its mask.
pub fn spawn_thread<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A new thread inherits both from the thread that starts it.
    let _mode = DefaultFloatMode::enter();
    let body = || {
        let _counted = Counted::new();
        body()
    };
    with_signals_blocked(|| thread::Builder::new().name(name.to_owned()).spawn(body))
}

/// Runs `work` with signals blocked, so that the threads which another library starts in it block
/// them too. A signal for this thread waits meanwhile, so `work` must be brief.
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
    // SAFETY: `sigfillset` initialises `blocked` before the other calls read it, and all zeros are a
    // valid set for `before`.
    let _restore = unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for signal in SYNCHRONOUS {
            libc::sigdelset(blocked.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
        RestoreMask(before.assume_init())
    };
    work()
}

struct RestoreMask(libc::sigset_t);

impl Drop for RestoreMask {
    fn drop(&mut self) {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_blocked(signal: libc::c_int) -> bool {
        let mut mask = MaybeUninit::zeroed();
        // SAFETY: with no new set, the first call only writes the present one to `mask`.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), mask.as_mut_ptr());
            libc::sigismember(mask.as_ptr(), signal) == 1
        }
    }

    #[test]
    fn a_thread_blocks_all_but_its_own_faults_and_its_starter_keeps_its_mask() {
        let signals = [libc::SIGUSR1, libc::SIGTERM, libc::SIGCHLD, libc::SIGSEGV, libc::SIGFPE];
        let before = signals.map(is_blocked);
        let thread = spawn_thread("test", move || signals.map(is_blocked)).unwrap();
        assert_eq!(thread.join().unwrap(), [true, true, true, false, false]);
        assert_eq!(signals.map(is_blocked), before);
    }
}
