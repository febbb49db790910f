//! A client of PMIx, which Open MPI, `prterun` and `srun --mpi=pmix` serve.
//!
//! PMIx's own timeouts behave differently under each server, and under one of them end the whole
//! step. So they are not used: each call runs on a thread that is abandoned at our deadline.

mod library;

use std::ffi::CStr;
use std::io;
use std::path::PathBuf;
use std::time::Instant;

use dist_env::Meeting;

use self::library::{Library, Proc, Status};
use crate::deadline::{LINGER, run_until, with_grace};
use crate::error::{Error, Result};
use crate::exchange::check_rank;
use crate::service::Service;

const KEY: &CStr = c"distworld";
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

pub(crate) struct Pmix {
    library: Library,
    me: Proc,
    size: usize,
    local_size: Option<usize>,
    /// A call that failed may still be running in the library, which must not be entered again.
    has_failed: bool,
}

impl Pmix {
    pub fn connect(library_dirs: &[PathBuf], rank: usize, deadline: Instant) -> Result<Self> {
        let library = Library::load(library_dirs).map_err(|error| {
            Error::Protocol(format!(
                "this launcher offers PMIx, but its library did not load ({error}); put libpmix on \
                 the library path. Under srun, or Open MPI on one host, DIST_PMI=off meets without it, \
                 and elsewhere DIST_RENDEZVOUS does, with DIST_RANK and DIST_WORLD if the launcher \
                 gives no size"
            ))
        })?;
        let (me, size, local_size) = call("PMIx_Init", deadline, move || {
            let me = library.init()?;
            let local_size = library.job_number(me, c"pmix.local.size").ok();
            Ok((me, library.job_number(me, c"pmix.job.size")?, local_size))
        })?;
        let pmix = Self { library, me, size, local_size, has_failed: false };
        if me.rank as usize != rank {
            return Err(Error::Protocol(format!(
                "the launcher's variables say rank {rank}, but PMIx says rank {}; if launchers are \
                 nested, choose one with DIST_LAUNCHER",
                me.rank
            )));
        }
        check_rank(rank, size).map(|()| pmix)
    }

    /// The ranks that have published nothing. Only a server that has them all on its host can tell.
    fn absent(&self) -> Option<Vec<usize>> {
        let (library, me, size) = (self.library, self.me, self.size);
        let find_absent = move || {
            let is_absent =
                |&rank: &usize| library.get(me, rank as u32, KEY, true) == Err(ERR_NOT_FOUND);
            (0..size).filter(is_absent).collect::<Vec<_>>()
        };
        let is_one_host = self.local_size == Some(size);
        let absent =
            is_one_host.then(|| run_until(with_grace(Instant::now()), find_absent))?.ok()?;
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

impl Service for Pmix {
    fn rank(&self) -> usize {
        self.me.rank as usize
    }

    fn size(&self) -> usize {
        self.size
    }

    fn local_size(&self) -> Option<usize> {
        self.local_size
    }

    fn broadcast(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<u8>> {
        let (library, me) = (self.library, self.me);
        // Every rank publishes, to show that it came. The leading byte keeps a value from being empty.
        let mut value = [b"=", value].concat();
        let received = call("a PMIx fence", deadline, move || {
            library.publish(KEY, &mut value)?;
            library.fence(me, true)?;
            let value = library.get(me, 0, KEY, false)?;
            // Rank 0 may take its value with it when it finalizes, so it stays until all have read.
            library.fence(me, false)?;
            Ok(value.into_iter().skip(1).collect())
        });
        self.has_failed = received.is_err();
        received.map_err(|error| {
            let absent = matches!(error, Error::Timeout(_)).then(|| self.absent()).flatten();
            absent.map_or(error, |ranks| Error::missing(ranks, self.size))
        })
    }
}

impl Drop for Pmix {
    fn drop(&mut self) {
        if !self.has_failed {
            let library = self.library;
            let _ = run_until(Instant::now() + LINGER, move || library.finalize());
        }
    }
}
