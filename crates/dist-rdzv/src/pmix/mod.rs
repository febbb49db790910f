//! An exchange over PMIx, which Open MPI and `srun --mpi=pmix` serve.
//!
//! PMIx's own timeouts behave differently under each server, and under one of them end the whole
//! step. So they are not used: each call runs on a thread that is abandoned at our deadline.
//! Dropping the exchange finalizes, because both launchers fail a job whose rank exits without
//! that.

mod library;

use std::ffi::CString;
use std::io;
use std::path::PathBuf;
use std::time::Instant;

use dist_env::Meeting;

use self::library::{Library, Proc, Status};
use crate::deadline::{LINGER, run_until, with_grace};
use crate::error::{Error, Result};
use crate::exchange::Exchange;
use crate::guest::Origin;

const ERR_UNREACHABLE: Status = -25;
const ERR_NOT_FOUND: Status = -46;

/// Loads libpmix as joining would: from the folders of `meeting` if that is PMIx, or else the
/// system's. For `distworld doctor`.
///
/// # Errors
/// [`Error::Protocol`], with the loader's own words.
#[doc(hidden)]
pub fn probe_pmix(meeting: Option<&Meeting>) -> Result<()> {
    let dirs = match meeting {
        Some(Meeting::Pmix { library_dirs, .. }) => library_dirs.as_slice(),
        _ => &[],
    };
    Library::load(dirs).map(drop).map_err(|error| Error::Protocol(error.to_string()))
}

pub(crate) struct PmixExchange {
    library: Library,
    me: Proc,
    size: usize,
    /// Whether this host's server sees every rank, and so can tell who is missing.
    one_host: bool,
    round: u64,
    /// The first error. An abandoned call may still be running in the library, so every later call
    /// repeats the error rather than enter the library again.
    failure: Option<Error>,
    origin: Origin,
}

impl PmixExchange {
    pub fn connect(
        library_dirs: &[PathBuf],
        rank: usize,
        size: usize,
        one_host: bool,
        deadline: Instant,
    ) -> Result<Self> {
        let library = Library::load(library_dirs).map_err(|error| {
            Error::Protocol(format!(
                "this launcher offers PMIx, but its library did not load ({error}); put libpmix on \
                 the library path, or set DIST_RENDEZVOUS to meet without it"
            ))
        })?;
        let me = call("PMIx_Init", deadline, move || library.init())?;
        let exchange =
            Self { library, me, size, one_host, round: 0, failure: None, origin: Origin::here() };
        if me.rank as usize != rank {
            return Err(Error::Protocol(format!(
                "the launcher's variables say rank {rank}, but PMIx says rank {}; if launchers are \
                 nested, choose one with DIST_LAUNCHER",
                me.rank
            )));
        }
        Ok(exchange)
    }

    fn key(&self) -> CString {
        CString::new(format!("distworld.{}", self.round)).expect("digits hold no NUL")
    }

    fn gather(&self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        let (library, me, size, key) = (self.library, self.me, self.size as u32, self.key());
        // The leading byte keeps the value from being empty.
        let mut value = [b"=", value].concat();
        call("a PMIx fence", deadline, move || {
            library.publish(&key, &mut value)?;
            library.fence(me, true)?;
            let get = |rank| Ok(library.get(me, rank, &key, false)?.into_iter().skip(1).collect());
            let values = (0..size).map(get).collect::<Result<_, Status>>()?;
            // A rank that finalizes may take its values with it, so no rank returns until all have
            // read.
            library.fence(me, false)?;
            Ok(values)
        })
    }

    /// The ranks that have published nothing in this round, if that can be told.
    fn absent(&self) -> Option<Vec<usize>> {
        let (library, me, size, key) = (self.library, self.me, self.size, self.key());
        let find_absent = move || {
            let is_absent =
                |&rank: &usize| library.get(me, rank as u32, &key, true) == Err(ERR_NOT_FOUND);
            (0..size).filter(is_absent).collect::<Vec<_>>()
        };
        let absent =
            self.one_host.then(|| run_until(with_grace(Instant::now()), find_absent))?.ok()?;
        (!absent.is_empty() && !absent.contains(&(me.rank as usize))).then_some(absent)
    }
}

fn call<T: Send + 'static>(
    what: &str,
    deadline: Instant,
    call: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T> {
    match run_until(deadline, call) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(status)) => {
            let meaning = match status {
                ERR_UNREACHABLE => "the launcher or a rank cannot be reached",
                _ => "a rank may have ended, or an earlier program in this rank used PMIx",
            };
            Err(Error::Protocol(format!(
                "{what} failed with status {status}: {meaning}; DIST_RENDEZVOUS meets without PMIx"
            )))
        }
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(Error::Timeout(format!(
            "{what}; check that each rank gets as far as joining, or raise DIST_INIT_TIMEOUT"
        ))),
        Err(error) => Err(Error::io(format!("starting {what}"), error)),
    }
}

impl Exchange for PmixExchange {
    fn rank(&self) -> usize {
        self.me.rank as usize
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.round += 1;
        self.gather(value, deadline).map_err(|error| {
            let missing = |ranks| Error::missing(ranks, self.size);
            let absent = matches!(error, Error::Timeout(_)).then(|| self.absent()).flatten();
            self.failure.insert(absent.map_or(error, missing)).clone()
        })
    }
}

impl Drop for PmixExchange {
    fn drop(&mut self) {
        if self.failure.is_none() && !self.origin.is_inherited() {
            let library = self.library;
            let _ = run_until(Instant::now() + LINGER, move || library.finalize());
        }
    }
}
