//! The variables and descriptors that a child gets from this process, whether it is a supervisor's
//! rank or a child of `spawn`.

use std::ffi::OsStr;
use std::os::fd::RawFd;
use std::process::Command;

use dist_env::{JobId, Settings, is_rank_variable, var};

use crate::error::Error;

/// Removes the variables of this process's own launcher from `command`, so that the child does not
/// look like a rank of the outer job, and adds the job's settings. A variable that `command`
/// already sets or removes is left as it is.
pub(crate) fn set_child_environment(command: &mut Command, settings: &Settings) {
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_rank_variable(name)) {
        if !command_sets(command, &name) {
            command.env_remove(name);
        }
    }
    // A setting that has no value is not exported, since a variable would override the child
    // program's own config.
    let seconds = |timeout: Option<std::time::Duration>| Some(timeout?.as_secs_f64().to_string());
    let chosen = [
        (var::SEED, settings.seed.map(|seed| seed.to_string())),
        (var::BACKEND, settings.backend.map(|backend| backend.to_string())),
        (var::ENCRYPT, settings.encrypt.map(|is_on| if is_on { "on" } else { "off" }.to_owned())),
        (var::IFACE, settings.interface.clone()),
        (var::INIT_TIMEOUT, seconds(settings.init_timeout)),
        (var::PEER_TIMEOUT, seconds(settings.peer_timeout)),
        (var::OP_TIMEOUT, seconds(settings.op_timeout)),
    ];
    for (name, value) in chosen {
        if let Some(value) = value.filter(|_| !command_sets(command, name.as_ref())) {
            command.env(name, value);
        }
    }
}

/// The descriptors that this process's launcher gave it. Children must not inherit them: the
/// launcher waits until every copy is closed.
pub(crate) fn launcher_descriptors() -> Vec<RawFd> {
    let descriptor = |name| std::env::var(name).ok()?.split(':').next()?.trim().parse().ok();
    ["PMI_FD", var::SUPERVISOR_FD].into_iter().filter_map(descriptor).filter(|&fd| fd > 2).collect()
}

/// Whether `command` explicitly sets or removes the variable `name`.
pub(crate) fn command_sets(command: &Command, name: &OsStr) -> bool {
    command.get_envs().any(|(set, _)| set == name)
}

/// Begins the random name of a job that is only there to join another.
pub(crate) const UNNAMED: &str = "newcomers-";

/// The name that the job was given, or else a random one.
pub(crate) fn job_name(given: Option<&JobId>) -> Result<String, Error> {
    given.map_or_else(random_hex::<6>, |id| Ok(id.to_string()))
}

/// Hexadecimal text of `BYTES` random bytes.
pub(crate) fn random_hex<const BYTES: usize>() -> Result<String, Error> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| Error::io("draw random bytes")(error.into()))?;
    Ok(hex::encode(bytes))
}
