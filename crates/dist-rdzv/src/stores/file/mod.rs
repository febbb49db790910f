//! A store in a folder, which may be on a shared file system.
//!
//! A value is a file named by its key's hash. It is written under another name and renamed, so a
//! reader sees all of it or none. Writers of one key take turns, as `lock` describes. Waiting polls,
//! because network file systems send no events.

mod lock;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use dist_env::JobId;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use self::lock::with_lock;
use crate::deadline::{Backoff, with_grace};
use crate::error::{Error, Result};
use crate::random::random_bytes;
use crate::stores::{
    MAX_VALUE_LEN, Store, check_limits, counter_sum, not_a_counter, wait_timed_out,
};

/// A store in a folder that only its user can enter.
///
/// Values outlive the processes that wrote them. [`StoreExchange::fresh`] keeps a run apart from
/// whatever a crashed one left, and [`join`](crate::join()) also removes the folder afterwards.
///
/// [`StoreExchange::fresh`]: crate::StoreExchange::fresh
#[derive(Debug, Clone)]
pub struct FileStore {
    path: PathBuf,
    /// The open folder. Every access is relative to it, so nobody can swap in another folder after
    /// its owner and mode were checked.
    folder: Arc<File>,
}

impl FileStore {
    /// Opens the folder `distworld-<job>` in `parent`, and creates either if it is absent.
    ///
    /// # Errors
    /// If `job` is no valid [`JobId`], or the folder cannot be made, is a link, is another user's,
    /// or lets other users in.
    pub fn open(parent: impl AsRef<Path>, job: &str) -> Result<Self> {
        let invalid = |why| Error::Invalid(format!("{:?}: {why}", format!("{job:.80}")));
        let job = job.parse::<JobId>().map_err(invalid)?;
        let parent = parent.as_ref();
        let path = parent.join(format!("distworld-{job}"));
        let failed = |cause| Error::io(format!("opening the store {}", path.display()), cause);
        fs::create_dir_all(parent).map_err(failed)?;
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(failed(error));
            }
            _ => {}
        }
        let folder = open_folder(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::Closed(path.display().to_string()),
            _ => failed(error),
        })?;
        let (metadata, store) = (
            folder.metadata().map_err(failed)?,
            Self { path: path.clone(), folder: Arc::new(folder) },
        );
        let (owner, mode) = (metadata.uid(), metadata.mode());
        // Kubernetes' `fsGroup` opens all of a volume to a group, and marks its folders with setgid.
        let is_widened = mode & 0o2007 == 0o2000;
        if !store.is_ours(owner) || (mode & 0o077 != 0 && !is_widened) {
            return Err(Error::Invalid(format!(
                "the store {} is not private to this user (owner {owner}, mode {:o}); remove it, or set \
                 another DIST_JOB_ID",
                path.display(),
                mode & 0o777,
            )));
        }
        if mode & 0o077 != 0 {
            store.folder.set_permissions(Permissions::from_mode(0o700)).map_err(failed)?;
        }
        Ok(store)
    }

    /// Whether our files get this owner. An NFS server gives root's to another user.
    fn is_ours(&self, owner: u32) -> bool {
        let probe = || {
            let name = format!("{}.probe", hex::encode(random_bytes::<8>().ok()?));
            let file =
                self.open_file(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL).ok()?;
            let owner = file.metadata().map(|metadata| metadata.uid());
            drop(file);
            rustix::fs::unlinkat(&self.folder, name, AtFlags::empty()).ok().and(owner.ok())
        };
        owner == rustix::process::geteuid().as_raw() || probe() == Some(owner)
    }

    /// The job's own folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Deletes the job's own folder, never its parent. Other handles then fail with
    /// [`Error::Closed`] when they write or wait.
    pub fn remove(self) -> Result<()> {
        self.check_in_place()?;
        // The folder is renamed before it is deleted, so that a new run finds either all of it or
        // none.
        let job = file_name(&self.path.file_name().unwrap_or_default().to_string_lossy());
        let prefix = format!(".distworld-removed-{job}-");
        // An earlier run of this job that was killed between its rename and its delete left a
        // renamed folder. Delete any such folder too.
        let siblings = fs::read_dir(self.path.with_file_name(".")).into_iter().flatten().flatten();
        for stale in
            siblings.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        {
            let _ = fs::remove_dir_all(stale.path());
        }
        let renamed = prefix + &hex::encode(random_bytes::<8>()?);
        let renamed = self.path.with_file_name(renamed);
        fs::rename(&self.path, &renamed).map_err(|error| self.failed(error))?;
        let mut backoff = Backoff::new();
        let deadline = with_grace(Instant::now());
        loop {
            match fs::remove_dir_all(&renamed) {
                // Another handle wrote a file meanwhile.
                Err(error)
                    if error.kind() == io::ErrorKind::DirectoryNotEmpty
                        && backoff.pause(deadline) => {}
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                result => {
                    return result.map_err(|error| {
                        Error::io(format!("removing {}", renamed.display()), error)
                    });
                }
            }
        }
    }

    /// Fails with [`Error::Closed`] if the path no longer leads to our folder. Opening the folder
    /// again also makes an NFS client drop its cache of absent files, which a wait relies on.
    fn check_in_place(&self) -> Result<()> {
        let identity = |folder: &File| folder.metadata().map(|meta| (meta.dev(), meta.ino())).ok();
        match open_folder(&self.path) {
            Ok(current) if identity(&current) == identity(&self.folder) => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::io(format!("opening the store {}", self.path.display()), error))
            }
            _ => Err(Error::Closed(self.path.display().to_string())),
        }
    }

    fn failed(&self, cause: io::Error) -> Error {
        match self.check_in_place() {
            Err(closed @ Error::Closed(_)) => closed,
            _ => Error::io(format!("using the store {}", self.path.display()), cause),
        }
    }

    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        match rustix::fs::openat(&self.folder, name, flags, Mode::RUSR | Mode::WUSR) {
            // A symbolic link marks a deleted key.
            Err(Errno::LOOP) => Err(Errno::NOENT.into()),
            opened => Ok(opened?.into()),
        }
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let value = self.look_up(|| {
            let (file, mut value) = (self.open_file(name, OFlags::RDONLY)?, Vec::new());
            file.take(MAX_VALUE_LEN as u64 + 1).read_to_end(&mut value).map(|_| value)
        })?;
        value.map(|value| check_limits("", &value).map(|()| value)).transpose()
    }

    /// What `access` gets from a file, or `None` if the file is absent.
    fn look_up<T>(&self, access: impl Fn() -> io::Result<T>) -> Result<Option<T>> {
        // An NFS client may remember that the file was absent, or hold on to one that has been replaced.
        match access().or_else(|_| open_folder(&self.path).and_then(|_| access())) {
            Ok(found) => Ok(Some(found)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.failed(error)),
        }
    }
}

