//! Tells a person where every rank of a running job is. A tool calls [`job_status`], which connects
//! to one rank's local listener. That rank runs a status query, and replies with [`describe`]'s
//! text.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::Statuses;
use crate::control::connection::encode;
use crate::control::handshake::HandshakeMessage;
use crate::sys;
use crate::types::{ErrorKind, ExitReason, LocalSocket, Member, Result};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The report must fit in a socket's buffer, since the control thread does not wait to send it.
const MAX_REPORT: usize = 64 << 10;

/// Asks the rank whose process id is `pid` where every rank of its job is.
///
/// The answer reads like `ranks 0, 1, 3 wait in all_reduce #812 at train.rs:40; rank 2 last finished
/// #811`, with a line for each communicator. It does not disturb the job. The process must run on this
/// host and belong to the same user.
///
/// # Errors
/// [`ErrorKind::InvalidArgument`] if that process is no rank; [`ErrorKind::System`] if it does not answer.
#[doc(hidden)]
pub fn job_status(pid: u32) -> Result<String> {
    let (prefix, suffix) = LocalSocket::Listener.affixes(pid);
    let mut listeners =
        sys::local_names().map_err(|cause| ErrorKind::system("list local sockets", cause))?;
    listeners.retain(|name| name.starts_with(&prefix) && name.ends_with(suffix));
    listeners.sort_unstable();
    listeners.dedup();
    if listeners.is_empty() {
        let reason = format!("process {pid} is not a rank of a world of two or more");
        return Err(ErrorKind::InvalidArgument(reason).into());
    }
    let reports = listeners.iter().map(|listener| ask(listener)).collect::<io::Result<Vec<_>>>();
    let no_reply = |cause| ErrorKind::system("ask that rank, which may be stopped", cause);
    Ok(reports.map_err(no_reply)?.join("\n"))
}

fn ask(listener: &str) -> io::Result<String> {
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.connect(&sys::local_address(listener)?)?;
    if !(sys::is_same_user(socket.as_fd()) || rustix::process::geteuid().is_root()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.write_all(&encode(&HandshakeMessage::JobStatus))?;
    let mut reply = Vec::new();
    socket.take(2 * MAX_REPORT as u64).read_to_end(&mut reply)?;
    let report = reply.get(size_of::<u32>()..).and_then(|body| postcard::from_bytes(body).ok());
    report.ok_or_else(|| io::Error::other("it gave no report"))
}

/// Puts the replies to a status query into words. `members` are those of one world, in rank order,
/// and the text names them by their ranks in that world.
pub(super) fn describe(members: &[&Member], replies: &Statuses, recent_calls: &str) -> String {
    // By communicator, the largest first, and then by what the ranks do.
    let mut states = BTreeMap::<_, BTreeMap<State, Vec<usize>>>::new();
    let mut absent = BTreeMap::<State, Vec<usize>>::new();
    for member in members {
        let Some(statuses) = replies.get(&member.id) else {
            let state = match member.exit_reason.get() {
                None => State::Past("did not answer".to_owned()),
                Some(ExitReason::Left | ExitReason::Refused(_)) => State::Past("exited".to_owned()),
                Some(_) => State::Past("failed".to_owned()),
            };
            absent.entry(state).or_default().push(member.world_rank);
            continue;
        };
        for status in statuses {
            let state = match (&status.waiting[..], &status.last_finished) {
                ([], Some(call)) => State::Past(format!("last finished {call}")),
                ([], None) => State::Past("made no collective call".to_owned()),
                (calls, _) => State::Waiting(calls.join(" and ")),
            };
            let communicator = (std::cmp::Reverse(status.size), status.context.0);
            let by_state = states.entry(communicator).or_default();
            by_state.entry(state).or_default().push(member.world_rank);
        }
    }
    let mut lines = Vec::new();
    lines.extend((!absent.is_empty()).then(|| sentence(absent)));
    for ((std::cmp::Reverse(size), _), states) in states {
        lines.push(format!("communicator of {size}: {}", sentence(states)));
    }
    lines.push(recent_calls.to_owned());
    let mut report = lines.join("\n");
    report.truncate(report.floor_char_boundary(MAX_REPORT));
    report
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Waiting(String),
    Past(String),
}

fn sentence(states: BTreeMap<State, Vec<usize>>) -> String {
    let clause = |(state, ranks): (State, Vec<usize>)| match (state, &ranks[..]) {
        (State::Waiting(call), [rank]) => format!("rank {rank} waits in {call}"),
        (State::Waiting(call), _) => format!("ranks {} wait in {call}", list(&ranks)),
        (State::Past(what), [rank]) => format!("rank {rank} {what}"),
        (State::Past(what), _) => format!("ranks {} {what}", list(&ranks)),
    };
    states.into_iter().map(clause).collect::<Vec<_>>().join("; ")
}

/// Such as `0, 1, 3, 8-63`.
fn list(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|left, right| left + 1 == *right).flat_map(|run| match run {
        [first, _, _, .., last] => vec![format!("{first}-{last}")],
        short => short.iter().map(usize::to_string).collect(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn long_runs_of_ranks_become_ranges() {
        assert_eq!(super::list(&[0, 1, 3, 8, 9, 10, 11, 20]), "0, 1, 3, 8-11, 20");
    }
}
