//! Makes a change to one key atomic, without letting a stopped writer block the others.
//!
//! The system releases a file lock when its holder dies, but not while the holder is stopped. So a
//! key has numbered locks, which are never removed, and only the highest is current. A writer that
//! has waited long for one creates the next, which *supersedes* it.
//!
//! The old holder may resume at any instruction, and must then change nothing. Its only way to
//! change the key is to rename its *draft*, a file that only the holder of that lock creates. Every
//! holder:
//!
//! 1. removes the drafts of all earlier locks, and only then reads the key;
//! 2. writes its draft, checks that the next lock is absent, and only then renames.
//!
//! So an old holder's rename either precedes the new holder's read, or does not happen, in which
//! case the old holder starts again.
//!
//! On NFS this relies on close-to-open caching, on a server that carries out a repeated request
//! once, and on a holder not outliving its lease on the lock.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;

use super::{FileStore, file_name, is_gone};
use crate::deadline::{Backoff, time_left, with_grace};
use crate::error::{Error, Result};

/// How long a writer waits for a key's first lock. Each later lock gets this much more, so that
/// writers on a slow file system stop superseding each other, but none gets over half the time left.
const PATIENCE: Duration = Duration::from_millis(500);

/// Calls `change` with the key's lock, and again if that was superseded before the change was made.
pub(super) fn with_lock<T>(
    store: &FileStore,
    key: &str,
    deadline: Instant,
    mut change: impl FnMut(&Lock<'_>) -> Result<T>,
) -> Result<T> {
    let (name, deadline) = (file_name(key), with_grace(deadline));
    let mut number = 0;
    loop {
        let lock = Lock::open(store, &name, number)?;
        if lock.acquire(key, deadline)? {
            match change(&lock) {
                // After any other error, a file server may have made the change all the same.
                Err(Error::Io { cause, .. }) if is_gone(&cause) && lock.is_superseded()? => {}
                outcome => return outcome,
            }
        }
        number += 1;
    }
}

/// One of a key's numbered locks. Dropping it unlocks.
pub(super) struct Lock<'a> {
    store: &'a FileStore,
    /// The name of the key's file.
    name: &'a str,
    number: u32,
    file: File,
}

