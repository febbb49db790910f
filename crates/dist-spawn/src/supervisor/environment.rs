//! The variables that make a process one of our ranks, and a torchrun worker too.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use dist_env::{is_rank_variable, var};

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
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_rank_variable(name)) {
        command.env_remove(name);
    }
    command.envs(config.env.iter().map(|(name, value)| (name, value)));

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

    // Unset, these leave the choice to the program's own config.
    let seconds = |timeout: Option<std::time::Duration>| Some(timeout?.as_secs_f64().to_string());
    let chosen = [
        (var::DEVICE, devices[local_rank].map(|device| device.to_string())),
        (var::SEED, settings.seed.map(|seed| seed.to_string())),
        (var::BACKEND, settings.backend.map(|backend| backend.to_string())),
        (var::IFACE, settings.iface.clone()),
        (var::INIT_TIMEOUT, seconds(settings.init_timeout)),
        (var::PEER_TIMEOUT, seconds(settings.peer_timeout)),
        (var::OP_TIMEOUT, seconds(settings.op_timeout)),
    ];
    command.envs(chosen.into_iter().filter_map(|(name, value)| Some((name, value?))));

    if devices.len() > 1 {
        // Or each rank's maths library would start a thread for every core.
        set_default(command, "OMP_NUM_THREADS", "1");
    }
    // As torchrun has it: buffered lines would be late, or lost when a rank is ended.
    set_default(command, "PYTHONUNBUFFERED", "1");
}

fn set_default(command: &mut Command, name: &str, value: &str) {
    if std::env::var_os(name).is_none() && command.get_envs().all(|(set, _)| set != name) {
        command.env(name, value);
    }
}
