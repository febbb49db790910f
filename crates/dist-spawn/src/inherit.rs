//! What any child gets from this process, be it a supervisor's rank or a spawned one.

use std::ffi::OsStr;
use std::os::fd::RawFd;
use std::process::Command;

use dist_env::{JobId, Settings, is_rank_variable, var};

use crate::error::Error;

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

pub(crate) fn sets(command: &Command, name: &OsStr) -> bool {
    command.get_envs().any(|(set, _)| set == name)
}

/// The name that the job was given, or else a random one.
pub(crate) fn job_name(given: Option<&JobId>) -> Result<String, Error> {
    given.map_or_else(random_text::<6>, |id| Ok(id.to_string()))
}

/// Hexadecimal text of `BYTES` random bytes.
pub(crate) fn random_text<const BYTES: usize>() -> Result<String, Error> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| Error::io("draw random bytes")(error.into()))?;
    Ok(hex::encode(bytes))
}
