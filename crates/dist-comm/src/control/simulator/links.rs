//! The simulator's stand-in for the links. It tells the agent what they would, and carries only numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::network::{Net, SocketId};
use super::{HEARTBEAT, PEER_TIMEOUT};
use crate::control::Command;
use crate::link::Report;
use crate::transport::LinkError;
use crate::types::{Member, ProcessId};

/// A message is a number and padding, which makes it more than a packet holds. Its first 8 bytes alone,
/// if they are 0, are a heartbeat.
const MESSAGE: usize = 1600;

#[derive(Default)]
pub(super) struct Links {
    links: BTreeMap<ProcessId, Link>,
    pub received: BTreeSet<(ProcessId, u64)>,
}

#[derive(Default)]
struct Link {
    generation: u32,
    socket: Option<SocketId>,
    has_ended: bool,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    last_read: Duration,
    last_written: Duration,
}

impl Links {
    pub(super) fn send(&mut self, peer: ProcessId, number: u64, commands: &mut Vec<Command>) {
        let link = self.links.entry(peer).or_default();
        if link.socket.is_none() && link.outgoing.is_empty() {
            commands.push(Command::Links(Report::Wanted(peer)));
        }
        link.outgoing.extend(number.to_le_bytes());
        link.outgoing.extend([0; MESSAGE - 8]);
    }

    /// Opens a link, or with no socket resets it.
    pub(super) fn change(
        &mut self,
        net: &mut Net,
        peer: ProcessId,
        socket: Option<SocketId>,
        now: Duration,
    ) {
        let link = self.links.entry(peer).or_default();
        if socket.is_none() {
            link.socket.inspect(|&old| net.close(old));
            *link = Link { generation: link.generation + 1, ..Link::default() };
        }
        assert!(link.socket.is_none(), "a pair has two links");
        (link.socket, link.last_read, link.last_written) = (socket, now, now);
    }

    /// Whether nothing more will come from `peer`.
    pub(super) fn is_over(&self, peer: &Member, now: Duration) -> bool {
        let is_open =
            |it: &Link| it.socket.is_some() && !it.has_ended && now - it.last_read < PEER_TIMEOUT;
        peer.has_exited() && !self.links.get(&peer.id).is_some_and(is_open)
    }

    /// Whether all that was sent to `peer` has arrived, or never will.
    pub(super) fn is_flushed(&self, net: &Net, peer: &Member) -> bool {
        let is_pending =
            |it: &Link| !it.outgoing.is_empty() || it.socket.is_some_and(|it| net.has_unacked(it));
        peer.has_exited() || !self.links.get(&peer.id).is_some_and(is_pending)
    }

    /// Returns when each open link last brought anything.
    pub(super) fn progress(
        &mut self,
        net: &mut Net,
        now: Duration,
        commands: &mut Vec<Command>,
    ) -> Vec<(ProcessId, Duration)> {
        let mut heard = Vec::new();
        for (&peer, link) in self.links.iter_mut().filter(|(_, link)| !link.has_ended) {
            let Some(socket) = link.socket else { continue };
            if link.outgoing.is_empty() && now - link.last_written >= HEARTBEAT {
                link.outgoing.extend([0; 8]);
            }
            if !link.outgoing.is_empty() {
                let _ = net.write(socket, &std::mem::take(&mut link.outgoing));
                link.last_written = now;
            }
            let mut bytes = [0; MESSAGE];
            link.has_ended = loop {
                match net.read(socket, &mut bytes) {
                    Ok(len @ 1..) => link.incoming.extend(&bytes[..len]),
                    end => break !end.is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock),
                }
                link.last_read = now;
            };
            while let Some(number) = link.incoming.first_chunk().copied().map(u64::from_le_bytes) {
                link.incoming.drain(..if number == 0 { 8 } else { MESSAGE });
                self.received.insert((peer, number));
            }
            if link.has_ended {
                net.close(socket);
                let (generation, error) = (link.generation, LinkError::Closed);
                commands.push(Command::Links(Report::Ended { peer, generation, error }));
            } else {
                heard.push((peer, link.last_read));
            }
        }
        heard
    }
}
