//! A stream of bytes over RDMA, dealt in turn to one rail for each pair of ports.
//!
//! The connection that opened the link stays beside it, since a queue pair cannot tell that its
//! peer has gone. Each side writes one byte there when its rails can receive, and, if it leaves in
//! good order, how many messages it has sent. So the end is never taken for having come early.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use socket2::SockRef;

use crate::progress::{Interest, activity};
use crate::sys;
use crate::transport::LinkError;
use crate::transport::rdma::Rail;

/// How often a caller that is not about to sleep looks beyond the messages.
const LOOK_EVERY: Duration = Duration::from_millis(1);
/// How long announced messages may lag behind the closing of the connection.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) struct Rdma {
    rails: Vec<Rail>,
    /// For each rail, the send that was last seen waiting, and since when.
    waits: Vec<Option<(u64, Instant)>>,
    /// How long a send may go unacknowledged. Some devices never give up by themselves.
    patience: Duration,
    sent: u64,
    read: u64,
    /// Bytes already taken from message number `read`.
    taken: usize,
    is_write_closed: bool,
    socket: Arc<TcpStream>,
    /// What the peer has written on the socket.
    heard: Vec<u8>,
    closed_at: Option<Instant>,
    last_look: Instant,
}

impl Rdma {
    /// `rails` is not empty, and `socket` is nonblocking.
    pub(crate) fn new(rails: Vec<Rail>, socket: Arc<TcpStream>, patience: Duration) -> Self {
        Self {
            waits: vec![None; rails.len()],
            rails,
            patience,
            sent: 0,
            read: 0,
            taken: 0,
            is_write_closed: false,
            socket,
            heard: Vec::new(),
            closed_at: None,
            last_look: Instant::now(),
        }
    }

    /// Lets the peer send on the link that `socket` belongs to.
    pub(crate) fn invite(socket: &TcpStream) {
        say(socket, &[1]);
    }

    pub(crate) fn write(&mut self, mut head: &[u8], mut body: &[u8]) -> usize {
        if self.heard.is_empty() {
            self.listen();
        }
        if self.is_write_closed || self.heard.len() != 1 || self.closed_at.is_some() {
            return 0;
        }
        let total = head.len() + body.len();
        while head.len() + body.len() > 0 && self.rail(self.sent).send(&mut head, &mut body) {
            self.sent += 1;
        }
        total - head.len() - body.len()
    }

    pub(crate) fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let taken = self.taken;
        let rail = self.rail(self.read);
        let Some(message) = rail.front() else { return self.ending().map_or(Ok(0), Err) };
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

    pub(crate) fn has_buffered(&self) -> bool {
        self.taken > 0
    }

    /// Looks at what reading and writing do not: the socket, idle rails and the time. Given the
    /// `interests` of a thread that is about to sleep, it adds what must wake it.
    pub(crate) fn look_around(&mut self, interests: Option<&mut Vec<Interest>>) {
        let now = Instant::now();
        if interests.is_none() && now - self.last_look < LOOK_EVERY {
            return;
        }
        self.last_look = now;
        self.listen();
        if let Some(interests) = interests {
            for rail in &mut self.rails {
                interests.push((rail.arm_wakeup(), PollFlags::IN));
            }
            if self.closed_at.is_none() {
                interests.push((self.socket.clone(), PollFlags::IN));
            }
        }
        for (rail, wait) in self.rails.iter_mut().zip(&mut self.waits) {
            rail.poll();
            *wait = rail
                .unacknowledged()
                .map(|oldest| wait.filter(|(known, _)| *known == oldest).unwrap_or((oldest, now)));
            if wait.is_some_and(|(_, since)| now - since > self.patience) {
                rail.fault.get_or_insert(LinkError::Rdma("nothing is acknowledged"));
            }
        }
    }

    /// Tells the peer that nothing more will come.
    pub(crate) fn stop_writing(&mut self) {
        if !std::mem::replace(&mut self.is_write_closed, true) {
            say(&self.socket, &self.sent.to_le_bytes());
        }
    }

    pub(crate) fn has_undelivered(&self) -> bool {
        self.rails.iter().any(|rail| rail.unacknowledged().is_some())
    }

    fn rail(&mut self, message: u64) -> &mut Rail {
        let count = self.rails.len() as u64;
        &mut self.rails[(message % count) as usize]
    }

    fn listen(&mut self) {
        let mut bytes = [0; 16];
        while self.closed_at.is_none() {
            match (&*self.socket).read(&mut bytes) {
                Ok(len @ 1..) if self.heard.len() + len <= 9 => self.heard.extend(&bytes[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => self.closed_at = Some(Instant::now()),
            }
            activity::news();
        }
    }

    /// Why the next message will never come, given that it has not come yet.
    fn ending(&mut self) -> Option<LinkError> {
        let fault = self.rails.iter().find_map(|rail| rail.fault);
        if fault.is_some() {
            // Sends fail when the peer has gone, and then that is the better explanation.
            self.listen();
        }
        let announced = self.heard.get(1..).and_then(|count| count.try_into().ok());
        let is_over = match (announced.map(u64::from_le_bytes), self.closed_at) {
            (Some(count), _) if self.read >= count => true,
            (Some(_), Some(closed_at)) => fault.is_some() || closed_at.elapsed() > GRACE,
            (_, closed_at) => closed_at.is_some(),
        };
        if is_over { Some(LinkError::Closed) } else { fault }
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        // A sleeper may hold the descriptor a little longer, and the peer may be waiting for this.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// The socket carries so little that it always has room. If it has closed, reading will tell.
fn say(socket: &TcpStream, bytes: &[u8]) {
    let _ = SockRef::from(socket).send_with_flags(bytes, sys::NO_SIGPIPE);
}
