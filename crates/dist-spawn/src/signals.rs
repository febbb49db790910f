//! Turns the signals that a supervisor cares about into something that it can poll.
//!
//! Invariant: while no supervisor listens, each signal does what it did before the first one.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustix::process::Signal;
use signal_hook::consts::*;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use crate::util::lock;

const FORWARDED: [c_int; 8] =
    [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGWINCH];

/// The signals that end a job.
pub(crate) const INTERRUPTIONS: [Signal; 4] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// signal-hook cannot remove a handler. So each signal that had its default action gets a permanent
/// handler that performs that action while `apply` is set, which is whenever no supervisor listens.
struct Defaults {
    forwarded: Vec<c_int>,
    listeners: usize,
    apply: Arc<AtomicBool>,
}

static DEFAULTS: Mutex<Option<Defaults>> = Mutex::new(None);

pub(crate) struct Signals {
    delivery: SignalDelivery<UnixStream, SignalOnly>,
    defaults_guard: DefaultsGuard,
}

/// Suppresses the signals' default actions until it is dropped.
struct DefaultsGuard;

impl Signals {
    /// Listens for the exit of children, for being continued, and for the signals that ranks should get too.
    pub fn listen() -> io::Result<Self> {
        unblock(SIGCHLD);
        let mut guard = lock(&DEFAULTS);
        let defaults = match &mut *guard {
            Some(defaults) => defaults,
            None => guard.insert(Defaults::install()?),
        };
        let (read, write) = UnixStream::pair()?;
        let wanted = defaults.forwarded.iter().chain(&[SIGCHLD, SIGCONT]);
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, wanted)?;
        defaults.listeners += 1;
        defaults.apply.store(false, Ordering::SeqCst);
        Ok(Self { delivery, defaults_guard: DefaultsGuard })
    }

    /// The signals since the last call, each at most once. Their order is lost, so SIGCONT is put last,
    /// lest a job stay stopped.
    pub fn pending(&mut self) -> Vec<Signal> {
        let mut signals =
            Vec::from_iter(self.delivery.pending().filter_map(Signal::from_named_raw));
        signals.sort_by_key(|&signal| signal == Signal::CONT);
        signals
    }

    /// Stops listening, and returns the signals that are still pending. The default actions are
    /// restored before those are read, so every signal is either returned or acted on.
    pub fn stop(self) -> Vec<Signal> {
        let Self { mut delivery, defaults_guard } = self;
        drop(defaults_guard);
        delivery.pending().filter_map(Signal::from_named_raw).collect()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.delivery.get_read().as_fd()
    }
}

impl Drop for DefaultsGuard {
    fn drop(&mut self) {
        let mut guard = lock(&DEFAULTS);
        if let Some(defaults) = guard.as_mut() {
            defaults.listeners -= 1;
            defaults.apply.store(defaults.listeners == 0, Ordering::SeqCst);
        }
    }
}

impl Defaults {
    fn install() -> io::Result<Self> {
        let apply = Arc::new(AtomicBool::new(true));
        let mut forwarded = Vec::new();
        for signal in FORWARDED {
            match disposition(signal) {
                // An ignored signal stays ignored, as `nohup` intends, and the ranks inherit that.
                // SIGINT is the exception: a script's `&` ignores it without being asked to, and
                // whoever then sends one wants the job to end.
                libc::SIG_IGN if signal != SIGINT => continue,
                libc::SIG_DFL => {
                    signal_hook::flag::register_conditional_default(signal, Arc::clone(&apply))?;
                }
                _ => {}
            }
            forwarded.push(signal);
        }
        Ok(Self { forwarded, listeners: 0, apply })
    }
}

/// Undoes the ignoring of signals that whoever started this process may have set.
pub(crate) fn restore_defaults() {
    for signal in FORWARDED {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

fn disposition(signal: c_int) -> libc::sighandler_t {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action this only fills in `action`, for which zeroes are valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction
    }
}

/// Unblocks `signal` on this thread. A signal mask survives exec, so the program that started us
/// may have left it blocked.
fn unblock(signal: c_int) {
    let mut set = MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: `sigemptyset` initialises the set before the other two calls read it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, set.as_ptr(), std::ptr::null_mut());
    }
}
