//! What a launcher and its nodes say to each other. A node begins with a line of text, its *greeting*.
//! After that each frame is its length and then its value.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wait;

/// Each side writes at least so often.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(250);
/// The greeting is this and then [`VERSION`].
pub(super) const GREETING: &str = "distworld node ";
/// The last number rises with any change to the frames, or to the records that nodes exchange.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/2");
/// The most bytes of input or output in one frame.
pub(super) const CHUNK: usize = 64 << 10;
/// Far above what a system allows a command's arguments and variables.
const MAX_FRAME: usize = 64 << 20;

/// What one host is to run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    /// The arguments of the user's `distworld`, which the node parses again.
    pub args: Vec<OsString>,
    /// The number of ranks, unless those arguments give it.
    pub slots: usize,
    /// Variables for the supervisor and its ranks.
    pub env: Vec<(OsString, OsString)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToNode {
    /// The node ends once the launcher has been silent for its `patience`.
    Start {
        request: Request,
        folder: OsString,
        key: Vec<u8>,
        nodes: usize,
        index: usize,
        patience: Duration,
    },
    Heartbeat,
    /// Every node's value of [`ToLauncher::Gather`].
    Gathered(Vec<Vec<u8>>),
    Signal(i32),
    /// Rank 0's input. An empty one is its end.
    Input(Vec<u8>),
    /// The launcher can no longer write this stream: 0 is stdout, and 1 stderr.
    Close(usize),
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToLauncher {
    Heartbeat,
    Gather(Vec<u8>),
    /// Input comes only when it is asked for, so that signals never queue behind what rank 0 does not read.
    WantsInput,
    Output(usize, Vec<u8>),
    Ended(Ending),
}

/// How a node ended. Of several, the launcher reports the first kind in this list.
#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ending {
    /// The job ran. Every node that was left has the same `code`, and the same `report` to print.
    Concluded { code: u8, report: Option<String>, may_lose_nodes: bool },
    /// This node could not do its part.
    Failed(String),
    /// The launcher lost this node.
    Lost(String),
    /// This node lost the others, or the one with this index.
    Abandoned(String, Option<usize>),
}

pub(super) fn write(mut to: impl Write, frame: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(frame).map_err(io::Error::other)?;
    to.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())
}

pub(super) fn read<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_FRAME {
        return Err(io::Error::other("something else wrote to the connection"));
    }
    let mut body = vec![0; length];
    from.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

/// Fails a read that gets nothing within `limit`.
pub(super) struct Patient<S> {
    pub stream: S,
    pub limit: Option<Duration>,
}

impl<S: Read + AsFd> Read for Patient<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let deadline = self.limit.map(|limit| Instant::now() + limit);
        while !wait::readable([self.stream.as_fd()], deadline)[0] {
            if let Some(limit) = self.limit.filter(|_| Some(Instant::now()) >= deadline) {
                let why = format!("it has been silent for {limit:?}");
                return Err(io::Error::new(io::ErrorKind::TimedOut, why));
            }
        }
        self.stream.read(buffer)
    }
}
