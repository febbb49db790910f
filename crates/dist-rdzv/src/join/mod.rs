//! Turns a launcher's contract into an exchange: picks the store or the launcher's PMI, serves the
//! store if this rank should, and cleans up when the exchange is dropped.

pub(crate) mod announcement;
mod claim;
mod folder;
mod generation;
mod guarded;
mod ring;
mod serving;
mod slurm;

use std::path::Path;
use std::slice::from_ref;
use std::time::Instant;

use dist_env::{Contract, Endpoint, JobId, Key, Launcher, Meeting, Rendezvous, Settings};

use self::announcement::{Announcement, RejoinInfo};
use self::claim::Watch;
use self::generation::GenerationHandshake;
use self::guarded::Guarded;
use self::ring::Place;
use self::serving::ServingExchange;
use crate::deadline::{Backoff, LONG_WAIT, with_grace};
use crate::descriptors::reserve_descriptors;
use crate::encryption::require_key;
use crate::error::{Error, Result, Warning};
use crate::exchange::{Exchange, StoreExchange};
use crate::pmi::Pmi;
use crate::pmix::Pmix;
use crate::reserved;
use crate::service::Service;
use crate::stores::tcp::dial::{DialTarget, HUNG_UP};
use crate::stores::tcp::{Access, TcpStore};
use crate::stores::{MemoryStore, Store};

/// Meets the other ranks in the way that `contract` says.
///
/// Each call forms a new generation, which sees nothing of an earlier call or run. `key` guards a
/// store that a rank or our supervisor serves. `warn` is told of what the user should see, such as
/// who is missing after a long wait; the contract's own warnings are left to the caller.
///
/// Drop the exchange on every rank as soon as it is no longer needed. That removes a file
/// store. On a rank that serves a TCP store, the drop waits up to 5 s until the
/// other ranks have dropped theirs.
///
/// # Errors
/// If the store cannot be served or reached, or refuses the key, or if some rank is absent at the
/// deadline. [`Error::culprit`] gives the rank at fault, where that is known.
pub fn join(
    contract: &Contract,
    key: Option<&Key>,
    deadline: Instant,
    warn: impl FnMut(Warning),
) -> Result<Box<dyn Exchange>> {
    let mut settings = Settings::default();
    settings.key = key.cloned();
    join_with(contract, &settings, deadline, warn)
}

/// [`join()`], with the key of `settings` and their choice of whether to encrypt. That covers a store
/// that a rank or our supervisor serves, and neither a folder nor PyTorch's store.
///
/// # Errors
/// As for [`join()`], and if it is to encrypt and has no key.
pub fn join_with(
    contract: &Contract,
    settings: &Settings,
    deadline: Instant,
    mut warn: impl FnMut(Warning),
) -> Result<Box<dyn Exchange>> {
    let (key, encrypts) = (settings.key.as_ref(), settings.encrypt == Some(true));
    // Checked first, since the secret that comes through PMI would otherwise stand in for the key.
    if encrypts && contract.world != Some(1) {
        require_key(key)?;
    }
    tracing::debug!(rank = contract.rank, meeting = ?contract.meeting, "meeting the other ranks");
    let mut joiner = Joiner {
        launcher: contract.launcher,
        ring: Place::of(contract),
        rank: contract.rank,
        size: contract.world.unwrap_or(0),
        job: contract.job_id.as_ref(),
        // An empty key counts as none. Left as `Some`, it would replace the key that the first join
        // saved for rejoining.
        key: key.filter(|key| !key.as_bytes().is_empty()).cloned(),
        encrypts,
        deadline,
        warn: &mut warn,
    };
    let uses_pmi =
        matches!(contract.meeting, Meeting::PmiFd(_) | Meeting::PmiPort(_) | Meeting::Pmix { .. });
    if !uses_pmi && contract.size_source.is_none() {
        return joiner.via_store(&contract.meeting);
    }
    // PMI serves a process once, so later joins use what the first one saved.
    if let Some(rejoin_info) = announcement::claim_pmi()? {
        (joiner.rank, joiner.size) = (rejoin_info.rank, rejoin_info.size);
        if !uses_pmi {
            return joiner.via_store(&contract.meeting);
        }
        joiner.key = joiner.key.or(rejoin_info.key);
        return joiner.via_store(&rejoin_info.meeting);
    }

    let service =
        connect(contract, contract.size_source.as_ref().unwrap_or(&contract.meeting), deadline)?;
    (joiner.rank, joiner.size) = (service.rank(), service.size());
    if uses_pmi {
        return joiner.via_announcement(service, contract.local_world);
    }
    // The ranks meet in a store, but only the launcher's service knew how many they are.
    drop(service);
    let (Joiner { rank, size, .. }, meeting) = (&joiner, contract.meeting.clone());
    announcement::save(RejoinInfo { rank: *rank, size: *size, meeting, key: None });
    joiner.via_store(&contract.meeting)
}

