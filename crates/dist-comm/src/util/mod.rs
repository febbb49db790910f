//! Small helpers that know nothing of ranks or networks.

mod bounded_map;
mod hash;
mod small_map;
mod spin_lock;

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use bounded_map::BoundedMap;
use dist_rdzv::guest::UnlockedStderr;
pub(crate) use hash::{IdMap, IdSet, digest};
pub(crate) use small_map::SmallMap;
pub(crate) use spin_lock::{SpinLock, SpinLockGuard};

/// Locks `mutex` even if a thread panicked while it held it, because closing a communicator must
/// still work during unwinding.
#[inline]
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells the user on stderr, in one write. Unlike `eprintln!`, it takes no lock, and never panics on a
/// closed stream.
pub(crate) fn notify(text: std::fmt::Arguments<'_>) {
    let _ = UnlockedStderr.write_all(format!("distworld: {text}\n").as_bytes());
}

/// Whether a nonblocking system call should just be tried again later.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
