//! The ways in which a process becomes a rank, and the one process-wide cache of its world.
//!
//! The cache holds no handle of its own, so the program's last drop still says goodbye.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use dist_comm::Result;
use dist_env::Vars;
use dist_spawn::{Config, Member, Report};

use crate::Comm;

static WORLD: Mutex<Weak<Member>> = Mutex::new(Weak::new());

thread_local! {
    /// The world of a test whose ranks are threads.
    static THREADS_WORLD: RefCell<Weak<Member>> = const { RefCell::new(Weak::new()) };
}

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
/// While any handle on the world lives, another call returns the same world.
pub fn init() -> Result<Comm> {
    let (config, vars) = (Config::new(), Vars::from_process());
    let world = cached_or(
        |_| true,
        || match dist_spawn::attach(&config, &vars)? {
            Some(member) => Ok(Some(member)),
            None => Ok(Some(Member::alone(&config, &vars)?)),
        },
    )?;
    Ok(Comm::world(world.expect("either way there is a member")))
}

/// Joins the world that a launcher started. It is an error if there is no launcher, or if it
/// started another number of ranks than `config` asks for.
pub fn attach(config: Config) -> Result<Comm> {
    let world = try_attach(&config, &Vars::from_process())?;
    world.ok_or_else(|| dist_spawn::Error::NoLauncher.into())
}

/// Makes a process with no rank the supervisor of a new world, and a rank a member of its own.
///
/// The supervisor runs this program again once per rank, with the same arguments, and returns
/// when all have ended. So whatever `main` does before this call, every process does. A world of
/// one starts no process, thread or socket, unless it asks for a service of the supervisor's, such
/// as restarts or log files.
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
pub fn bootstrap(config: Config) -> Result<Role> {
    let vars = Vars::from_process();
    if let Some(world) = try_attach(&config, &vars)? {
        return Ok(Role::Rank(world));
    }
    if let Some(report) = dist_spawn::supervise_self(&config, &vars)? {
        return Ok(Role::Supervisor(report));
    }
    let world = Comm::world(Arc::new(Member::alone(&config, &vars)?));
    install_for_process(&world);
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
        // The clone delays the goodbye, so that this error comes before those that it causes.
        Ok(Role::Rank(world)) => body(world.clone()).map_or_else(fail, |()| ExitCode::SUCCESS),
        Err(error) => fail(error),
    }
}

fn fail(error: impl Display) -> ExitCode {
    // One write, so that the lines of several ranks do not mix.
    let _ = std::io::stderr().write_all(format!("error: {error:#}\n").as_bytes());
    ExitCode::FAILURE
}

fn try_attach(config: &Config, vars: &Vars) -> Result<Option<Comm>> {
    let has_launcher = |member: &Member| member.launcher.is_some();
    let Some(member) = cached_or(has_launcher, || dist_spawn::attach(config, vars))? else {
        return Ok(None);
    };
    member.check_size(config)?;
    Ok(Some(Comm::world(member)))
}

/// The cached world if it `suits`, or else the one that `join` gives.
fn cached_or(
    suits: impl Fn(&Member) -> bool,
    join: impl FnOnce() -> Result<Option<Member>>,
) -> Result<Option<Arc<Member>>> {
    if let Some(member) = THREADS_WORLD.with_borrow(Weak::upgrade) {
        return Ok(Some(member));
    }
    // Held while joining, so that two threads cannot both join as this rank.
    let mut cache = WORLD.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(member) = cache.upgrade().filter(|member| suits(member)) {
        return Ok(Some(member));
    }
    Ok(join()?.map(Arc::new).inspect(|member| *cache = Arc::downgrade(member)))
}

pub(crate) fn install_for_process(world: &Comm) {
    *WORLD.lock().unwrap_or_else(PoisonError::into_inner) = world.downgrade();
}

pub(crate) fn install_for_thread(world: &Comm) {
    THREADS_WORLD.set(world.downgrade());
}
