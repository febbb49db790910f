//! Tells a process that a launcher started as a rank from that rank's own children.
//!
//! A child inherits the rank's variables, and so has the same contract. It may use it while no
//! ancestor does, as when a rank is a script that runs programs in turn. While an ancestor holds the
//! world, the child would wait for peers that never come, so it is refused.
//!
//! Everything is read from `/proc`, so the rank keeps no state for this. Where that is missing, or the
//! ancestor is hidden or another user's, the child is taken for the rank.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use dist_env::{Contract, Detection, Meeting, Settings, Vars};

use crate::config::Config;
use crate::error::Error;
use crate::output::warn;

/// Process ids are reused, so a chain of parents that is read piece by piece might not end.
const MAX_ANCESTORS: usize = 64;

/// This process's contract, or `None` if it is no rank. `settings` are `config` merged with `vars`.
pub(crate) fn contract(
    config: &Config,
    vars: &Vars,
    settings: &Settings,
) -> Result<Option<Contract>, Error> {
    let Some(ours) = Contract::detect_with(vars, settings)? else { return Ok(None) };
    // A world of one waits for nobody. A descriptor's number does not tell one launch from another,
    // and PMI has its own check, since a rank's child does not inherit the descriptor.
    if matches!(ours.meeting, Meeting::Alone | Meeting::PmiFd(_)) {
        return Ok(Some(ours));
    }
    let is_same_rank = |theirs: &Contract| {
        (theirs.launcher, theirs.rank, theirs.world, &theirs.meeting, &theirs.job_id)
            == (ours.launcher, ours.rank, ours.world, &ours.meeting, &ours.job_id)
    };
    let has_our_contract = |pid| {
        let vars = environment(pid)?;
        Contract::detect_with(&vars, &config.settings(&vars).ok()?).ok()?.filter(is_same_rank)
    };
    match ancestors().find(|&pid| has_our_contract(pid).is_some() && holds_a_world(pid)) {
        None => Ok(Some(ours)),
        Some(pid) => Err(Error::Nested { rank: ours.rank, pid }),
    }
}

/// Whether a launcher started this process as one of its ranks. One that starts a process on each node
/// leaves it to that process to start the ranks.
#[doc(hidden)]
pub fn is_task(config: &Config, vars: &Vars) -> Result<bool, Error> {
    let contract = Detection::run(vars, &config.settings(vars)?)?.contract;
    Ok(contract.is_some_and(|contract| !contract.launcher.starts_nodes()))
}

/// For a process that is about to go on with no launcher: fails or warns if it seems to have peers.
pub(crate) fn check_is_alone(vars: &Vars, settings: &Settings) -> Result<(), Error> {
    Detection::run(vars, settings)?.check()?.sign.into_iter().for_each(|sign| warn(sign.error));
    Ok(())
}

/// The parent, its parent and so on. Then the leader of our process group, which under most
/// launchers is the rank, even if a shell between it and us has exited.
fn ancestors() -> impl Iterator<Item = u32> {
    let id = |pid: &str, field| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let ids = status.lines().find_map(|line| line.strip_prefix(field))?;
        ids.split_whitespace().next()?.parse::<u32>().ok().filter(|&pid| pid != 0)
    };
    let parents =
        std::iter::successors(id("self", "PPid:"), move |pid| id(&pid.to_string(), "PPid:"));
    let leader = id("self", "NSpgid:").filter(|&leader| Some(leader) != id("self", "Pid:"));
    parents.take(MAX_ANCESTORS).chain(leader)
}

/// The variables that a process was started with.
fn environment(pid: u32) -> Option<Vars> {
    let bytes = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let pairs = bytes.split(|&byte| byte == 0).filter_map(|entry| {
        let equals = entry.iter().position(|&byte| byte == b'=')?;
        Some((OsStr::from_bytes(&entry[..equals]), OsStr::from_bytes(&entry[equals + 1..])))
    });
    Some(pairs.collect())
}

/// Whether a process has a doorbell open: the local socket that dist-comm binds for each world of
/// several ranks, on every backend, and closes with that world.
fn holds_a_world(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let inode = |descriptor: fs::DirEntry| {
        let target = fs::read_link(descriptor.path()).ok()?;
        Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned())
    };
    let sockets: HashSet<String> = descriptors.filter_map(inode).collect();
    // A script has no socket, which saves reading a table that lists the whole host's.
    if sockets.is_empty() {
        return false;
    }
    let table = fs::read(format!("/proc/{pid}/net/unix")).unwrap_or_default();
    String::from_utf8_lossy(&table).lines().any(|row| {
        row.split_once(" @distworld.").is_some_and(|(fields, name)| {
            name.ends_with(".bell")
                && fields.rsplit(' ').next().is_some_and(|it| sockets.contains(it))
        })
    })
}