fn open_folder(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
}

fn file_name(key: &str) -> String {
    blake3::hash(key.as_bytes()).to_hex().to_string()
}

impl Store for FileStore {
    fn set(&mut self, key: &str, value: &[u8], deadline: Instant) -> Result<()> {
        check_limits(key, value)?;
        with_lock(self, key, deadline, |lock| lock.write(value))
    }

    fn get(&mut self, key: &str, _: Instant) -> Result<Option<Vec<u8>>> {
        self.read(&file_name(key))
    }

    fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()> {
        let mut backoff = Backoff::new();
        for name in keys.iter().map(|key| file_name(key)) {
            while let Err(error) = self.open_file(&name, OFlags::RDONLY) {
                if !is_gone(&error) {
                    return Err(self.failed(error));
                }
                if !backoff.pause(deadline) {
                    return Err(wait_timed_out(keys));
                }
                self.check_in_place()?;
            }
        }
        Ok(())
    }

    fn add(&mut self, key: &str, amount: i64, deadline: Instant) -> Result<i64> {
        check_limits(key, &[])?;
        with_lock(self, key, deadline, |lock| {
            let sum = counter_sum(lock.read()?.as_deref(), amount);
            let sum = sum.ok_or_else(|| not_a_counter(key))?;
            lock.write(sum.to_string().as_bytes())?;
            Ok(sum)
        })
    }

    fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>> {
        check_limits(key, desired)?;
        with_lock(self, key, deadline, |lock| {
            let current = lock.read()?.unwrap_or_default();
            if current != expected {
                return Ok(current);
            }
            lock.write(desired)?;
            Ok(desired.to_vec())
        })
    }

    fn delete(&mut self, key: &str, deadline: Instant) -> Result<bool> {
        check_limits(key, &[])?;
        with_lock(self, key, deadline, |lock| {
            let is_present = lock.read()?.is_some();
            if is_present {
                lock.delete()?;
            }
            Ok(is_present)
        })
    }
}
