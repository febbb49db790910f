//! Turns a launcher's contract into an exchange: picks the store or the launcher's PMI, serves the
//! store if this rank should, and cleans up when the exchange is dropped.

mod claim;
mod folder;
mod generation;
mod serving;
mod slurm;

use std::path::Path;
use std::time::Instant;

use dist_env::{Contract, Endpoint, JobId, Key, Launcher, Meeting, Rendezvous};

use self::claim::Watch;
use self::folder::FolderExchange;
use self::generation::GenerationHandshake;
use self::serving::ServingExchange;
use crate::deadline::Backoff;
use crate::error::{Error, Result, Warning};
use crate::exchange::{Exchange, StoreExchange};
use crate::pmi::PmiExchange;
use crate::pmix::PmixExchange;
use crate::rejoin::{self, FirstExchange, RejoinInfo};
use crate::stores::tcp::dial::DialTarget;
use crate::stores::tcp::{Access, TcpStore};
use crate::stores::{MemoryStore, Store};

/// Meets the other ranks in the way that `contract` says.
///
/// Each call forms a new generation, which sees nothing of an earlier call or run. `key` guards a
/// store that a rank or our supervisor serves. `warn` is told, before any waiting, of what the
/// user should see; the contract's own warnings are left to the caller.
///
/// Drop the exchange on every rank as soon as it is no longer needed. That finalizes PMI and
/// removes a file store. On a rank that serves a TCP store, the drop waits up to 5 s until the
/// other ranks have dropped theirs.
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
        // An empty key counts as none. Left as `Some`, it would replace the key that the first join
        // saved for rejoining.
        key: key.filter(|key| !key.as_bytes().is_empty()).cloned(),
        deadline,
        warn: &mut warn,
    };
    let uses_pmi =
        matches!(contract.meeting, Meeting::PmiFd(_) | Meeting::PmiPort(_) | Meeting::Pmix { .. });
    if !uses_pmi && contract.size_source.is_none() {
        return joiner.via_store(&contract.meeting);
    }
    // PMI serves a process once, so later joins use what the first one saved.
    if let Some(rejoin_info) = rejoin::claim_pmi()? {
        (joiner.rank, joiner.size) = (rejoin_info.rank, rejoin_info.size);
        if !uses_pmi {
            return joiner.via_store(&contract.meeting);
        }
        joiner.key = joiner.key.or(rejoin_info.key);
        return joiner.via_store(&rejoin_info.meeting);
    }

    let Joiner { rank, size, .. } = joiner;
    let local_world = contract.local_world;
    Ok(match (&contract.meeting, &contract.size_source) {
        (Meeting::PmiFd(fd), _) => Box::new(FirstExchange::new(
            PmiExchange::inherit(*fd, rank, size, deadline)?,
            local_world,
        )),
        (Meeting::PmiPort(endpoint), _) => {
            Box::new(FirstExchange::new(PmiExchange::dial(endpoint, rank, deadline)?, local_world))
        }
        (Meeting::Pmix { library_dirs, .. }, _) => {
            let one_host = local_world == Some(size);
            let pmix = PmixExchange::connect(library_dirs, rank, size, one_host, deadline)?;
            Box::new(FirstExchange::new(pmix, local_world))
        }
        // The ranks meet in a store, but only the PMI server knows how many they are.
        (meeting, source) => {
            if let Some(endpoint) = source {
                joiner.size = PmiExchange::dial(endpoint, rank, deadline)?.size();
                let (size, meeting) = (joiner.size, meeting.clone());
                rejoin::save(RejoinInfo { rank, size, meeting, key: None });
            }
            joiner.via_store(meeting)?
        }
    })
}

