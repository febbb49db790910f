//! The entry points that make a process a rank: `init` and its variants, `attach`, `bootstrap` and
//! `launch`.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use dist_comm::{Error, ErrorKind, Result, check_backend};
use dist_env::{Backend, Vars, var};
use dist_rdzv::Exchange;
use dist_spawn::{Config, Member, Report};

use crate::comm::Comm;
use crate::groups::{self, GroupFilter};
use crate::logs::start_logs;

/// Why a strict init fails with no launcher.
const NO_LAUNCHER_HELP: &str = "no launcher's variables are set, so there is no group to join. Each backend needs:
  any, shm, tcp (ring): `distworld run`, torchrun, mpirun, srun or mlx.launch; or by hand, MLX_RANK and \
MLX_HOSTFILE, or RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or DIST_RANK, DIST_WORLD and DIST_RENDEZVOUS
  mlx-ring: MLX_RANK and MLX_HOSTFILE
  rdma (jaccl): an RDMA device, and a launcher or MLX_RANK, MLX_IBV_DEVICES and MLX_JACCL_COORDINATOR
  nccl: a GPU, and a launcher or MLX_RANK, MLX_WORLD_SIZE, NCCL_HOST_IP and NCCL_PORT";

/// What [`bootstrap`] made of this process.
#[derive(Debug)]
#[must_use]
pub enum Role {
    /// It is a rank, and has joined its world.
    Rank(Comm),
    /// It started the ranks, and they have all ended.
    Supervisor(Report),
}

/// Joins the world that a launcher started. With no launcher, this process is a world of one.
///
/// This is [`init_backend`]`(false, Backend::Any)`: while any handle on the world lives, and it has
/// not failed or been closed, another call returns the same world.
///
/// # Errors
/// If the launcher's variables are faulty or half set, or the ranks cannot join.
pub fn init() -> Result<Comm> {
    init_backend(false, Backend::Any)
}

/// Joins the launcher's world over `backend`. With no launcher, that is an error if `strict`, and
/// otherwise a world of one.
///
/// A process has one group for each backend, which later calls return while any handle on it
/// lives. [`Backend::Any`] returns the [`default_group`], or else forms the one that `DIST_BACKEND`
/// names. A group that has failed or been closed is forgotten, so the next call forms a new one.
/// Forming is collective: every rank must ask for the same backends in the same order.
///
/// ```
/// use distworld::Backend;
///
/// let backend: Backend = "ring".parse()?;
/// assert!(distworld::is_available(backend));
/// // No launcher started this example.
/// assert!(distworld::init_backend(true, backend).is_err());
/// assert_eq!(distworld::init_backend(false, backend)?.size(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// Those of [`init`], and if the backend is not available or the ranks ask for different ones.
pub fn init_backend(strict: bool, backend: Backend) -> Result<Comm> {
    let member = groups::find_or_join(GroupFilter { backend, allows_singleton: !strict }, || {
        let (config, mut vars) = (Config::new(), Vars::from_process());
        if backend != Backend::Any {
            vars.set(var::BACKEND, backend.name());
        }
        match dist_spawn::attach(&config, &vars)? {
            None if !strict => {
                // `DIST_BACKEND=nccl` demands a GPU, but a call that is not strict only prefers one.
                if backend == Backend::Nccl && check_backend(backend).is_err() {
                    vars.set(var::BACKEND, Backend::Any.name());
                }
                Ok(Some(Member::singleton(&config, &vars)?))
            }
            member => Ok(member),
        }
    })?;
    let member = member.ok_or_else(|| Error::launch(NO_LAUNCHER_HELP))?;
    // Joining a world of one does not use the backend, so a strict call must check separately that
    // it is available.
    if strict && member.communicator.size() == 1 {
        check_backend(backend)?;
    }
    Ok(Comm::world(member))
}

/// The first group that this process formed and that still works, which is the one that [`init`]
/// returns. It never joins and never blocks, so a library can use it on one rank alone.
pub fn default_group() -> Option<Comm> {
    groups::find(GroupFilter { backend: Backend::Any, allows_singleton: true }).map(Comm::world)
}

/// Forms a group of one rank for each of `hosts`, with no launcher. It takes no setting from a
/// variable, and the group is not cached: a process may have any number of them.
///
/// A host is `HOST:PORT`, or several of those with commas between, as in a row of MLX's host file.
/// The ranks meet at the first address of rank 0; under [`Backend::MlxRing`] each listens on all of
/// its own. `config` gives the timeouts, the key and the backend.
///
/// ```no_run
/// use std::time::Duration;
/// use distworld::{Config, Key};
///
/// let config = Config::new().init_timeout(Duration::from_secs(10)).key(Key::new("secret"));
/// let world = distworld::init_with(["10.0.0.1:5000", "10.0.0.2:5000"], 1, config)?;
/// # Ok::<(), distworld::Error>(())
/// ```
///
/// # Errors
/// If an address is malformed, `rank` is not among the hosts, or the ranks cannot join.
pub fn init_with(
    hosts: impl IntoIterator<Item = impl Display>,
    rank: usize,
    config: Config,
) -> Result<Comm> {
    start_logs();
    let row = |(index, host): (usize, String)| {
        let row: Result<Vec<_>, _> = host.split(',').map(str::parse).collect();
        row.map_err(|why| {
            format!("the address of rank {index}, {:?}: {why}", format!("{host:.80}"))
        })
    };
    let hosts = hosts.into_iter().map(|host| host.to_string()).enumerate().map(row);
    let hosts = hosts.collect::<Result<_, _>>().map_err(ErrorKind::InvalidArgument)?;
    Ok(Comm::world(Arc::new(Member::from_hosts(hosts, rank, &config)?)))
}

