//! The root's care of its children until they have joined. Dropping it then leaves none behind.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::time::{Duration, Instant};

use dist_env::{Endpoint, Key, Rendezvous, Settings, var};
use dist_rdzv::{Access, Store, TcpServer, TcpStore};

use super::children::{Children, Reaper};
use super::{INVITATION, RELEASE, REPLY, arrival};
use crate::error::Error;
use crate::inherit::{self, job_name, random_text};
use crate::limits::MAX_LOCAL_RANKS;
use crate::process::Family;
use crate::report::fate;

/// How long the other parents wait for the root in one call.
const MOMENT: Duration = Duration::from_millis(20);
/// How long our own store gets to answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// How many children an error lists.
const NAMED: usize = 8;

pub(crate) struct Nursery<'a> {
    commands: Vec<(Command, usize)>,
    settings: &'a Settings,
    since: Instant,
    deadline: Instant,
    /// Only the root has any.
    started: Option<Started>,
}

struct Started {
    family: Family,
    reaper: Reaper,
    store: TcpStore,
    _server: TcpServer,
}

impl<'a> Nursery<'a> {
    pub fn new(commands: Vec<(Command, usize)>, settings: &'a Settings, deadline: Instant) -> Self {
        Self { commands, settings, since: Instant::now(), deadline, started: None }
    }

    pub fn into_children(self) -> Option<Children> {
        let Started { family, reaper, .. } = self.started?;
        tracing::info!(size = family.children().len(), "spawned children");
        Some(reaper.take_over(family))
    }

    fn start_all(&mut self, invitation: &[u8]) -> Result<Started, Error> {
        let counts = || self.commands.iter().map(|(_, count)| *count);
        let size = counts().fold(0, usize::saturating_add);
        if counts().any(|count| count == 0) || !(1..=MAX_LOCAL_RANKS).contains(&size) {
            let counts: Vec<_> = counts().collect();
            return Err(Error::config(format!(
                "each command needs a count of at least 1, and all together at most {MAX_LOCAL_RANKS}, \
                 but the counts are {counts:?}"
            )));
        }
        let job = job_name(self.settings.job_id.as_ref())?;
        let key = Key::new(random_text::<32>()?);
        let server =
            TcpServer::bind((Ipv4Addr::LOCALHOST, 0).into(), Access::job(&job, Some(key.clone())))?;
        let mut store = server.connect(Instant::now() + PATIENCE)?;
        store.set(INVITATION, invitation, Instant::now() + PATIENCE)?;
        let place = Endpoint::from(server.local_addr());

        let prepare = || Ok((Family::new()?, Reaper::start()?));
        let (mut family, reaper) = prepare().map_err(Error::io("prepare to start children"))?;
        let withheld = inherit::launcher_descriptors();
        for (command, count) in &mut self.commands {
            inherit::pass_on(command, self.settings);
            command
                .env(var::SPAWNED, "1")
                .env(var::JOB_ID, &job)
                .env(var::KEY, OsStr::from_bytes(key.as_bytes()))
                .env(var::RENDEZVOUS, Rendezvous::Store(place.clone()).to_string())
                .envs([var::WORLD, var::LOCAL_WORLD].map(|name| (name, size.to_string())));
            let number = |rank: usize, command: &mut Command| {
                command.envs([var::RANK, var::LOCAL_RANK].map(|name| (name, rank.to_string())));
            };
            family.spawn_copies(command, *count, &withheld, number).map_err(|cause| {
                Error::Spawn {
                    rank: family.children().len(),
                    program: command.get_program().into(),
                    cause,
                }
            })?;
        }
        // With them go our copies of the pipes that the children were given.
        self.commands.clear();
        Ok(Started { family, reaper, store, _server: server })
    }

    fn started(&mut self) -> &mut Started {
        self.started.as_mut().expect("the children are started first")
    }
}

impl dist_comm::spawning::ChildLauncher for Nursery<'_> {
    fn start(&mut self, invitation: &[u8]) -> Result<(), String> {
        self.started = Some(self.start_all(invitation).map_err(|error| error.to_string())?);
        Ok(())
    }

    fn reply(&mut self) -> Result<Option<Vec<u8>>, String> {
        let (waited, is_late) = (self.since.elapsed(), Instant::now() >= self.deadline);
        let Started { family, store, .. } = self.started();
        let exited = family.reap();
        // Children that gave up waiting for a late one are not to blame.
        if let Some(&rank) = exited.first().filter(|_| !is_late) {
            let child = &family.children()[rank];
            return Err(format!(
                "child {rank} (pid {}) {} before it had joined; a child must call init",
                child.pid(),
                fate(child.status.unwrap_or_default())
            ));
        }
        let talk =
            |store: &mut TcpStore| match store.wait(&[REPLY.to_owned()], Instant::now() + MOMENT) {
                Err(dist_rdzv::Error::Timeout(_)) => Ok(None),
                waited => waited.and_then(|()| store.get(REPLY, Instant::now() + PATIENCE)),
            };
        if !is_late {
            return talk(store).map_err(|error| error.to_string());
        }
        let keys: Vec<_> = (0..family.children().len()).map(arrival).collect();
        let arrivals =
            store.get_many(&keys, Instant::now() + PATIENCE).map_err(|error| error.to_string())?;
        let late = family
            .children()
            .iter()
            .zip(arrivals)
            .enumerate()
            .filter(|(_, (_, arrival))| arrival.is_none());
        let late: Vec<_> = late
            .take(NAMED)
            .map(|(rank, (child, _))| format!("child {rank} (pid {})", child.pid()))
            .collect();
        let late = if late.is_empty() { "the children".to_owned() } else { late.join(", ") };
        Err(format!(
            "{late} did not join in {waited:.1?}; a child must call init, within DIST_INIT_TIMEOUT"
        ))
    }

    fn release(&mut self) -> Result<(), String> {
        let released = self.started().store.set(RELEASE, b"go", Instant::now() + PATIENCE);
        released.map_err(|error| error.to_string())
    }
}
