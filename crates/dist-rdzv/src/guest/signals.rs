//! Keeps the program's signals away from the library's threads.
//!
//! The kernel gives a signal to any thread that does not block it. So a single thread of ours that
//! did not would defeat a program's `sigwait` or `signalfd`, or run its handler in our place.

use std::io;
use std::mem::MaybeUninit;
use std::sync::{Arc, Barrier};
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
    let started = Arc::new(Barrier::new(2));
    let has_started = Arc::clone(&started);
    let body = move || {
        let _counted = Counted::new();
        has_started.wait();
        body()
    };
    let thread = with_signals_blocked(|| thread::Builder::new().name(name.to_owned()).spawn(body))?;
    // A starting thread holds a lock of Rust's runtime. If our caller went on to fork meanwhile, the
    // child would wait for that lock in `process::exit`.
    started.wait();
    Ok(thread)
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

    #[cfg(target_os = "linux")]
    #[test]
    fn a_thread_has_started_by_the_time_that_it_is_returned() {
        use std::os::unix::thread::JoinHandleExt;

        for _ in 0..100 {
            let (_keep_alive, until_dropped) = std::sync::mpsc::channel::<()>();
            let thread = spawn_thread("started", move || until_dropped.recv()).unwrap();
            // A new thread gives itself its name.
            let mut name = [0u8; 16];
            // SAFETY: the thread is alive, and the call writes at most the buffer's length.
            unsafe {
                libc::pthread_getname_np(
                    thread.as_pthread_t(),
                    name.as_mut_ptr().cast(),
                    name.len(),
                )
            };
            assert!(name.starts_with(b"started\0"));
        }
    }
}
