//! Turns settings and a launcher's contract into the options of a communicator.

use std::time::{Duration, Instant};

use dist_comm::Options;
use dist_env::{Contract, Launcher, Meeting, Rendezvous, Settings};

pub(crate) fn join_deadline(settings: &Settings) -> Instant {
    Instant::now() + settings.init_timeout.unwrap_or(Settings::DEFAULT_INIT_TIMEOUT)
}

/// The same for a launched process. Pods, and processes that are started by hand, may come minutes apart.
pub(crate) fn launch_deadline(contract: &Contract, settings: &Settings) -> Instant {
    const APART: Duration = Duration::from_secs(600);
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
