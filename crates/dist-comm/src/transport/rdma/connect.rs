//! Connects queue pairs, by swapping their addresses over a connection that has proved itself.
//!
//! Each pairing has a short-lived thread: it must go on while the rank computes, and verbs may block
//! for longer than the control thread can. Invariant: a wire is handed to the links before its peer
//! may send on it, so the peer's goodbye cannot overtake it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::Rail;
use super::fabric::MAX_RAILS;
use super::queue::{Address, Queue};
use crate::link::Opened;
use crate::runtime::ProcessState;
use crate::transport::{Rdma, Tcp, Wire};
use crate::types::{ErrorKind, Member};

/// Addresses travel padded to this length.
const RECORD: usize = 64 * MAX_RAILS;

enum Failure {
    /// Something is wrong with this process's devices.
    Here(String),
    Connection,
}

/// Makes a link to `peer` out of `socket`, and puts it on `opened`.
pub(crate) fn pair(
    process: Arc<ProcessState>,
    peer: Arc<Member>,
    socket: TcpStream,
    opened: Sender<Opened>,
) -> io::Result<()> {
    let run = move || {
        let patience = process.options.peer_timeout;
        match connect(&process, &peer, &socket) {
            Ok(rails) => {
                let socket = Arc::new(socket);
                let wire = Wire::Rdma(Box::new(Rdma::new(rails, Arc::clone(&socket), patience)));
                let _ = opened.send((peer, wire));
                // A process that has left will never pick the wire up, nor close it.
                match process.fatal_error.get() {
                    None => Rdma::invite(&socket),
                    Some(_) => drop(socket.shutdown(Shutdown::Both)),
                }
            }
            Err(failure) => {
                if let Failure::Here(why) = failure {
                    let why = format!("{why} (the link was to rank {})", peer.world_rank);
                    let kind = ErrorKind::system("set up an RDMA link", io::Error::other(why));
                    process.comms().iter().for_each(|comm| drop(comm.fail_with(kind.clone())));
                    process.fail_all(kind);
                }
                // A closed wire ends the link in the usual way.
                let _ = (socket.shutdown(Shutdown::Both), socket.set_nonblocking(true));
                let _ = opened.send((peer, Wire::Tcp(Tcp::new(socket))));
            }
        }
        process.sleep.wake_all();
    };
    std::thread::Builder::new().name("dist-pairing".to_owned()).spawn(run).map(drop)
}

fn connect(
    process: &ProcessState,
    peer: &Member,
    socket: &TcpStream,
) -> Result<Vec<Rail>, Failure> {
    let ports = process.fabric.get().map_or(&[][..], |fabric| fabric.ports_towards(peer.id));
    let queues =
        ports.iter().map(Queue::new).collect::<Result<Vec<_>, _>>().map_err(Failure::Here)?;
    let ours: Vec<_> = queues.iter().map(Queue::address).collect();
    let theirs = swap(process, socket, &ours).filter(|theirs| !theirs.is_empty());
    // The side with more ports leaves the rest unused.
    let connect = |(mut queue, address): (Queue, Address)| {
        queue.connect(&address).map(|()| Rail::new(queue)).map_err(Failure::Here)
    };
    queues.into_iter().zip(theirs.ok_or(Failure::Connection)?).map(connect).collect()
}

/// Leaves the socket nonblocking.
fn swap(process: &ProcessState, mut socket: &TcpStream, ours: &[Address]) -> Option<Vec<Address>> {
    let mut record = [0; RECORD];
    postcard::to_slice(ours, &mut record).ok()?;
    socket.set_nonblocking(false).ok()?;
    socket.set_read_timeout(Some(Duration::from_millis(100))).ok()?;
    socket.write_all(&record).ok()?;
    // A peer that is stopped is for the heartbeats to name, so they get their say first.
    let (end, mut filled) = (process.clock.now() + 2 * process.options.peer_timeout, 0);
    while filled < RECORD {
        match socket.read(&mut record[filled..]).map_err(|error| error.kind()) {
            Ok(len @ 1..) => filled += len,
            Err(io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
                if process.clock.now() < end && process.fatal_error.get().is_none() => {}
            _ => return None,
        }
    }
    socket.set_nonblocking(true).ok()?;
    postcard::from_bytes(&record).ok()
}
