//! How a tool learns where every rank of a running job is. It connects to one rank's local listener, and
//! that rank runs a status query and replies with an [`Answer`].

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use struson::writer::{JsonStreamWriter, JsonWriter};

use super::view::World;
use crate::control::connection::encode;
use crate::control::handshake::HandshakeMessage;
use crate::sys;
use crate::types::{ErrorKind, LocalSocket, Result};

const TIMEOUT: Duration = Duration::from_secs(5);
/// A supervisor that is ending a job allows only for the query's own time.
const POST_MORTEM_TIMEOUT: Duration = Duration::from_millis(1500);
/// An answer must fit in a socket's buffer, since the control thread does not wait to send it.
const MAX_ANSWER: usize = 160 << 10;
const MAX_TEXT: usize = 32 << 10;

/// The rank cannot know which form the tool wants, so it gives all.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    text: String,
    post_mortem: String,
    /// A [`World`].
    pub json: String,
}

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
    Ok(Vec::from_iter(ask_all(pid, TIMEOUT)?.into_iter().map(|answer| answer.text)).join("\n"))
}

/// [`job_status`] as JSON, with all that the ranks have said.
#[doc(hidden)]
pub fn job_status_json(pid: u32) -> Result<String> {
    let worlds = Vec::from_iter(ask_all(pid, TIMEOUT)?.into_iter().map(|answer| answer.json));
    Ok(format!(r#"{{"worlds":[{}]}}"#, worlds.join(",")))
}

/// Like [`job_status`], but tells what each rank did last, and where they first differ.
#[doc(hidden)]
pub fn post_mortem(pid: u32) -> Result<String> {
    let answers = ask_all(pid, POST_MORTEM_TIMEOUT)?;
    Ok(Vec::from_iter(answers.into_iter().map(|answer| answer.post_mortem)).join("\n"))
}

/// An answer for each world that the process has joined.
fn ask_all(pid: u32, timeout: Duration) -> Result<Vec<Answer>> {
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
    let answers =
        listeners.iter().map(|listener| ask(listener, timeout)).collect::<io::Result<_>>();
    Ok(answers.map_err(|cause| ErrorKind::system("ask that rank, which may be stopped", cause))?)
}

fn ask(listener: &str, timeout: Duration) -> io::Result<Answer> {
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    socket.connect(&sys::local_address(listener)?)?;
    if !(sys::is_same_user(socket.as_fd()) || rustix::process::geteuid().is_root()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.write_all(&encode(&HandshakeMessage::JobStatus))?;
    let mut reply = Vec::new();
    socket.take(2 * MAX_ANSWER as u64).read_to_end(&mut reply)?;
    let answer = reply.get(size_of::<u32>()..).and_then(|body| postcard::from_bytes(body).ok());
    answer.ok_or_else(|| io::Error::other("it gave no report"))
}

/// What a rank sends to a tool. If that is too long, it drops the oldest calls, and then the last ranks.
pub(super) fn answer(mut world: World) -> Answer {
    let [text, post_mortem] = [world.whereabouts(), world.post_mortem()].map(|mut text| {
        text.truncate(text.floor_char_boundary(MAX_TEXT));
        text
    });
    loop {
        let mut writer = JsonStreamWriter::new(Vec::new());
        writer.serialize_value(&world).expect("it has no part that can fail");
        let json = writer.finish_document().expect("it is whole, and in memory");
        let World { ranks, communicators, is_truncated, .. } = &mut world;
        let excess = json.len().div_ceil(MAX_ANSWER - text.len() - post_mortem.len());
        if excess == 1 || ranks.len() + communicators.len() == 0 {
            return Answer { text, post_mortem, json: String::from_utf8_lossy(&json).into() };
        }
        *is_truncated = true;
        match ranks.iter().map(|rank| rank.recent.len()).max().unwrap_or(0) {
            0 if communicators.len() > ranks.len() => {
                communicators.truncate(communicators.len() / excess)
            }
            0 => ranks.truncate(ranks.len() / excess),
            most => ranks.iter_mut().for_each(|rank| {
                rank.recent.drain(..rank.recent.len().saturating_sub(most / excess));
            }),
        }
    }
}