fn connect(contract: &Contract, server: &Meeting, deadline: Instant) -> Result<Box<dyn Service>> {
    let Contract { rank, world, .. } = *contract;
    Ok(match server {
        Meeting::PmiFd(fd) => Box::new(Pmi::inherit(*fd, rank, world.unwrap_or(0), deadline)?),
        Meeting::PmiPort(endpoint) => Box::new(Pmi::dial(endpoint, rank, deadline)?),
        Meeting::Pmix { library_dirs, .. } => {
            Box::new(Pmix::connect(library_dirs, rank, deadline)?)
        }
        other => return Err(Error::Invalid(format!("the world's size cannot come from: {other}"))),
    })
}

/// What joining through a store needs to know, whichever store it is.
struct Joiner<'a> {
    launcher: Launcher,
    ring: Option<Place<'a>>,
    rank: usize,
    size: usize,
    job: Option<&'a JobId>,
    key: Option<Key>,
    encrypts: bool,
    deadline: Instant,
    warn: &'a mut dyn FnMut(Warning),
}

impl Joiner<'_> {
    /// Joins through a store that rank 0 serves and announces through `service`.
    fn via_announcement(
        &mut self,
        mut service: Box<dyn Service>,
        local_size: Option<usize>,
    ) -> Result<Box<dyn Exchange>> {
        let Self { rank, size, deadline, .. } = *self;
        let is_one_host = service.local_size().or(local_size) == Some(size);
        let private_key = self.key.clone().filter(|_| self.encrypts);
        let serve = || Announcement::serve(is_one_host, private_key.as_ref());
        let served = (rank == 0).then(serve).transpose()?;
        let mine = served.as_ref().map(|(announcement, _)| announcement.encode());
        reserve_descriptors(served.as_ref().map_or(0, |_| size));
        let announcement =
            Announcement::decode(&service.broadcast(&mine.unwrap_or_default(), deadline)?)
                .ok_or_else(|| {
                    Error::Protocol("the launcher garbled the value of rank 0".into())
                })?;
        drop(service);
        announcement::save(announcement.rejoin_info(rank, size));

        self.job = None;
        let (hosts, ports) = (&announcement.hosts()?, &[announcement.port]);
        let access = &announcement.access(private_key.as_ref())?.for_rank(rank);
        let dial = DialTarget { server: Some(0), ..DialTarget::new(hosts, ports, access) };
        let exchange: Box<dyn Exchange> = match served {
            None => Box::new(self.agree(dial.connect(deadline)?, Watch::Interrupts)?),
            Some((_, server)) => Box::new(ServingExchange::join(server, deadline, |store| {
                self.agree(store, Watch::Interrupts)
            })?),
        };
        // The user did not choose this store's address, so the way to it is no hint of the network that
        // data should take.
        let mut exchange = Guarded::new(exchange, ());
        exchange.local_ip = None;
        Ok(Box::new(exchange))
    }

    /// Joins through a full store, as opposed to PMI or PMIx.
    fn via_store(&mut self, meeting: &Meeting) -> Result<Box<dyn Exchange>> {
        Ok(match meeting {
            _ if self.size == 1 => Box::new(StoreExchange::new(MemoryStore::new(), 0, 1)),
            Meeting::At(Rendezvous::File(parent)) => self.via_folder(parent)?,
            Meeting::At(Rendezvous::Tcp(Endpoint { host, port })) => {
                let access = self.access(self.job())?.for_rank(self.rank);
                let dial = DialTarget {
                    // Ray Train, or a program that has called `init_process_group`, already serves
                    // PyTorch's store at `MASTER_PORT`.
                    accept_open: self.launcher == Launcher::Torchrun,
                    server: Some(0),
                    relay: self
                        .ring
                        .filter(|_| (1..self.size - 1).contains(&self.rank))
                        .map(|it| it.next),
                    ..DialTarget::new(from_ref(host), from_ref(port), &access)
                };
                self.via_rank_store(&dial, self.rank == 0)?
            }
            Meeting::Derived { host, ports, launch, serve, .. } => {
                let access = self.access(&format!("{}/{launch}", self.job()))?.for_rank(self.rank);
                let address = (self.launcher == Launcher::Slurm && !serve)
                    .then(|| slurm::node_address(host, self.deadline));
                let hosts = &[address.flatten().unwrap_or_else(|| host.clone())];
                self.via_rank_store(&DialTarget::new(hosts, ports, &access), *serve)?
            }
            Meeting::At(Rendezvous::Store(Endpoint { host, port })) => {
                let access = self.access(self.job())?.for_rank(self.rank);
                let dial = DialTarget {
                    accept_open: true,
                    ..DialTarget::new(from_ref(host), from_ref(port), &access)
                };
                Box::new(self.agree(dial.connect(self.deadline)?, Watch::Interrupts)?)
            }
            Meeting::AgentStore(endpoint) => {
                let store = connect_to_agent(endpoint, self.deadline)?;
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

    fn access(&self, job: &str) -> Result<Access> {
        Access::job(job, self.key.clone()).encrypt(self.encrypts)
    }

    fn handshake(&self) -> Result<GenerationHandshake> {
        GenerationHandshake::new(self.job(), self.rank, self.size)
    }

    fn agree(&mut self, mut store: TcpStore, watch: Watch<'_>) -> Result<StoreExchange<TcpStore>> {
        // The server may be PyTorch's `TCPStore`, whose constructor can block until this counter
        // has reached the world's size.
        store.add("init/", 1, self.deadline)?;
        let mut generation = self.handshake()?;
        generation.agree(&mut store, watch, self.deadline, self.warn)?;
        Ok(generation.exchange(store))
    }

    /// Joins through a TCP store that one of the ranks serves: this rank, if `serve`.
    fn via_rank_store(&mut self, dial: &DialTarget<'_>, serve: bool) -> Result<Box<dyn Exchange>> {
        let deadline = self.deadline;
        if !serve {
            return Ok(Box::new(retry_while_closed(deadline, || {
                let store = self.await_store(dial)?;
                let relay =
                    self.ring.filter(|_| self.rank > 1).and_then(|it| it.relay_to(store.address));
                let is_relayed = store.is_relayed;
                let mut exchange =
                    Guarded::new(Box::new(self.agree(store, Watch::Interrupts)?), relay);
                exchange.is_relayed = is_relayed;
                Ok(exchange)
            })?));
        }
        // A twin serves as this rank would. Looking for it names no rank, so that its store does not
        // count this process among its own.
        let access = self.access(self.job())?;
        let twin = (dial.server == Some(self.rank)).then_some(DialTarget {
            access: &access,
            accept_open: false,
            ..*dial
        });
        let server = match (serving::serve(dial, self.size), &twin) {
            (Err(Error::PortBusy { .. }), Some(twin))
                if self.handshake()?.claim().is_served_by_twin(twin) == Some(true) =>
            {
                return Err(Error::Duplicate { rank: self.rank });
            }
            (Err(busy @ Error::PortBusy { .. }), _) if dial.accept_open => {
                let store = dial.connect(with_grace(Instant::now())).map_err(|_| busy)?;
                return Ok(Box::new(self.agree(store, Watch::Interrupts)?));
            }
            (server, _) => server?,
        };
        server.warning().map(&mut *self.warn);
        let twin = twin.as_ref().filter(|_| !server.local_addr().ip().is_loopback());
        let watch = twin.map_or(Watch::Interrupts, Watch::Serving);
        Ok(Box::new(ServingExchange::join(server, deadline, |store| self.agree(store, watch))?))
    }

    /// Connects to a store that another rank serves, and says so if that takes long.
    fn await_store(&mut self, dial: &DialTarget<'_>) -> Result<TcpStore> {
        let patience = Instant::now() + LONG_WAIT;
        match dial.connect(self.deadline.min(patience)) {
            Err(Error::NoStore { server, .. }) if patience < self.deadline => {
                let on_the_way = dial.relay.map_or(0, |_| self.rank + 1);
                let (ranks, size) = (vec![server.unwrap_or(on_the_way)], self.size);
                (self.warn)(Warning::Waiting { ranks, size, waited: LONG_WAIT });
                dial.connect(self.deadline)
            }
            result => result,
        }
    }

    fn via_folder(&mut self, parent: &Path) -> Result<Box<dyn Exchange>> {
        let job = self.job.map_or("job", JobId::as_str);
        retry_while_closed(self.deadline, || {
            folder::join(parent, job, self.rank, self.size, self.deadline, self.warn)
        })
    }
}

/// Connects to torchrun's store, which is up before any rank starts. So if it hangs up, that is because
/// it does not know a ping, or a get of an absent key.
fn connect_to_agent(endpoint: &Endpoint, deadline: Instant) -> Result<TcpStore> {
    let connect = |deadline| {
        let mut store = TcpStore::connect(endpoint, &Access::open(), deadline)?;
        store.get(reserved::CHALLENGE, deadline).map(|_| store)
    };
    match connect(deadline.min(with_grace(Instant::now()))) {
        Err(Error::NoStore { cause, .. }) if !cause.ends_with(HUNG_UP) => connect(deadline),
        Err(Error::NoStore { .. } | Error::Closed(_)) => Err(Error::Protocol(format!(
            "torchrun's store at {endpoint} hung up. distworld needs the store of PyTorch 2.13 or \
             later, with libuv, which is the default; with another, set DIST_RENDEZVOUS"
        ))),
        result => result,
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
