//! The variables that make a process one of our ranks, and under the supervisor a torchrun worker too.

use std::ffi::OsStr;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use dist_env::{Settings, is_rank_variable, var};

use super::Job;
use super::venue::Venue;

/// Gives `command` the environment of one rank.
pub(super) fn set(
    command: &mut Command,
    job: &Job<'_>,
    venue: &Venue,
    local_rank: usize,
    restarts: usize,
) {
    let Job { config, settings, nodes, devices, .. } = job;
    command.envs(config.env.iter().map(|(name, value)| (name, value)));
    pass_on(command, settings);

    let rank = nodes.first_rank + local_rank;
    let numbers: [(&[&str], usize); 9] = [
        (&[var::RANK, "RANK", "ROLE_RANK"], rank),
        (&[var::WORLD, "WORLD_SIZE", "ROLE_WORLD_SIZE"], nodes.world),
        (&[var::LOCAL_RANK, "LOCAL_RANK"], local_rank),
        (&[var::LOCAL_WORLD, "LOCAL_WORLD_SIZE"], devices.len()),
        (&[var::NODE, "GROUP_RANK"], nodes.index),
        (&["GROUP_WORLD_SIZE"], nodes.count),
        (&["MASTER_PORT"], venue.master_port.into()),
        (&["TORCHELASTIC_RESTART_COUNT"], restarts),
        (&["TORCHELASTIC_MAX_RESTARTS"], config.max_restarts),
    ];
    for (names, number) in numbers {
        command.envs(names.iter().map(|name| (name, number.to_string())));
    }
    command
        .env(var::JOB_ID, &nodes.job_id)
        .env(var::RENDEZVOUS, venue.rendezvous.to_string())
        .env("MASTER_ADDR", &venue.master_host)
        .env("ROLE_NAME", "default")
        .env("TORCHELASTIC_RUN_ID", &nodes.job_id)
        // PyTorch's rank 0 serves its own store: ours wants a secret that it cannot prove.
        .env("TORCHELASTIC_USE_AGENT_STORE", "False");
    match &venue.key {
        Some(key) => command.env(var::KEY, OsStr::from_bytes(key.as_bytes())),
        None => command.env_remove(var::KEY),
    };
    command.envs(devices[local_rank].map(|device| (var::DEVICE, device.to_string())));

    if devices.len() > 1 {
        // Or each rank's maths library would start a thread for every core.
        set_default(command, "OMP_NUM_THREADS", "1");
    }
    // As torchrun has it: buffered lines would be late, or lost when a rank is ended.
    set_default(command, "PYTHONUNBUFFERED", "1");
}

/// Hides this process's own launcher from `command`, and gives it the job's settings. What the
/// command itself sets stays.
pub(crate) fn pass_on(command: &mut Command, settings: &Settings) {
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_rank_variable(name)) {
        if !sets(command, &name) {
            command.env_remove(name);
        }
    }
    // Unset, these leave the choice to the program's own config.
    let seconds = |timeout: Option<std::time::Duration>| Some(timeout?.as_secs_f64().to_string());
    let chosen = [
        (var::SEED, settings.seed.map(|seed| seed.to_string())),
        (var::BACKEND, settings.backend.map(|backend| backend.to_string())),
        (var::IFACE, settings.interface.clone()),
        (var::INIT_TIMEOUT, seconds(settings.init_timeout)),
        (var::PEER_TIMEOUT, seconds(settings.peer_timeout)),
        (var::OP_TIMEOUT, seconds(settings.op_timeout)),
    ];
    for (name, value) in chosen {
        if let Some(value) = value.filter(|_| !sets(command, name.as_ref())) {
            command.env(name, value);
        }
    }
}

/// The descriptors that this process's launcher gave it. A child that held one would keep the
/// launcher waiting.
pub(crate) fn launcher_descriptors() -> Vec<RawFd> {
    let descriptor = |name| std::env::var(name).ok()?.split(':').next()?.trim().parse().ok();
    ["PMI_FD", var::SUPERVISOR_FD].into_iter().filter_map(descriptor).filter(|&fd| fd > 2).collect()
}

fn set_default(command: &mut Command, name: &str, value: &str) {
    if std::env::var_os(name).is_none() && !sets(command, name.as_ref()) {
        command.env(name, value);
    }
}

fn sets(command: &Command, name: &OsStr) -> bool {
    command.get_envs().any(|(set, _)| set == name)
}