/// Forms a group of the processes that meet through `exchange`, such as a framework's own store. It
/// takes its settings from `config` and the `DIST_*` variables, but no rank, size or address. The group
/// is not cached: a process may have any number of them.
///
/// ```
/// use distworld::Config;
/// use distworld::rendezvous::{MemoryStore, StoreExchange};
///
/// let mut exchange = StoreExchange::new(MemoryStore::new(), 0, 1);
/// assert_eq!(distworld::init_through(&mut exchange, Config::new())?.size(), 1);
/// # Ok::<(), distworld::Error>(())
/// ```
///
/// # Errors
/// If a setting is faulty, or the ranks cannot join.
pub fn init_through(exchange: &mut dyn Exchange, config: Config) -> Result<Comm> {
    start_logs();
    Ok(Comm::world(Arc::new(Member::from_exchange(exchange, &config, &Vars::from_process())?)))
}

/// Joins the world that a launcher started. If this process has joined it already, that world is
/// returned, and of `config` only the size and the backend count.
///
/// # Errors
/// Those of [`init`]; and if `config` is faulty, there is no launcher, or it started another number
/// of ranks than `config` asks for. Those are a [`LaunchError`](crate::LaunchError) inside
/// [`ErrorKind::Launch`], where `downcast_ref` finds it.
pub fn attach(config: Config) -> Result<Comm> {
    let world = try_attach(&config, || dist_spawn::attach(&config, &Vars::from_process()))?;
    world.ok_or_else(|| dist_spawn::Error::NoLauncher.into())
}

/// Makes a process with no rank the supervisor of a new world, and a rank a member of its own.
///
/// The supervisor runs this program again once per rank, with the same arguments, and returns
/// when all have ended. So whatever `main` does before this call, every process does. A world of
/// one starts no process, thread or socket, unless it asks for a service of the supervisor's, such
/// as restarts, binding or log files.
///
/// Under a launcher that starts one process on each node, such as Kubeflow, each of those is a
/// supervisor. `config` then counts one node's ranks, and all nodes' form one world.
///
/// ```no_run
/// use distworld::{Config, Role};
///
/// match distworld::bootstrap(Config::new().ranks(4))? {
///     Role::Rank(world) => world.barrier()?,
///     Role::Supervisor(report) => {
///         for exit in report.ranks() {
///             println!("rank {}: {}", exit.rank(), exit.status());
///         }
///     }
/// }
/// # Ok::<(), distworld::Error>(())
/// ```
///
/// # Errors
/// On a rank, those of [`attach`]. On the supervisor, if the ranks cannot be started; a rank that
/// fails later is in the [`Report`].
pub fn bootstrap(config: Config) -> Result<Role> {
    let mut vars = Vars::from_process();
    let join = || {
        if !dist_spawn::is_task(&config, &vars)? {
            return Ok(None);
        }
        let member = dist_spawn::attach(&config, &vars)?;
        // If there is none, the launcher has turned out to have started only this process.
        vars.set(var::LAUNCHER, "none");
        Ok(member)
    };
    if let Some(world) = try_attach(&config, join)? {
        return Ok(Role::Rank(world));
    }
    if let Some(report) = dist_spawn::supervise_self(&config, &vars)? {
        return Ok(Role::Supervisor(report));
    }
    let world = Comm::world(Arc::new(Member::singleton(&config, &vars)?));
    groups::install_for_process(&world);
    Ok(Role::Rank(world))
}

/// [`bootstrap`] for the usual `main`: runs `body` on every rank, prints what went wrong, and
/// returns the code to exit with.
///
/// ```no_run
/// use distworld::{Config, Op};
///
/// fn main() -> std::process::ExitCode {
///     distworld::launch(Config::new().ranks(4), |world| -> distworld::Result<()> {
///         let mut sum = [world.rank() as u64];
///         world.all_reduce(&mut sum, Op::Sum)?;
///         println!("rank {} has {}", world.rank(), sum[0]);
///         Ok(())
///     })
/// }
/// ```
#[must_use = "return this from `main`, or a failed job exits with 0"]
pub fn launch<E: Display>(config: Config, body: impl FnOnce(Comm) -> Result<(), E>) -> ExitCode {
    match bootstrap(config) {
        Ok(Role::Supervisor(report)) => report.conclude(),
        // Dropping the last handle makes the peers' calls fail. Holding `world` until this rank's
        // error is printed puts that error before the ones that it causes.
        Ok(Role::Rank(world)) => body(world.clone()).map_or_else(fail, |()| ExitCode::SUCCESS),
        Err(error) => fail(error),
    }
}

fn fail(error: impl Display) -> ExitCode {
    // One write, so that the lines of several ranks do not mix.
    let _ = std::io::stderr().write_all(format!("error: {error:#}\n").as_bytes());
    ExitCode::FAILURE
}

fn try_attach(
    config: &Config,
    join: impl FnOnce() -> Result<Option<Member>>,
) -> Result<Option<Comm>> {
    let backend = config.settings(&Vars::from_process())?.backend.unwrap_or_default();
    let filter = GroupFilter { backend, allows_singleton: false };
    let Some(member) = groups::find_or_join(filter, join)? else {
        return Ok(None);
    };
    member.check_size(config)?;
    Ok(Some(Comm::world(member)))
}
