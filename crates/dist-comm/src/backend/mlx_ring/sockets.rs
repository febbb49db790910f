//! The nonblocking connections to both neighbours, and what each is waited on for.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use dist_rdzv::dial::{Encryptable, is_altered};
use dist_rdzv::guest::CloseOnFork;
use rustix::event::PollFlags;

use super::layout::Side;
use crate::progress::{Interest, activity};
use crate::sys::QuietSocket;
use crate::util::is_transient;

pub(super) type Stream = CloseOnFork<TcpStream>;

/// Why a transfer cannot go on.
pub(super) enum SocketError {
    Closed(Side),
    Altered(Side),
    /// What connected is a rank that looks for its job's store.
    OtherBackend,
}

/// Which of the four streams a call needs: for each side, `IN`, `OUT`, both or neither.
#[derive(Clone, Copy)]
pub(super) struct Streams([PollFlags; 2]);

impl Streams {
    pub(super) const ALL: Self = Self([PollFlags::IN.union(PollFlags::OUT); 2]);

    pub(super) fn one(side: Side, direction: PollFlags) -> Self {
        let mut streams = [PollFlags::empty(); 2];
        streams[side as usize] = direction;
        Self(streams)
    }

    pub(super) fn overlap(self, other: Self) -> bool {
        self.0.iter().zip(other.0).any(|(ours, theirs)| ours.intersects(theirs))
    }
}

pub(super) struct Sockets {
    sides: [Vec<Socket>; 2],
    /// How many bytes have gone either way.
    pub moved: u64,
}

struct Socket {
    /// Shared with a parked thread, which keeps the descriptor open while it polls.
    stream: Encryptable<QuietSocket<Arc<Stream>>>,
    /// The directions in which a call is blocked.
    awaited: PollFlags,
    /// Whether its first bytes have been seen not to be a store client's.
    is_checked: bool,
}

impl Sockets {
    /// The streams are nonblocking. If their peers `have_proved` a key, they are no store's clients.
    pub(super) fn new(
        left: Vec<Encryptable<Stream>>,
        right: Vec<Encryptable<Stream>>,
        have_proved: bool,
    ) -> Self {
        let adopt = |stream: Encryptable<Stream>| Socket {
            stream: stream.map(|stream| QuietSocket(Arc::new(stream))),
            awaited: PollFlags::empty(),
            is_checked: have_proved,
        };
        Self { sides: [left, right].map(|side| side.into_iter().map(adopt).collect()), moved: 0 }
    }

    /// Writes a prefix of `bytes`, which is not empty; 0 means that the connection is full. The next write
    /// must begin with the bytes that were left.
    pub(super) fn write(
        &mut self,
        side: Side,
        connection: usize,
        bytes: &[u8],
    ) -> Result<usize, SocketError> {
        let result = self.sides[side as usize][connection].stream.write(bytes);
        self.account(side, connection, PollFlags::OUT, result)
    }

    /// Fills a prefix of `into`, which is not empty; 0 means that nothing has arrived.
    pub(super) fn read(
        &mut self,
        side: Side,
        connection: usize,
        into: &mut [u8],
    ) -> Result<usize, SocketError> {
        let socket = &mut self.sides[side as usize][connection];
        if !socket.is_checked {
            match is_store_client(&socket.stream.inner().0) {
                Ok(true) => return Err(SocketError::OtherBackend),
                Ok(false) => socket.is_checked = true,
                Err(error) => return self.account(side, connection, PollFlags::IN, Err(error)),
            }
        }
        let result = socket.stream.read(into);
        self.account(side, connection, PollFlags::IN, result)
    }

    fn account(
        &mut self,
        side: Side,
        connection: usize,
        direction: PollFlags,
        result: io::Result<usize>,
    ) -> Result<usize, SocketError> {
        let awaited = &mut self.sides[side as usize][connection].awaited;
        match result {
            Ok(len @ 1..) => {
                awaited.remove(direction);
                self.moved += len as u64;
                activity::mark_progress();
                Ok(len)
            }
            Err(error) if is_transient(&error) => {
                if !awaited.contains(direction) {
                    awaited.insert(direction);
                    // A thread that is parked already does not watch this descriptor, and must look again.
                    activity::mark_wakeup();
                }
                Ok(0)
            }
            Err(error) if is_altered(&error) => Err(SocketError::Altered(side)),
            _ => Err(SocketError::Closed(side)),
        }
    }

    /// A write to a closed connection succeeds at first, so a sender has to look.
    pub(super) fn check_open(&self, side: Side) -> Result<(), SocketError> {
        match self.sides[side as usize][0].stream.inner().0.peek(&mut [0]) {
            Ok(1..) => Ok(()),
            Err(error) if is_transient(&error) => Ok(()),
            _ => Err(SocketError::Closed(side)),
        }
    }

    /// The side that a call on `streams` is blocked on. A side that sends nothing is blamed
    /// before one that takes nothing.
    pub(super) fn blocked_on(&self, streams: Streams) -> Option<Side> {
        [PollFlags::IN, PollFlags::OUT].into_iter().find_map(|direction| {
            [Side::Left, Side::Right].into_iter().find(|&side| {
                let direction = direction & streams.0[side as usize];
                self.sides[side as usize].iter().any(|socket| socket.awaited.intersects(direction))
            })
        })
    }

    pub(super) fn stop_watching(&mut self, streams: Streams) {
        for (sockets, directions) in self.sides.iter_mut().zip(streams.0) {
            sockets.iter_mut().for_each(|socket| socket.awaited.remove(directions));
        }
    }

    pub(super) fn interests(&self) -> impl Iterator<Item = Interest> {
        let awaited = self.sides.iter().flatten().filter(|socket| !socket.awaited.is_empty());
        awaited.map(|socket| (Arc::clone(&socket.stream.inner().0) as _, socket.awaited))
    }
}

/// Whether the first bytes are those of a rank with another backend, which takes rank 0's address
/// for the job's store. They come in one piece, and must never be read as data.
pub(super) fn is_store_client(stream: &TcpStream) -> io::Result<bool> {
    let request = dist_rdzv::dial::handshake_request();
    let mut first = vec![0; request.len()];
    let len = stream.peek(&mut first)?;
    Ok(first[..len] == request)
}