impl<'a> Lock<'a> {
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        self.store.read(self.name)
    }

    pub fn write(&self, value: &[u8]) -> Result<()> {
        self.write_draft(value).map_err(|error| self.store.failed(error))?;
        self.publish()
    }

    /// Puts a symbolic link in the value's place, which reads as absent. Unlinking the value would
    /// use no draft, so nothing could keep a superseded holder from doing it.
    pub fn delete(&self) -> Result<()> {
        rustix::fs::symlinkat("deleted", &self.store.folder, self.draft(self.number))
            .map_err(|error| self.store.failed(error.into()))?;
        self.publish()
    }

    fn open(store: &'a FileStore, name: &'a str, number: u32) -> Result<Self> {
        let file = store.open_file(&lock_name(name, number), OFlags::RDWR | OFlags::CREATE);
        Ok(Self { store, name, number, file: file.map_err(|error| store.failed(error))? })
    }

    /// Returns false if the caller should go on to the next lock.
    fn acquire(&self, key: &str, deadline: Instant) -> Result<bool> {
        let patience = (PATIENCE * (self.number + 1)).min(time_left(deadline) / 2);
        let (mut backoff, give_up) = (Backoff::new(), Instant::now() + patience);
        // The check also refreshes an NFS client's cache, which might hide a draft from its removal.
        while !self.is_superseded()? {
            match self.file.try_lock() {
                Ok(()) => return self.remove_drafts().map(|()| true),
                Err(TryLockError::WouldBlock) if time_left(deadline).is_zero() => {
                    return Err(Error::Timeout(format!("the lock on key {key:?}")));
                }
                Err(TryLockError::WouldBlock) if backoff.pause(give_up) => {}
                Err(TryLockError::WouldBlock) => break,
                Err(TryLockError::Error(error)) => {
                    let folder = self.store.path.display();
                    return Err(Error::io(format!("locking a file in {folder}"), error));
                }
            }
        }
        Ok(false)
    }

    fn is_superseded(&self) -> Result<bool> {
        let next = lock_name(self.name, self.number + 1);
        Ok(self.store.look_up(|| self.store.open_file(&next, OFlags::RDONLY))?.is_some())
    }

    /// This lock's own draft goes too, since an earlier holder may have died and left one.
    fn remove_drafts(&self) -> Result<()> {
        (0..=self.number).try_for_each(|number| {
            match rustix::fs::unlinkat(&self.store.folder, self.draft(number), AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) => Ok(()),
                Err(error) => Err(self.store.failed(error.into())),
            }
        })
    }

    fn write_draft(&self, value: &[u8]) -> io::Result<()> {
        let open = |flags| self.store.open_file(&self.draft(self.number), flags);
        // Closing the file is what sends its bytes to an NFS server, so it precedes the rename.
        open(OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?.write_all(value)?;
        // A full disk on that server is reported by the close, whose error `File` drops.
        if open(OFlags::RDONLY)?.metadata()?.len() != value.len() as u64 {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    fn publish(&self) -> Result<()> {
        if self.is_superseded()? {
            // What the rename would say, had the draft been there for the new holder to remove.
            return Err(self.store.failed(io::ErrorKind::NotFound.into()));
        }
        self.rename_draft()
    }

    fn rename_draft(&self) -> Result<()> {
        let folder = &self.store.folder;
        rustix::fs::renameat(folder, self.draft(self.number), folder, self.name)
            .map_err(|error| self.store.failed(error.into()))
    }

    fn draft(&self, number: u32) -> String {
        format!("{}.{number}.draft", self.name)
    }
}

impl Drop for Lock<'_> {
    /// Unlocks explicitly. A child that another thread has just forked shares the open file, so
    /// closing our descriptor would not release the lock.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

/// The first has no number, so that it excludes writers of a release that knows no other.
fn lock_name(name: &str, number: u32) -> String {
    match number {
        0 => format!("{name}.lock"),
        _ => format!("{name}.{number}.lock"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stores::Store;

    /// Sets a counter to 1, and runs `holder` with its lock. `holder` is given a function to call
    /// where it is to be stopped, which adds 1 through another handle. Returns what the holder read
    /// when it was made to start again.
    fn read_after_a_stop(holder: impl Fn(&Lock<'_>, &dyn Fn()) -> Result<()>) -> Option<Vec<u8>> {
        let (parent, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let store = FileStore::open(&parent, "job").unwrap();
        store.clone().set("count", b"1", now).unwrap();
        let stop = || assert_eq!(store.clone().add("count", 1, now).unwrap(), 2);
        let change = |lock: &Lock<'_>| match lock.number {
            0 => holder(lock, &stop).map(|()| panic!("a superseded holder changed the key")),
            _ => lock.read(),
        };
        with_lock(&store, "count", now, change).unwrap()
    }

    #[test]
    fn a_holder_that_is_stopped_before_its_draft_starts_again() {
        let writer = read_after_a_stop(|lock, stop| {
            stop();
            lock.write(b"late")
        });
        let deleter = read_after_a_stop(|lock, stop| {
            stop();
            lock.delete()
        });
        assert_eq!([writer.unwrap(), deleter.unwrap()], [b"2", b"2"]);
    }

    #[test]
    fn a_holder_that_is_stopped_just_before_its_rename_starts_again() {
        let read = read_after_a_stop(|lock, stop| {
            lock.write_draft(b"late").unwrap();
            stop();
            lock.rename_draft()
        });
        assert_eq!(read.unwrap(), b"2");
    }

    #[test]
    fn a_high_lock_is_superseded_within_a_short_deadline() {
        let (parent, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let (store, name) = (FileStore::open(&parent, "job").unwrap(), file_name("count"));
        let locks: Vec<_> = (0..10).map(|n| Lock::open(&store, &name, n).unwrap()).collect();
        assert!(locks[9].acquire("count", now).unwrap());
        assert_eq!(store.clone().add("count", 1, now).unwrap(), 1);
    }

    #[test]
    fn a_draft_that_a_dead_holder_left_is_no_obstacle() {
        let (parent, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut store = FileStore::open(&parent, "job").unwrap();
        store.set("key", b"old", now).unwrap();
        with_lock(&store, "key", now, |lock| Ok(lock.write_draft(b"lost"))).unwrap().unwrap();
        assert!(store.delete("key", now).unwrap());
        assert_eq!(store.get("key", now).unwrap(), None);
    }
}
