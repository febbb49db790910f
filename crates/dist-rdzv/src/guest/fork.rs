//! Makes a forked child let go of what it has inherited from the library.
//!
//! A child has a copy of its parent's memory and shares its sockets, but has none of its other
//! threads. So a lock may be held for ever, and a write to a socket would speak for the parent. Handlers
//! that `fork` runs therefore close our descriptors in the child, and count the fork, by which every
//! value can tell that it is [inherited](Origin::is_inherited).
//!
//! `posix_spawn` and `vfork` run no handler, and need none: all our descriptors close on exec.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// How many forks lie between the first process that set the handlers and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// The descriptors that a child closes. A fork holds the lock, so it waits for any other holder.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local! {
    /// The lock, while this thread forks. It has no destructor, so a thread that is ending can fork too.
    static HELD: ManuallyDrop<Cell<Option<Descriptors>>> = const { ManuallyDrop::new(Cell::new(None)) };
    static KEEPS_DESCRIPTORS: Cell<bool> = const { Cell::new(false) };
}

/// The process in which something was made. Unlike a process id it takes no system call to check, and
/// a child in a new pid namespace cannot have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    #[inline]
    pub fn here() -> Self {
        set_handlers();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a fork of that one, or of one of its forks.
    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }
}

/// A value whose destructor runs only in the process that made it.
pub struct LeakOnFork<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> LeakOnFork<T> {
    /// Ties `value` to this process.
    #[inline]
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }

    /// Whether this process is a fork of the one that made it.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }
}

impl<T> Drop for LeakOnFork<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: the value is never used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

impl<T: Clone> Clone for LeakOnFork<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), origin: self.origin }
    }
}

impl<T> Deref for LeakOnFork<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LeakOnFork<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: fmt::Debug> fmt::Debug for LeakOnFork<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

/// The owner of one descriptor, such as a socket, that a forked child does not share.
///
/// A child that kept a connection open would hide its parent's death from the peer. In the child the
/// descriptor's number refers to `/dev/null` instead, so that no file of the child's own takes it.
#[derive(Debug)]
pub struct CloseOnFork<T: AsRawFd> {
    owner: ManuallyDrop<T>,
    origin: Origin,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// Takes the descriptor that `open` makes. That runs [`without_forks`], so it must not block.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        Ok(Self::open_with(|| Ok((open()?, ())))?.0)
    }

    /// Likewise, for a call that also gives something else, as `accept` does.
    pub fn open_with<U, E>(open: impl FnOnce() -> Result<(T, U), E>) -> Result<(Self, U), E> {
        let (origin, mut descriptors) = (Origin::here(), lock());
        let (owner, other) = open()?;
        descriptors.insert(owner.as_raw_fd());
        Ok((Self { owner: ManuallyDrop::new(owner), origin }, other))
    }

    /// Whether this process is a fork of the one that opened it, and so does not have it.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Passes the same descriptor to an owner of another type.
    pub fn map<U: AsRawFd>(self, convert: impl FnOnce(T) -> U) -> CloseOnFork<U> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again.
        let owner = convert(unsafe { ManuallyDrop::take(&mut this.owner) });
        CloseOnFork { owner: ManuallyDrop::new(owner), origin: this.origin }
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        // A child may have closed all that it inherited, and opened a file under this number since.
        if !self.origin.is_inherited() {
            let mut descriptors = lock();
            descriptors.remove(&self.owner.as_raw_fd());
            // SAFETY: the owner is never used again.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsRawFd> DerefMut for CloseOnFork<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.owner
    }
}

impl<T: AsRawFd + AsFd> AsFd for CloseOnFork<T> {
    #[inline(always)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl<T: AsRawFd + Read> Read for CloseOnFork<T> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        T::read(self, into)
    }
}

impl<T: AsRawFd + Write> Write for CloseOnFork<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        T::write(self, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        T::flush(self)
    }
}

/// Runs `work` while no thread forks, so a child never finds a lock held that is only taken in here.
/// `work` must not block, call this again, or open or drop a [`CloseOnFork`].
pub fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    set_handlers();
    let _descriptors = lock();
    work()
}

/// Like [`OnceLock::get_or_init`], in which a child would wait for ever if another thread had been
/// running `make` at the fork. Here racing threads each run `make`, and the first result stays.
/// It must not be called [`without_forks`].
#[inline(always)]
pub fn get_or_race<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    #[cold]
    #[inline(never)]
    fn race<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
        let value = make();
        // A result that came too late is dropped once forks are allowed again.
        drop(without_forks(|| cell.set(value)));
        cell.wait()
    }
    cell.get().unwrap_or_else(|| race(cell, make))
}

/// Runs `fork`, whose child keeps our descriptors. It is for the library's own children, which need
/// one of them, and which then call exec or close the rest.
pub fn fork_with_descriptors<T>(fork: impl FnOnce() -> T) -> T {
    KEEPS_DESCRIPTORS.set(true);
    let result = fork();
    KEEPS_DESCRIPTORS.set(false);
    result
}

