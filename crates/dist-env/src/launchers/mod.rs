//! The readers of launchers' variables, and the checks that they share.
//!
//! A reader sees only its own launcher's variables and knows nothing of nesting, except where two
//! launchers use the same names.

mod hydra;
pub(crate) mod jaccl;
mod mlx;
mod native;
mod open_mpi;
mod pmix;
mod row;
mod slurm;
mod torchrun;

use std::ffi::OsStr;
use std::path::Path;

use crate::contract::{Contract, MAX_WORLD};
use crate::error::{Error, Result};
use crate::launcher::Launcher;
use crate::meeting::{Endpoint, Meeting, parse_host, parse_port};
use crate::settings::Settings;
use crate::var;
use crate::vars::Vars;

/// What one launcher's variables say.
pub(crate) enum ReadOutcome {
    /// None of them is set.
    Absent,
    /// Some are set, but this process is no rank, for the reason given.
    NoRank(String),
    /// Only some are set, as when a job script exports `WORLD_SIZE` and leaves the rank to srun.
    /// Detection fails with `error` unless another launcher describes a rank, in a world of the
    /// size `world` if that is given.
    Partial { error: Error, world: Option<usize> },
    /// They describe a rank.
    Rank(Box<Candidate>),
}

/// One launcher's description of this rank, before detection has chosen among the launchers.
pub(crate) struct Candidate {
    pub contract: Contract,
    /// The launcher's own way for ranks to meet. It is kept out of `contract` because an error here
    /// does not matter if the user has set a rendezvous, or the world has one rank.
    pub meeting: Result<Meeting>,
}

impl ReadOutcome {
    fn rank(contract: Contract, meeting: Result<Meeting>) -> Self {
        Self::Rank(Box::new(Candidate { contract, meeting }))
    }
}

pub(crate) fn read(launcher: Launcher, vars: &Vars, settings: &Settings) -> Result<ReadOutcome> {
    let use_pmi = settings.pmi.unwrap_or(true);
    match launcher {
        Launcher::Distworld => native::read(vars),
        Launcher::Torchrun => torchrun::read(vars),
        Launcher::Mlx => mlx::read(vars, settings.backend),
        Launcher::OpenMpi => open_mpi::read(vars, use_pmi),
        Launcher::Hydra => hydra::read(vars, use_pmi),
        Launcher::Slurm => slurm::read(vars, use_pmi),
        Launcher::Pmix => pmix::read(vars, use_pmi),
        _ => {
            launcher.row().map_or(Ok(ReadOutcome::Absent), |row| row.read(launcher, vars, use_pmi))
        }
    }
}

/// The variables that make a process one of this launcher's ranks. The first holds the rank.
pub(crate) fn variables(launcher: Launcher) -> Vec<&'static str> {
    let names = match launcher {
        Launcher::Distworld => native::VARIABLES,
        Launcher::Torchrun => torchrun::VARIABLES,
        Launcher::Mlx => mlx::VARIABLES,
        Launcher::OpenMpi => open_mpi::VARIABLES,
        Launcher::Hydra => hydra::VARIABLES,
        Launcher::Slurm => slurm::VARIABLES,
        Launcher::Pmix => pmix::VARIABLES,
        _ => return launcher.row().map_or(Vec::new(), |row| row.variables()),
    };
    names.to_vec()
}

pub(crate) fn rank_variable(launcher: Launcher) -> &'static str {
    variables(launcher)[0]
}

/// Whether some launcher uses this variable to make a process a rank.
///
/// A launcher should remove these from its children's environment, or they will look like ranks of
/// an outer job. Settings, and variables that describe a Slurm allocation or a cloud's node, are not
/// among them.
pub fn is_rank_variable(name: impl AsRef<OsStr>) -> bool {
    const PREFIXES: [&str; 7] = [
        "TORCHELASTIC_",
        "OMPI_COMM_WORLD_",
        "PMI_",
        "PMIX_",
        "SLURM_STEP",
        "PALS_RANKID",
        "PRTE_LAUNCHED",
    ];
    name.as_ref().to_str().is_some_and(|name| {
        Launcher::ALL.iter().any(|&it| !it.starts_nodes() && variables(it).contains(&name))
            || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || [var::DEVICE, var::LAUNCHER, var::SUPERVISOR_FD, var::SPAWNED].contains(&name)
    })
}

