//! The lock of what every message or collective touches.
//!
//! Releasing a `Mutex` is an atomic exchange, since it must find out whether to wake a waiter, and that is
//! a tenth of a short message's cost. Releasing this lock is a plain store, and waiters poll. That suits a
//! lock whose holders wait for nothing, beyond a brief spin.

use std::cell::Cell;
use std::time::Duration;

pub(crate) type SpinLock<T> = spin::mutex::SpinMutex<T, Patience>;
pub(crate) type SpinLockGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

/// Spins a little, then yields, and now and then sleeps. The sleep lets a holder of lower priority run.
pub(crate) struct Patience;

impl spin::RelaxStrategy for Patience {
    #[cold]
    fn relax() {
        thread_local!(static ATTEMPTS: Cell<u32> = const { Cell::new(0) });
        match ATTEMPTS.replace(ATTEMPTS.get().wrapping_add(1)) {
            attempts if attempts % 512 == 511 => std::thread::sleep(Duration::from_micros(50)),
            attempts if attempts % 8 == 7 => std::thread::yield_now(),
            _ => std::hint::spin_loop(),
        }
    }
}
