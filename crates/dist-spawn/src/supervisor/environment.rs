//! Sets a rank's environment: distworld's own variables, and torchrun's too, so that a PyTorch
//! program also runs under the supervisor.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use dist_env::var;

use super::Job;
use super::job_store::JobStore;
use crate::inherit::{command_sets, set_child_environment};

/// Gives `command` the environment of one rank.
pub(super) fn set(
    command: &mut Command,
    job: &Job<'_>,
    job_store: &JobStore,
    local_rank: usize,
    restarts: usize,
) {
    let Job { config, settings, nodes, devices, .. } = job;
    command.envs(config.env.iter().map(|(name, value)| (name, value)));
    set_child_environment(command, settings);

    let rank = nodes.first_rank + local_rank;
    let numbers: [(&[&str], usize); 9] = [
        (&[var::RANK, "RANK", "ROLE_RANK"], rank),
        (&[var::WORLD, "WORLD_SIZE", "ROLE_WORLD_SIZE"], nodes.world),
        (&[var::LOCAL_RANK, "LOCAL_RANK"], local_rank),
        (&[var::LOCAL_WORLD, "LOCAL_WORLD_SIZE"], devices.len()),
        (&[var::NODE, "GROUP_RANK"], nodes.index),
        (&["GROUP_WORLD_SIZE"], nodes.count),
        (&["MASTER_PORT"], job_store.master_port.into()),
        (&["TORCHELASTIC_RESTART_COUNT"], restarts),
        (&["TORCHELASTIC_MAX_RESTARTS"], config.max_restarts),
    ];
    for (names, number) in numbers {
        command.envs(names.iter().map(|name| (name, number.to_string())));
    }
    command
        .env(var::JOB_ID, &nodes.job_id)
        .env(var::RENDEZVOUS, job_store.rendezvous.to_string())
        .env("MASTER_ADDR", &job_store.master_host)
        .env("ROLE_NAME", "default")
        .env("TORCHELASTIC_RUN_ID", &nodes.job_id)
        // Our store demands a proof of the key, which PyTorch's client cannot give. So PyTorch's
        // rank 0 is told to serve a store of its own.
        .env("TORCHELASTIC_USE_AGENT_STORE", "False");
    match &job_store.key {
        Some(key) => command.env(var::KEY, OsStr::from_bytes(key.as_bytes())),
        None => command.env_remove(var::KEY),
    };
    command.envs(devices[local_rank].map(|device| (var::DEVICE, device.to_string())));

    if devices.len() > 1 {
        // Without this, each rank's maths library would start a thread for every core.
        set_default(command, "OMP_NUM_THREADS", "1");
    }
    // Python's buffered lines would be late, or lost when a rank is ended. torchrun turns the
    // buffering off too.
    set_default(command, "PYTHONUNBUFFERED", "1");
}

fn set_default(command: &mut Command, name: &str, value: &str) {
    if std::env::var_os(name).is_none() && !command_sets(command, name.as_ref()) {
        command.env(name, value);
    }
}
