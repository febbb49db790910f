//! Connects queue pairs, by exchanging their addresses over an authenticated TCP connection.
//!
//! Each link is set up on a short-lived thread, because that must go on while the rank computes, and
//! verbs may block for longer than the control thread can. The transport is handed to its owner before
//! the peer is allowed to send on it, so word of the peer's exit cannot arrive ahead of its data.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use dist_rdzv::guest::spawn_thread;

use super::fabric::MAX_RAILS;
use super::queue::{QpAddress, QueuePair};
use super::rail::Rail;
use super::stream::Rdma;
use crate::transport::selection::uses_rdma;
use crate::transport::tcp::Tcp;
use crate::transport::{Connected, Connector, LocalEnd};
use crate::types::{ErrorKind, Member};
use crate::util::is_transient;

/// Addresses travel padded to this length.
const RECORD: usize = 64 * MAX_RAILS;

pub(crate) struct RdmaConnector;

impl Connector for RdmaConnector {
    fn reaches(&self, local: &LocalEnd, peer: &Member) -> bool {
        uses_rdma(&local.me, peer)
    }

    fn open(&self, local: &Arc<LocalEnd>, connected: Connected) -> io::Result<()> {
        let local = Arc::clone(local);
        spawn_thread("dist-pairing", move || set_up(&local, connected)).map(drop)
    }
}

fn set_up(local: &LocalEnd, Connected { peer, socket, .. }: Connected) {
    let socket = socket.into_inner();
    let rails = connect_rails(local, &peer, &socket).unwrap_or_else(|why| {
        let cause = io::Error::other(format!("{why} (the link was to rank {})", peer.world_rank));
        local.owner.break_down(ErrorKind::system("set up an RDMA link", cause));
        Vec::new()
    });
    if rails.is_empty() {
        // A transport that is closed already ends the link in the usual way.
        let _ = (socket.shutdown(Shutdown::Both), socket.set_nonblocking(true));
        return local.owner.add_transport(peer, Box::new(Tcp::new(socket)));
    }
    let socket = Arc::new(socket);
    let transport = Rdma::new(rails, Arc::clone(&socket), local.options.peer_timeout);
    local.owner.add_transport(peer, Box::new(transport));
    // A process that has stopped will never pick the transport up, and so never close it.
    match local.owner.has_stopped() {
        false => Rdma::signal_ready(&socket),
        true => drop(socket.shutdown(Shutdown::Both)),
    }
}

/// An error is a fault of this process's devices. If the connection fails, there are no rails.
fn connect_rails(local: &LocalEnd, peer: &Member, socket: &TcpStream) -> Result<Vec<Rail>, String> {
    let connected = socket.local_addr().ok().map(|address| address.ip());
    let ports = local.fabric.ports_between(&local.me, peer);
    let queues = ports.iter().map(|port| QueuePair::new(&port.for_link(connected)));
    let queues = queues.collect::<Result<Vec<_>, _>>()?;
    let ours: Vec<_> = queues.iter().map(QueuePair::address).collect();
    let theirs = exchange_addresses(local, socket, &ours).unwrap_or_default();
    let connect = |(mut queue, address): (QueuePair, QpAddress)| {
        queue.connect(&address, &local.options.rdma).map(|()| Rail::new(queue))
    };
    // The side with more ports leaves the rest unused.
    queues.into_iter().zip(theirs).map(connect).collect()
}

/// Leaves the socket nonblocking, if it succeeds.
fn exchange_addresses(
    local: &LocalEnd,
    mut socket: &TcpStream,
    ours: &[QpAddress],
) -> Option<Vec<QpAddress>> {
    let (mut record, clock) = ([0; RECORD], &local.progress.clock);
    postcard::to_slice(ours, &mut record).ok()?;
    socket.set_nonblocking(false).ok()?;
    socket.set_read_timeout(Some(Duration::from_millis(100))).ok()?;
    socket.write_all(&record).ok()?;
    // Missed heartbeats give the better error for a stopped peer, so this outwaits their timeout.
    let (end, mut filled) = (clock.now() + 2 * local.options.peer_timeout, 0);
    while filled < RECORD {
        match socket.read(&mut record[filled..]) {
            Ok(len @ 1..) => filled += len,
            Err(error)
                if is_transient(&error) && clock.now() < end && !local.owner.has_stopped() => {}
            _ => return None,
        }
    }
    socket.set_nonblocking(true).ok()?;
    postcard::from_bytes(&record).ok()
}
