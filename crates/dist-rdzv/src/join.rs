//! From a launcher's contract to an exchange: picks the store, serves it if this rank should, and
//! tidies up when the exchange is dropped.

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use dist_env::{Contract, Endpoint, JobId, Key, Launcher, Meeting, Rendezvous};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::generation::Generation;
use crate::pmi::PmiExchange;
use crate::pmix::PmixExchange;
use crate::reunion::{self, FirstMeeting, Reunion};
use crate::slurm;
use crate::tcp::dial::Dial;
use crate::{
    Access, Error, Exchange, FileStore, MemoryStore, PrefixStore, Result, Store, StoreExchange,
    TcpServer, TcpStore, Warning,
};

/// The longest that dropping an exchange waits for others to finish with it.
pub(crate) const LINGER: Duration = Duration::from_secs(5);
/// The same once the deadline has passed, when they only need to learn why.
const LINGER_AFTER_DEADLINE: Duration = Duration::from_secs(1);

/// Meets the other ranks in the way that `contract` says.
///
/// Each call forms a new generation, which sees nothing of an earlier call or run. `key` guards a
/// store that a rank or our supervisor serves. `warn` is told, before any waiting, of what the
/// user should see; the contract's own warnings are left to the caller.
///
/// Drop the exchange on every rank as soon as it has served. That finalizes PMI and removes a file
/// store, and a rank that serves a TCP store waits there, for up to 5 s, until the others have
/// dropped theirs.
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
        key: key.cloned(),
        deadline,
        warn: &mut warn,
    };
    let uses_pmi =
        matches!(contract.meeting, Meeting::PmiFd(_) | Meeting::PmiPort(_) | Meeting::Pmix { .. });
    if !uses_pmi && contract.size_source.is_none() {
        return joiner.meet(&contract.meeting);
    }
    if let Some(reunion) = reunion::claim_pmi()? {
        (joiner.rank, joiner.size) = (reunion.rank, reunion.size);
        if !uses_pmi {
            return joiner.meet(&contract.meeting);
        }
        joiner.key.get_or_insert(reunion.key);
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
                let (size, key) = (joiner.size, Key::new(""));
                reunion::remember(Reunion { rank, size, meeting: meeting.clone(), key });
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
            Meeting::Derived { host, ports, launch, serve } => {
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

    fn agree(&self, mut store: TcpStore) -> Result<StoreExchange<PrefixStore<TcpStore>>> {
        // A Python process that serves the store may block until this counts every rank.
        store.add("init/", 1, self.deadline)?;
        StoreExchange::fresh(store, self.job(), self.rank, self.size, self.deadline)
    }

    /// Tries again if the store goes away. It may have been that of the previous join, or of a rank
    /// that is being restarted.
    fn persist<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(Error::Closed(_)) if Instant::now() < self.deadline => {}
                result => return result,
            }
        }
    }

    fn at_a_rank(&mut self, dial: &Dial<'_>, serve: bool) -> Result<Box<dyn Exchange>> {
        if !serve {
            return Ok(Box::new(self.persist(|| self.agree(dial.connect(self.deadline)?))?));
        }
        allow_descriptors(self.size);
        let server = serve_on_first_free(dial)?;
        server.warning().map(&mut *self.warn);
        let store = server.connect(self.deadline)?;
        let host = Host { server: Some(server), deadline: self.deadline };
        Ok(Box::new(Hosting { exchange: self.agree(store)?, host }))
    }

    fn in_folder(&self, parent: &Path) -> Result<InFolder> {
        let unnamed = "job".parse().expect("this is a valid id");
        self.persist(|| {
            let store = FileStore::open(parent, self.job.unwrap_or(&unnamed))?;
            let generation = Generation::new("", self.rank, self.size)?;
            let mut tenant = Tenant { store, generation, agreed: false };
            tenant.generation.agree(&mut tenant.store, self.deadline)?;
            tenant.agreed = true;
            Ok(InFolder {
                exchange: tenant.generation.exchange(tenant.store.clone()),
                _tenant: tenant,
            })
        })
    }
}

fn serve_on_first_free(dial: &Dial<'_>) -> Result<TcpServer> {
    let mut busy = Vec::new();
    for &port in dial.ports {
        match TcpServer::serve(&Endpoint { host: dial.host.into(), port }, dial.access.clone()) {
            Err(Error::PortBusy { address }) => busy.push(address),
            result => return result,
        }
    }
    Err(Error::PortBusy { address: busy.join(", ") })
}

/// Raises the soft limit on descriptors if it is too low for a connection from every rank.
fn allow_descriptors(ranks: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let needed = ranks as u64 + 256;
    if current.is_some_and(|current| current < needed) {
        let current = Some(needed.min(maximum.unwrap_or(needed)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

/// Keeps a rank's server up until the others have had their last replies.
struct Host {
    server: Option<TcpServer>,
    deadline: Instant,
}

impl Drop for Host {
    fn drop(&mut self) {
        let linger = crate::deadline::time_left(self.deadline).clamp(LINGER_AFTER_DEADLINE, LINGER);
        if let Some(server) = self.server.take() {
            server.finish(linger);
        }
    }
}

/// The exchange of the rank that serves. Its own connection is first, so it closes first.
struct Hosting {
    exchange: StoreExchange<PrefixStore<TcpStore>>,
    host: Host,
}

impl Exchange for Hosting {
    fn rank(&self) -> usize {
        self.exchange.rank()
    }

    fn size(&self) -> usize {
        self.exchange.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.host.deadline = deadline;
        self.exchange.all_gather(value, deadline)
    }

    /// This rank reaches its own store over loopback, which is of no use to other hosts.
    fn local_ip(&self) -> Option<IpAddr> {
        self.host.server.as_ref().and_then(TcpServer::reached_at).or(self.exchange.local_ip())
    }
}

/// A rank's stay in a folder. The last one to leave removes it.
struct Tenant {
    store: FileStore,
    generation: Generation,
    agreed: bool,
}

impl Drop for Tenant {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        if let Ok(true) = self.generation.leave(&mut self.store, self.agreed, deadline)
            && let Err(error) = self.store.clone().remove()
        {
            tracing::debug!(%error, "the file store was not removed");
        }
    }
}

struct InFolder {
    exchange: StoreExchange<PrefixStore<FileStore>>,
    _tenant: Tenant,
}

impl Exchange for InFolder {
    fn rank(&self) -> usize {
        self.exchange.rank()
    }

    fn size(&self) -> usize {
        self.exchange.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.exchange.all_gather(value, deadline)
    }
}