fn lock() -> Descriptors {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// This uses no `Once`, since a child that was forked in the middle of one would wait for it for ever.
/// Racing threads may thus set the handlers twice, and the second set then does nothing.
#[inline]
fn set_handlers() {
    static ARE_SET: AtomicBool = AtomicBool::new(false);
    if !ARE_SET.load(Ordering::Acquire) {
        // SAFETY: these are plain functions, and `in_child` does only what is allowed after a fork.
        let status =
            unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        ARE_SET.store(status == 0, Ordering::Release);
    }
}

/// Sets the handlers as the program loads. Those that it sets later then run outside ours, so they may take
/// any lock and make any call, and in a child they find it marked as one.
#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section holds functions that the loader calls, and this one needs nothing but the C library.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        set_handlers();
    }
    at_load
};

extern "C" fn prepare() {
    HELD.with(|held| held.set(Some(held.take().unwrap_or_else(lock))));
}

extern "C" fn in_parent() {
    drop(HELD.with(|held| held.take()));
}

/// It neither allocates nor frees, since the allocator's locks may be held too.
extern "C" fn in_child() {
    let Some(mut held) = HELD.with(|held| held.take()) else { return };
    FORKS.fetch_add(1, Ordering::Relaxed);
    // From here on the numbers are the child's to reuse, so its own children must leave them alone.
    let descriptors = ManuallyDrop::new(std::mem::take(&mut *held));
    if descriptors.is_empty() || KEEPS_DESCRIPTORS.get() {
        return;
    }
    // SAFETY: the owners of these descriptors are inherited, so none closes its number again. If no
    // placeholder can be opened, `dup2` fails, and the descriptor is just closed.
    unsafe {
        let placeholder = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        for &descriptor in descriptors.iter() {
            if libc::dup2(placeholder, descriptor) < 0 {
                libc::close(descriptor);
            } else {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
        libc::close(placeholder);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use rustix::fs::FileType;

    use super::*;

    /// Whether `check`, which must not allocate, holds in a forked child.
    fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
        let mut status = -1;
        // SAFETY: the child only makes system calls, and exits without running any hook.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(!check())),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        status == 0
    }

    fn is_socket(descriptor: RawFd) -> bool {
        // SAFETY: `fstat` fails harmlessly on a number that is not open.
        let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(descriptor) });
        status.is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Socket)
    }

    #[test]
    fn a_child_loses_only_our_descriptors_and_the_parent_none() {
        let (ours, users) = CloseOnFork::open_with(UnixDatagram::pair).unwrap();
        assert!(holds_in_child(|| !is_socket(ours.as_raw_fd()) && is_socket(users.as_raw_fd())));
        assert!(fork_with_descriptors(|| holds_in_child(|| is_socket(ours.as_raw_fd()))));
        assert_eq!(ours.send(b"hello").unwrap(), 5);
    }

    #[test]
    fn a_number_that_a_child_reuses_survives_the_old_owner_and_further_forks() {
        let (ours, users) = CloseOnFork::open_with(UnixDatagram::pair).unwrap();
        assert!(holds_in_child(|| {
            let number = ours.as_raw_fd();
            // SAFETY: only this child's copy of the number changes.
            unsafe { libc::dup2(users.as_raw_fd(), number) };
            let survives_fork = holds_in_child(|| is_socket(number));
            drop(ours);
            survives_fork && is_socket(number)
        }));
    }

    #[test]
    fn a_child_does_not_wait_for_a_value_that_another_thread_was_making() {
        let (cell, barrier) = (OnceLock::new(), std::sync::Barrier::new(2));
        let make_during_fork = || {
            barrier.wait();
            barrier.wait();
            "parent"
        };
        std::thread::scope(|threads| {
            threads.spawn(|| get_or_race(&cell, make_during_fork));
            barrier.wait();
            let child_made_its_own = holds_in_child(|| {
                // SAFETY: it only sets a timer, whose signal ends a child that hangs.
                unsafe { libc::alarm(30) };
                *get_or_race(&cell, || "child") == "child"
            });
            barrier.wait();
            assert!(child_made_its_own);
        });
        assert_eq!(*get_or_race(&cell, || "too late"), "parent");
    }

    #[test]
    fn only_the_process_that_made_a_value_drops_it() {
        let shared = std::rc::Rc::new(());
        let value = LeakOnFork::new(shared.clone());
        assert!(!value.is_inherited());
        assert!(holds_in_child(|| {
            let is_inherited = value.is_inherited() && !Origin::here().is_inherited();
            drop(value);
            is_inherited && std::rc::Rc::strong_count(&shared) == 2
        }));
        assert_eq!(std::rc::Rc::strong_count(&shared), 1);
    }
}