/// What joining through a store needs to know, whichever store it is.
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
    /// Joins through a full store, as opposed to PMI or PMIx.
    fn via_store(&mut self, meeting: &Meeting) -> Result<Box<dyn Exchange>> {
        Ok(match meeting {
            _ if self.size == 1 => Box::new(StoreExchange::new(MemoryStore::new(), 0, 1)),
            Meeting::At(Rendezvous::File(parent)) => Box::new(self.via_folder(parent)?),
            Meeting::At(Rendezvous::Tcp(Endpoint { host, port })) => {
                let access = self.access(self.job());
                let dial = DialTarget {
                    host,
                    ports: &[*port],
                    access: &access,
                    accept_open: false,
                    server: Some(0),
                };
                self.via_rank_store(&dial, self.rank == 0)?
            }
            Meeting::Derived { host, ports, launch, serve, .. } => {
                let access = self.access(&format!("{}/{launch}", self.job()));
                let address = (self.launcher == Launcher::Slurm && !serve)
                    .then(|| slurm::node_address(host, self.deadline));
                let host = &address.flatten().unwrap_or_else(|| host.clone());
                let dial =
                    DialTarget { host, ports, access: &access, accept_open: false, server: None };
                self.via_rank_store(&dial, *serve)?
            }
            Meeting::At(Rendezvous::Store(Endpoint { host, port })) => {
                let access = self.access(self.job());
                let dial = DialTarget {
                    host,
                    ports: &[*port],
                    access: &access,
                    accept_open: true,
                    server: None,
                };
                Box::new(self.agree(dial.connect(self.deadline)?, Watch::Interrupts)?)
            }
            Meeting::AgentStore(endpoint) => {
                let store = TcpStore::connect(endpoint, &Access::open(), self.deadline)?;
                Box::new(self.agree(store, Watch::Interrupts)?)
            }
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

    fn handshake(&self) -> Result<GenerationHandshake> {
        GenerationHandshake::new(self.job(), self.rank, self.size)
    }

    fn agree(&self, mut store: TcpStore, watch: Watch<'_>) -> Result<StoreExchange<TcpStore>> {
        // The server may be PyTorch's `TCPStore`, whose constructor can block until this counter
        // has reached the world's size.
        store.add("init/", 1, self.deadline)?;
        let mut generation = self.handshake()?;
        generation.agree(&mut store, watch, self.deadline)?;
        Ok(generation.exchange(store))
    }

    /// Joins through a TCP store that one of the ranks serves: this rank, if `serve`.
    fn via_rank_store(&mut self, dial: &DialTarget<'_>, serve: bool) -> Result<Box<dyn Exchange>> {
        let deadline = self.deadline;
        if !serve {
            return Ok(Box::new(retry_while_closed(deadline, || {
                self.agree(dial.connect(deadline)?, Watch::Interrupts)
            })?));
        }
        // A twin serves as this rank would. Looking for it names no rank, so that its store does not
        // count this process among its own.
        let access = Access::job(self.job(), self.key.clone());
        let twin =
            (dial.server == Some(self.rank)).then_some(DialTarget { access: &access, ..*dial });
        let server = match (serving::serve(dial, self.size), &twin) {
            (Err(Error::PortBusy { .. }), Some(twin))
                if self.handshake()?.claim().is_served_by_twin(twin) == Some(true) =>
            {
                return Err(Error::Duplicate { rank: self.rank });
            }
            (server, _) => server?,
        };
        server.warning().map(&mut *self.warn);
        let twin = twin.as_ref().filter(|_| !server.local_addr().ip().is_loopback());
        let watch = twin.map_or(Watch::Interrupts, Watch::Serving);
        Ok(Box::new(ServingExchange::join(server, deadline, |store| self.agree(store, watch))?))
    }

    fn via_folder(&self, parent: &Path) -> Result<FolderExchange> {
        let job = self.job.map_or("job", JobId::as_str);
        retry_while_closed(self.deadline, || {
            FolderExchange::join(parent, job, self.rank, self.size, self.deadline)
        })
    }
}

/// Repeats `attempt` while it fails because the store has closed. That store may have belonged to
/// the previous join, or to a rank that is being restarted, and a new one will take its place. The
/// backoff keeps this from spinning on a store that closes every connection.
fn retry_while_closed<T>(deadline: Instant, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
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
        let result = retry_while_closed::<()>(Instant::now() + Duration::from_millis(100), || {
            attempts += 1;
            Err(Error::Closed("here".into()))
        });
        assert!(matches!(result, Err(Error::Closed(_))));
        // A slow machine makes fewer attempts, so load cannot fail this.
        assert!(attempts <= 20, "{attempts} attempts");
    }
}
