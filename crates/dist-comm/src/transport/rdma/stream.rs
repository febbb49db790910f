//! A stream of bytes over RDMA. Its messages are striped over the rails in turn.
//!
//! A queue pair cannot tell that its peer has gone, so the TCP connection that set the link up stays
//! open beside it. Each side writes one byte there once its rails can receive. If it shuts down
//! gracefully, it then writes how many messages it has sent, so that the peer reads them all before it
//! reports the end.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_rdzv::guest::CloseOnFork;
use rustix::event::PollFlags;
use socket2::SockRef;

use super::rail::Rail;
use crate::progress::{Interest, activity};
use crate::sys;
use crate::transport::{LinkError, Transport};

/// How often a thread that is not about to park looks at the socket and at idle rails.
const POLL_EVERY: Duration = Duration::from_millis(1);
/// How long announced messages may lag behind the closing of the socket.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Rdma {
    rails: Vec<Rail>,
    /// For each rail, the oldest send that was last seen unacknowledged, and since when.
    unacked: Vec<Option<(u64, Instant)>>,
    /// How long a send may go unacknowledged. Some devices never give up by themselves.
    ack_timeout: Duration,
    /// How many messages have been sent, and how many read in full.
    sent: u64,
    read: u64,
    /// Bytes already taken from message number `read`.
    taken: usize,
    is_write_closed: bool,
    socket: Arc<CloseOnFork<TcpStream>>,
    /// What the peer has written on the socket: its ready byte, and then its count of messages.
    from_socket: Vec<u8>,
    closed_at: Option<Instant>,
    polled_at: Instant,
}

impl Rdma {
    /// `rails` is not empty, and `socket` is nonblocking.
    pub(super) fn new(
        rails: Vec<Rail>,
        socket: Arc<CloseOnFork<TcpStream>>,
        ack_timeout: Duration,
    ) -> Self {
        Self {
            unacked: vec![None; rails.len()],
            rails,
            ack_timeout,
            sent: 0,
            read: 0,
            taken: 0,
            is_write_closed: false,
            socket,
            from_socket: Vec::new(),
            closed_at: None,
            polled_at: Instant::now(),
        }
    }

    /// Lets the peer send on the link that `socket` belongs to.
    pub(super) fn signal_ready(socket: &TcpStream) {
        write_socket(socket, &[1]);
    }

    fn rail(&mut self, message: u64) -> &mut Rail {
        let count = self.rails.len() as u64;
        &mut self.rails[(message % count) as usize]
    }

    fn read_socket(&mut self) {
        let (mut bytes, known) = ([0; 16], &mut self.from_socket);
        while self.closed_at.is_none() {
            match (&**self.socket).read(&mut bytes) {
                Ok(len @ 1..) if known.len() + len <= 9 => known.extend(&bytes[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => self.closed_at = Some(Instant::now()),
            }
            activity::mark_wakeup();
        }
    }

    /// Polls every completion queue, and fails a rail whose oldest send has waited too long.
    fn poll_rails(&mut self) {
        let now = Instant::now();
        self.polled_at = now;
        for (rail, unacked) in self.rails.iter_mut().zip(&mut self.unacked) {
            rail.poll();
            let same = |oldest| unacked.filter(|(known, _)| *known == oldest);
            *unacked = rail.unacknowledged().map(|oldest| same(oldest).unwrap_or((oldest, now)));
            if unacked.is_some_and(|(_, since)| now - since > self.ack_timeout) {
                rail.error.get_or_insert(LinkError::Rdma("nothing is acknowledged"));
            }
        }
    }

    /// Why the next message will never come, given that it has not come yet.
    fn end_of_stream(&mut self) -> Option<LinkError> {
        let error = self.rails.iter().find_map(|rail| rail.error);
        if error.is_some() {
            // Sends also fail when the peer has exited, and then its exit is the better explanation.
            self.read_socket();
        }
        let announced = self.from_socket.get(1..).and_then(|count| count.try_into().ok());
        let is_over = match (announced.map(u64::from_le_bytes), self.closed_at) {
            (Some(count), _) if self.read >= count => true,
            (Some(_), Some(closed_at)) => error.is_some() || closed_at.elapsed() > GRACE,
            (_, closed_at) => closed_at.is_some(),
        };
        if is_over { Some(LinkError::Closed) } else { error }
    }
}

impl Transport for Rdma {
    fn write(&mut self, mut head: &[u8], mut body: &[u8]) -> usize {
        if self.from_socket.is_empty() {
            self.read_socket();
        }
        if self.is_write_closed || self.from_socket.len() != 1 || self.closed_at.is_some() {
            return 0;
        }
        let total = head.len() + body.len();
        while head.len() + body.len() > 0 && self.rail(self.sent).send(&mut head, &mut body) {
            self.sent += 1;
        }
        total - head.len() - body.len()
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let taken = self.taken;
        let rail = self.rail(self.read);
        let Some(message) = rail.front() else { return self.end_of_stream().map_or(Ok(0), Err) };
        let count = into.len().min(message.len() - taken);
        into[..count].copy_from_slice(&message[taken..][..count]);
        if taken + count == message.len() {
            rail.pop();
            (self.read, self.taken) = (self.read + 1, 0);
        } else {
            self.taken += count;
        }
        Ok(count)
    }

    fn has_buffered(&self) -> bool {
        self.taken > 0
    }

    fn poll(&mut self) {
        if self.polled_at.elapsed() >= POLL_EVERY {
            self.read_socket();
            self.poll_rails();
        }
    }

    fn arm_wakeup(&mut self, _: bool, interests: &mut Vec<Interest>) {
        self.read_socket();
        interests.extend(self.rails.iter_mut().map(|rail| (rail.arm_wakeup() as _, PollFlags::IN)));
        if self.closed_at.is_none() {
            interests.push((self.socket.clone(), PollFlags::IN));
        }
        self.poll_rails();
    }

    fn on_peer_exit(&mut self) {
        self.poll();
    }

    fn shutdown_write(&mut self) {
        if !std::mem::replace(&mut self.is_write_closed, true) {
            write_socket(&self.socket, &self.sent.to_le_bytes());
        }
    }

    fn has_unacked(&self) -> bool {
        self.rails.iter().any(|rail| rail.unacknowledged().is_some())
    }

    fn close(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// The socket carries so little that it always has room. If it has closed, reading will tell.
fn write_socket(socket: &TcpStream, bytes: &[u8]) {
    let _ = SockRef::from(socket).send_with_flags(bytes, sys::NO_SIGPIPE);
}
