//! The root's side of a spawn, until the children have joined: serves their store, starts them, and
//! watches for one that exits or stalls.
//!
//! Dropping [`PendingChildren`] kills the children, so a spawn that fails leaves none behind.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::time::{Duration, Instant};

use dist_env::{Endpoint, Key, Rendezvous, Settings, var};
use dist_rdzv::{Access, Store, TcpServer, TcpStore};

use super::children::{Children, Reaper};
use super::{RELEASE_KEY, REPLY_KEY, SPAWN_INFO_KEY, arrival_key};
use crate::error::Error;
use crate::inherit::{self, job_name, random_hex};
use crate::limits::MAX_LOCAL_RANKS;
use crate::process::ProcessTree;
use crate::report::describe_exit;

/// How long the root waits for the children's reply in one poll. The other parents are blocked in a
/// collective meanwhile, so this must be short.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long our own store gets to answer.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many children an error lists.
const MAX_LISTED: usize = 8;

pub(crate) struct PendingChildren<'a> {
    commands: Vec<(Command, usize)>,
    settings: &'a Settings,
    since: Instant,
    deadline: Instant,
    /// `None` until the children are started, and always on the parents that are not the root.
    started: Option<Started>,
}

struct Started {
    tree: ProcessTree,
    reaper: Reaper,
    store: TcpStore,
    _server: TcpServer,
}

impl<'a> PendingChildren<'a> {
    pub fn new(commands: Vec<(Command, usize)>, settings: &'a Settings, deadline: Instant) -> Self {
        Self { commands, settings, since: Instant::now(), deadline, started: None }
    }

    pub fn into_children(self) -> Option<Children> {
        let Started { tree, reaper, .. } = self.started?;
        tracing::info!(size = tree.children().len(), "spawned children");
        Some(reaper.adopt(tree))
    }

    fn start_all(&mut self, spawn_info: &[u8]) -> Result<Started, Error> {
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
        let key = Key::new(random_hex::<32>()?);
        let access =
            Access::job(&job, Some(key.clone())).encrypt(self.settings.encrypt == Some(true))?;
        let server = TcpServer::bind((Ipv4Addr::LOCALHOST, 0).into(), access)?;
        let mut store = server.connect(Instant::now() + STORE_TIMEOUT)?;
        store.set(SPAWN_INFO_KEY, spawn_info, Instant::now() + STORE_TIMEOUT)?;
        let endpoint = Endpoint::from(server.local_addr());

        let prepare = || Ok((ProcessTree::new()?, Reaper::start()?));
        let (mut tree, reaper) = prepare().map_err(Error::io("prepare to start children"))?;
        let withheld = inherit::launcher_descriptors();
        for (command, count) in &mut self.commands {
            inherit::set_child_environment(command, self.settings);
            // Children come in through their parents, and their key is not the job's.
            command
                .env_remove(var::JOIN)
                .env_remove(var::LISTEN)
                .env(var::SPAWNED, "1")
                .env(var::JOB_ID, &job)
                .env(var::KEY, OsStr::from_bytes(key.as_bytes()))
                .env(var::RENDEZVOUS, Rendezvous::Store(endpoint.clone()).to_string())
                .envs([var::WORLD, var::LOCAL_WORLD].map(|name| (name, size.to_string())));
            let number = |rank: usize, command: &mut Command| {
                command.envs([var::RANK, var::LOCAL_RANK].map(|name| (name, rank.to_string())));
            };
            tree.spawn_copies(command, *count, &withheld, number).map_err(|cause| {
                Error::Spawn {
                    rank: tree.children().len(),
                    program: command.get_program().into(),
                    cause,
                }
            })?;
        }
        // A command holds our copies of the pipes that were given to its children. Drop the
        // commands, so that those pipes close when the children exit.
        self.commands.clear();
        Ok(Started { tree, reaper, store, _server: server })
    }

    fn started(&mut self) -> &mut Started {
        self.started.as_mut().expect("the children are started first")
    }
}

impl dist_comm::spawning::ChildLauncher for PendingChildren<'_> {
    fn start(&mut self, spawn_info: &[u8]) -> Result<(), String> {
        self.started = Some(self.start_all(spawn_info).map_err(|error| error.to_string())?);
        Ok(())
    }

    fn reply(&mut self) -> Result<Option<Vec<u8>>, String> {
        let (waited, is_late) = (self.since.elapsed(), Instant::now() >= self.deadline);
        let Started { tree, store, .. } = self.started();
        let exited = tree.reap();
        // After the deadline, a child may have exited only because it timed out waiting for a late
        // one. So an exit is reported as the cause only before the deadline.
        if let Some(&rank) = exited.first().filter(|_| !is_late) {
            let child = &tree.children()[rank];
            return Err(format!(
                "child {rank} (pid {}) {} before it had joined; a child must call init",
                child.pid(),
                describe_exit(child.status.unwrap_or_default())
            ));
        }
        if !is_late {
            let reply = match store.wait(&[REPLY_KEY.to_owned()], Instant::now() + POLL_INTERVAL) {
                Err(dist_rdzv::Error::Timeout(_)) => Ok(None),
                waited => {
                    waited.and_then(|()| store.get(REPLY_KEY, Instant::now() + STORE_TIMEOUT))
                }
            };
            return reply.map_err(|error| error.to_string());
        }
        let keys: Vec<_> = (0..tree.children().len()).map(arrival_key).collect();
        let arrivals = store
            .get_many(&keys, Instant::now() + STORE_TIMEOUT)
            .map_err(|error| error.to_string())?;
        let late = tree
            .children()
            .iter()
            .zip(arrivals)
            .enumerate()
            .filter(|(_, (_, arrival))| arrival.is_none());
        let late: Vec<_> = late
            .take(MAX_LISTED)
            .map(|(rank, (child, _))| format!("child {rank} (pid {})", child.pid()))
            .collect();
        let late = if late.is_empty() { "the children".to_owned() } else { late.join(", ") };
        Err(format!(
            "{late} did not join in {waited:.1?}; a child must call init, within DIST_INIT_TIMEOUT"
        ))
    }

    fn release(&mut self) -> Result<(), String> {
        let released = self.started().store.set(RELEASE_KEY, b"go", Instant::now() + STORE_TIMEOUT);
        released.map_err(|error| error.to_string())
    }
}
