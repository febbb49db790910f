//! From a launcher's contract to an exchange: picks the store, serves it if this rank should, and
//! tidies up when the exchange is dropped.

mod folder;
mod generation;
mod hosting;
mod slurm;

use std::path::Path;
use std::time::Instant;

use dist_env::{Contract, Endpoint, JobId, Key, Launcher, Meeting, Rendezvous};

use self::folder::InFolder;
use self::hosting::Hosting;
use crate::deadline::Backoff;
use crate::error::{Error, Result, Warning};
use crate::exchange::{Exchange, StoreExchange};
use crate::pmi::PmiExchange;
use crate::pmix::PmixExchange;
use crate::rejoin::{self, FirstMeeting, Reunion};
use crate::stores::tcp::dial::Dial;
use crate::stores::tcp::{Access, TcpStore};
use crate::stores::{MemoryStore, Store};

/// Meets the other ranks in the way that `contract` says.
///
/// Each call forms a new generation, which sees nothing of an earlier call or run. `key` guards a
/// store that a rank or our supervisor serves. `warn` is told, before any waiting, of what the
/// user should see; the contract's own warnings are left to the caller.
///
/// Drop the exchange on every rank as soon as it has served. That finalizes PMI and removes a file
/// store, and a rank that serves a TCP store waits there, for up to 5 s, until the others have
/// dropped theirs.
///
/// # Errors
/// If the store cannot be served or reached, or refuses the key, or if some rank is absent at the
/// deadline. [`Error::culprit`] gives the rank at fault, where that is known.
pub fn join(
    contract: &Contract,
    key: Option<&Key>,
    deadline: Instant,
    mut warn: impl FnMut(Warning),
) -> Result<Box<dyn Exchange>> {
    tracing::debug!(rank = contract.rank, meeting = ?contract.meeting, "meeting the other ranks");
    let mut joiner = Joiner {
        launcher: contract.launcher,
        rank: contract.rank,
        size: contract.world.unwrap_or(0),
        job: contract.job_id.as_ref(),
        // An empty key is none, and must not take the place of a reunion's.
        key: key.filter(|key| !key.as_bytes().is_empty()).cloned(),
        deadline,
        warn: &mut warn,
    };
    let uses_pmi =
        matches!(contract.meeting, Meeting::PmiFd(_) | Meeting::PmiPort(_) | Meeting::Pmix { .. });
    if !uses_pmi && contract.size_source.is_none() {
        return joiner.meet(&contract.meeting);
    }
    if let Some(reunion) = rejoin::claim_pmi()? {
        (joiner.rank, joiner.size) = (reunion.rank, reunion.size);
        if !uses_pmi {
            return joiner.meet(&contract.meeting);
        }
        joiner.key = joiner.key.or(reunion.key);
        return joiner.meet(&reunion.meeting);
    }

    let Joiner { rank, size, .. } = joiner;
    let local_world = contract.local_world;
    Ok(match (&contract.meeting, &contract.size_source) {
        (Meeting::PmiFd(fd), _) => Box::new(FirstMeeting::new(
            PmiExchange::inherit(*fd, rank, size, deadline)?,
            local_world,
        )),
        (Meeting::PmiPort(endpoint), _) => {
            Box::new(FirstMeeting::new(PmiExchange::dial(endpoint, rank, deadline)?, local_world))
        }
        (Meeting::Pmix { library_dirs, .. }, _) => {
            let one_host = local_world == Some(size);
            let pmix = PmixExchange::connect(library_dirs, rank, size, one_host, deadline)?;
            Box::new(FirstMeeting::new(pmix, local_world))
        }
        (meeting, source) => {
            if let Some(endpoint) = source {
                joiner.size = PmiExchange::dial(endpoint, rank, deadline)?.size();
                let (size, meeting) = (joiner.size, meeting.clone());
                rejoin::remember(Reunion { rank, size, meeting, key: None });
            }
            joiner.meet(meeting)?
        }
    })
}

