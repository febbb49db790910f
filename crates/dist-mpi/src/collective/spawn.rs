//! Starts processes, and makes the intercommunicator to them.
//!
//! Both sides merge at once, parents first, since that communicator has all the calls that MPI needs.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use distworld::{Comm, ErrorKind, InterComm, Op};

use crate::environment::with_job;
use crate::handle::Handle;
use crate::topology::processes;
use crate::{MpiError, Rank, check, natural};

#[track_caller]
pub(super) fn spawn(
    parents: &Handle,
    root: usize,
    commands: &[Command],
    counts: &[Rank],
) -> Result<Handle, MpiError> {
    assert!(
        commands.len() == counts.len(),
        "there are {} commands, but {} counts",
        commands.len(),
        counts.len()
    );
    let (mut copies, mut appnums) = (Vec::new(), Vec::new());
    for (appnum, (command, &count)) in (0..).zip(commands.iter().zip(counts)) {
        copies.push((copy(command)?, natural("a number of processes", count)));
        appnums.resize(appnums.len() + count as usize, appnum);
    }
    let children = match parents.comm.spawn_multiple(root, copies) {
        Err(error) if matches!(error.kind(), ErrorKind::Spawn { .. }) => {
            if parents.comm.rank() == root {
                eprintln!("distworld: {error}");
            }
            return Err(MpiError::Spawn(appnums.len() as Rank, appnums.len() as Rank));
        }
        result => check(result),
    };
    with_job(|job| job.children.extend(children.children().cloned()));
    if parents.comm.rank() != root {
        appnums = vec![0; children.remote_size()];
    }
    let (both, first_child) = (merge(&children, false, &mut appnums), children.size());
    let sides = [0..first_child, first_child..both.size()];
    Ok(Handle::with_sides(both, sides, None))
}

/// The children's side. Also gives the index of this process's command.
pub(crate) fn meet_parents(parents: &InterComm) -> (Handle, isize) {
    let mut appnums = vec![0; parents.size()];
    let (both, first_child) = (merge(parents, true, &mut appnums), parents.remote_size());
    let sides = [first_child..both.size(), 0..first_child];
    (Handle::with_sides(both, sides, None).named("MPI_COMM_PARENT"), appnums[parents.rank()])
}

/// Only the root knows each child's `appnums`, and the others pass zeros.
#[track_caller]
fn merge(inter: &InterComm, is_child: bool, appnums: &mut [isize]) -> Comm {
    let both = check(inter.merge(is_child));
    check(both.all_reduce(appnums, Op::Max));
    processes::remember(&both);
    both
}

/// A `Command` cannot be cloned.
fn copy(command: &Command) -> Result<Command, MpiError> {
    for word in std::iter::once(command.get_program()).chain(command.get_args()) {
        CString::new(word.as_bytes())?;
    }
    let mut copy = Command::new(command.get_program());
    copy.args(command.get_args());
    command.get_current_dir().map(|folder| copy.current_dir(folder));
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => copy.env(name, value),
            None => copy.env_remove(name),
        };
    }
    Ok(copy)
}
