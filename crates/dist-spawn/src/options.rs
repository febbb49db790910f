//! Turns settings and a launcher's contract into the options of a communicator.

use std::time::{Duration, Instant};

use dist_comm::Options;
use dist_env::{Contract, Launcher, Meeting, Rendezvous, Settings, var};

use crate::error::Error;

/// The default for joining, where processes may come minutes apart.
const APART: Duration = Duration::from_secs(600);

pub(crate) fn init_timeout(settings: &Settings) -> Duration {
    let usual = if is_growing(settings) { APART } else { Settings::DEFAULT_INIT_TIMEOUT };
    settings.init_timeout.unwrap_or(usual)
}

pub(crate) fn join_deadline(settings: &Settings) -> Instant {
    Instant::now() + init_timeout(settings)
}

/// The same for a launched process. Pods, and processes that are started by hand, may come far apart.
pub(crate) fn launch_deadline(contract: &Contract, settings: &Settings) -> Instant {
    let is_by_hand = matches!(contract.launcher, Launcher::Distworld | Launcher::Torchrun)
        && matches!(contract.meeting, Meeting::At(Rendezvous::Tcp(_) | Rendezvous::File(_)));
    match settings.init_timeout {
        None if is_by_hand || contract.launcher.starts_nodes() => Instant::now() + APART,
        _ => join_deadline(settings),
    }
}

pub(crate) fn options(contract: &Contract, settings: &Settings, deadline: Instant) -> Options {
    let mut options = base_options(settings, deadline);
    if let Some(cabling) = &contract.cabling {
        options = options.cabling(cabling.clone());
    }
    if let Some(id) = &contract.job_id {
        options = options.job_id(id.as_str());
    }
    options
}

/// Adds what only a job's own world takes, and not its supervisors or a framework's groups.
pub(crate) fn with_growth(options: Options, settings: &Settings) -> Options {
    let options = settings.listen.iter().cloned().fold(options, Options::listen);
    options.seed(settings.seed)
}

/// Whether the job takes newcomers, or is to join one that does.
pub(crate) fn is_growing(settings: &Settings) -> bool {
    settings.listen.is_some() || settings.join.is_some()
}

/// For a process that would otherwise make up a key for its ranks, which no other launch could know.
pub(crate) fn check_key(settings: &Settings) -> Result<(), Error> {
    if is_growing(settings) && settings.key.is_none() {
        let name = if settings.join.is_some() { var::JOIN } else { var::LISTEN };
        return Err(Error::config(format!(
            "{name} needs DIST_KEY; give the job and its newcomers the same long random one"
        )));
    }
    Ok(())
}

/// The options that follow from the settings alone, without a launcher's contract.
pub(crate) fn base_options(settings: &Settings, deadline: Instant) -> Options {
    let mut options = Options::default()
        .deadline(deadline)
        .encrypt(settings.encrypt == Some(true))
        .backend(settings.backend.unwrap_or_default())
        .peer_timeout(settings.peer_timeout.unwrap_or(Settings::DEFAULT_PEER_TIMEOUT));
    if let Some(timeout) = settings.op_timeout {
        options = options.op_timeout(timeout);
    }
    if let Some(key) = &settings.key {
        options = options.key(key.clone());
    }
    if let Some(name) = &settings.interface {
        options = options.interface(name.as_str());
    }
    if let Some(ports) = &settings.rdma_devices {
        options = options.rdma_devices(ports.clone());
    }
    if let Some(class) = settings.rdma_traffic_class {
        options = options.rdma_traffic_class(class);
    }
    if let Some(level) = settings.rdma_service_level {
        options = options.rdma_service_level(level);
    }
    if let Some(key) = settings.rdma_partition_key {
        options = options.rdma_partition_key(key);
    }
    options
}