struct Joiner<'a> {
    launcher: Launcher,
    rank: usize,
    size: usize,
    job: Option<&'a JobId>,
    key: Option<Key>,
    deadline: Instant,
    warn: &'a mut dyn FnMut(Warning),
}

impl Joiner<'_> {
    /// Meets through a full store.
    fn meet(&mut self, meeting: &Meeting) -> Result<Box<dyn Exchange>> {
        Ok(match meeting {
            _ if self.size == 1 => Box::new(StoreExchange::new(MemoryStore::new(), 0, 1)),
            Meeting::At(Rendezvous::File(parent)) => Box::new(self.in_folder(parent)?),
            Meeting::At(Rendezvous::Tcp(Endpoint { host, port })) => {
                let access = self.access(self.job());
                let dial = Dial {
                    host,
                    ports: &[*port],
                    access: &access,
                    accept_open: false,
                    server: Some(0),
                };
                self.at_a_rank(&dial, self.rank == 0)?
            }
            Meeting::Derived { host, ports, launch, serve, .. } => {
                let access = self.access(&format!("{}/{launch}", self.job()));
                let address = (self.launcher == Launcher::Slurm && !serve)
                    .then(|| slurm::address_of_label(host, self.deadline));
                let host = &address.flatten().unwrap_or_else(|| host.clone());
                let dial = Dial { host, ports, access: &access, accept_open: false, server: None };
                self.at_a_rank(&dial, *serve)?
            }
            Meeting::At(Rendezvous::Store(Endpoint { host, port })) => {
                let access = self.access(self.job());
                let dial = Dial {
                    host,
                    ports: &[*port],
                    access: &access,
                    accept_open: true,
                    server: None,
                };
                Box::new(self.agree(dial.connect(self.deadline)?)?)
            }
            Meeting::AgentStore(endpoint) => Box::new(self.agree(TcpStore::connect(
                endpoint,
                &Access::open(),
                self.deadline,
            )?)?),
            other => {
                return Err(Error::Invalid(format!("{} ranks cannot meet by: {other}", self.size)));
            }
        })
    }

    fn job(&self) -> &str {
        self.job.map_or("", JobId::as_str)
    }

    fn access(&self, job: &str) -> Access {
        Access::job(job, self.key.clone()).for_rank(self.rank)
    }

    fn agree(&self, mut store: TcpStore) -> Result<StoreExchange<TcpStore>> {
        // A Python process that serves the store may block until this counts every rank.
        store.add("init/", 1, self.deadline)?;
        StoreExchange::fresh(store, self.job(), self.rank, self.size, self.deadline)
    }

    fn at_a_rank(&mut self, dial: &Dial<'_>, serve: bool) -> Result<Box<dyn Exchange>> {
        let deadline = self.deadline;
        if !serve {
            return Ok(Box::new(persist(deadline, || self.agree(dial.connect(deadline)?))?));
        }
        let server = hosting::serve(dial, self.size)?;
        server.warning().map(&mut *self.warn);
        Ok(Box::new(Hosting::meet(server, deadline, |store| self.agree(store))?))
    }

    fn in_folder(&self, parent: &Path) -> Result<InFolder> {
        let job = self.job.map_or("job", JobId::as_str);
        persist(self.deadline, || InFolder::meet(parent, job, self.rank, self.size, self.deadline))
    }
}

/// Tries again if the store goes away. It may have been that of the previous join, or of a rank
/// that is being restarted. The pause is for a store that stays, but hangs up on every request.
fn persist<T>(deadline: Instant, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut backoff = Backoff::new();
    loop {
        match attempt() {
            Err(Error::Closed(_)) if backoff.pause(deadline) => {}
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_store_that_keeps_hanging_up_is_not_redialled_flat_out() {
        let mut attempts = 0;
        let result = persist::<()>(Instant::now() + Duration::from_millis(100), || {
            attempts += 1;
            Err(Error::Closed("here".into()))
        });
        assert!(matches!(result, Err(Error::Closed(_))));
        // A slow machine only makes fewer.
        assert!(attempts <= 20, "{attempts} attempts");
    }
}