/// Reads a rank and a world size. If either is missing, the error says that the variable `because`
/// calls for it.
fn read_identity(
    launcher: Launcher,
    vars: &Vars,
    [rank_name, world_name]: [&'static str; 2],
    because: &'static str,
) -> Result<Contract> {
    let rank = vars.number(rank_name)?.ok_or_else(|| vars.missing(rank_name, because))?;
    let world = read_size(vars, world_name)?.ok_or_else(|| vars.missing(world_name, because))?;
    identity(launcher, vars, (rank_name, rank), (world_name, world))
}

fn identity(
    launcher: Launcher,
    vars: &Vars,
    (rank_name, rank): (&'static str, usize),
    (world_name, world): (&'static str, usize),
) -> Result<Contract> {
    if rank >= world {
        return Err(vars.invalid(rank_name, format!("a rank must be below {world_name}={world}")));
    }
    Ok(Contract::new(launcher, rank, Some(world)))
}

/// The contract of a rank that learns the world's size from `server` as it joins.
fn unsized_contract(
    launcher: Launcher,
    vars: &Vars,
    (rank_name, because): (&'static str, &'static str),
    server: &Meeting,
    use_pmi: bool,
) -> Result<Contract> {
    let rank = vars.number(rank_name)?.ok_or_else(|| vars.missing(rank_name, because))?;
    if rank >= MAX_WORLD {
        return Err(vars.invalid(rank_name, format!("a rank must be below {MAX_WORLD}")));
    }
    if !use_pmi {
        let reason = format!(
            "only {server} knows the world's size; to join without it, set {}, {} and {}",
            var::RANK,
            var::WORLD,
            var::RENDEZVOUS
        );
        return Err(Error::Invalid { name: var::PMI, value: "off".into(), reason });
    }
    Ok(Contract { size_source: Some(server.clone()), ..Contract::new(launcher, rank, None) })
}

fn read_size(vars: &Vars, name: &'static str) -> Result<Option<usize>> {
    check_size(vars, name, vars.number(name)?)
}

fn check_size(vars: &Vars, name: &'static str, size: Option<usize>) -> Result<Option<usize>> {
    match size {
        Some(size) if !(1..=MAX_WORLD).contains(&size) => {
            Err(vars.invalid(name, format!("expected from 1 to {MAX_WORLD} ranks")))
        }
        size => Ok(size),
    }
}

/// Reads the local rank and local world, either of which may be absent.
fn read_local(
    contract: &mut Contract,
    vars: &Vars,
    [rank_name, world_name]: [&'static str; 2],
) -> Result<()> {
    contract.local_rank = vars.number(rank_name)?;
    contract.local_world = read_size(vars, world_name)?;
    match (contract.local_rank, contract.local_world, contract.world) {
        (Some(rank), Some(local), _) if rank >= local => {
            Err(vars.invalid(rank_name, format!("a local rank must be below {world_name}={local}")))
        }
        (_, Some(local), Some(world)) if local > world => {
            Err(vars.invalid(world_name, format!("this is more than the whole world of {world}")))
        }
        _ => check_local_rank(contract, vars, rank_name),
    }
}

/// Checks the local rank against the whole world, which bounds it even if the local world is
/// unknown. A world of one is exempt, since detection resets its local rank to 0.
fn check_local_rank(contract: &Contract, vars: &Vars, name: &'static str) -> Result<()> {
    let world = contract.world.unwrap_or(MAX_WORLD);
    if world > 1 && contract.local_rank.is_some_and(|rank| rank >= world) {
        return Err(vars.invalid(name, format!("a local rank must be below the world of {world}")));
    }
    Ok(())
}

fn read_endpoint(
    vars: &Vars,
    [host_name, port_name]: [&'static str; 2],
    because: &'static str,
) -> Result<Endpoint> {
    Ok(Endpoint {
        host: vars
            .parse_with(host_name, parse_host)?
            .ok_or_else(|| vars.missing(host_name, because))?,
        port: vars
            .parse_with(port_name, parse_port)?
            .ok_or_else(|| vars.missing(port_name, because))?,
    })
}

fn pmi_fd(vars: &Vars, because: &'static str) -> Result<Meeting> {
    let fd: u32 = vars.number("PMI_FD")?.ok_or_else(|| vars.missing("PMI_FD", because))?;
    let fd = fd.try_into().map_err(|_| vars.invalid("PMI_FD", "this number is too large"))?;
    Ok(Meeting::PmiFd(fd))
}

fn pmix(vars: &Vars, because: &'static str) -> Result<Meeting> {
    if !vars.has("PMIX_NAMESPACE") {
        return Err(vars.missing("PMIX_NAMESPACE", because));
    }
    // A relocated Open MPI keeps its libpmix off the loader's path.
    let prefixes = ["PMIX_PREFIX", "OPAL_PREFIX"].into_iter().filter(|name| vars.has(name));
    let library_dirs = prefixes
        .filter_map(|name| vars.get(name))
        .flat_map(|prefix| ["lib/openmpi", "lib", "lib64"].map(|dir| Path::new(prefix).join(dir)));
    Ok(Meeting::Pmix { library_dirs: library_dirs.collect() })
}

/// PMIx, if it is offered and allowed. Otherwise ranks that share a host derive a port from the name of
/// their `launch`, or from that of their PMIx job.
fn pmix_or_one_host(
    vars: &Vars,
    contract: &Contract,
    launch: Option<&str>,
    use_pmi: bool,
    because: &'static str,
) -> Result<Meeting> {
    let namespace = vars.text("PMIX_NAMESPACE")?;
    match launch.or(namespace) {
        _ if use_pmi && namespace.is_some() => pmix(vars, because),
        Some(launch) if contract.local_world == contract.world => {
            Ok(Meeting::derived("localhost", launch, contract.rank == 0))
        }
        _ if use_pmi => pmix(vars, because),
        _ => Err(needs_rendezvous()),
    }
}

/// The error for a launcher whose ranks can meet only through PMI or PMIx, under `DIST_PMI=off`.
fn needs_rendezvous() -> Error {
    Error::Missing { name: var::RENDEZVOUS, because: var::PMI, value: "off".into() }
}
