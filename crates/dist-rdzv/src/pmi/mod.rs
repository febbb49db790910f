//! A client of the PMI-1 wire protocol, which hydra, Flux and `srun --mpi=pmi2` serve.
//!
//! A broadcast is put, barrier, get. The server closes the connection when it is finalized, so a process
//! gets only one session.

mod socket;
#[cfg(test)]
mod tests;
mod wire;

use std::io::{self, BufReader, Write};
use std::time::Instant;

use dist_env::Endpoint;
use socket2::Socket;

use self::wire::PmiMessage;
use crate::deadline::with_grace;
use crate::deadline_socket::{DeadlineSocket, is_disconnect};
use crate::error::{Error, Result};
use crate::exchange::{MAX_EXCHANGE_LEN, check_rank};
use crate::guest::CloseOnFork;
use crate::service::Service;

pub(crate) struct Pmi {
    /// The connection, or its first error. After a failure a reply may still arrive, and would be
    /// taken for the next request's, so every later call repeats the error.
    stream: Result<BufReader<DeadlineSocket>>,
    namespace: String,
    rank: usize,
    size: usize,
}

impl Pmi {
    /// Starts a session on the socket that `PMI_FD` names.
    pub fn inherit(fd: i32, rank: usize, size: usize, deadline: Instant) -> Result<Self> {
        Self::new(socket::inherited(fd)?, rank, size, deadline).init(deadline)
    }

    /// Starts a session at `PMI_PORT`, where the server also gives the world's size.
    pub fn dial(endpoint: &Endpoint, id: usize, deadline: Instant) -> Result<Self> {
        let mut pmi = Self::new(socket::connect(endpoint, deadline)?, id, 0, deadline);
        pmi.call(&format!("cmd=initack pmiid={id}"), "initack", deadline)?;
        // Size, rank and a debug flag follow, a line each.
        for _ in 0..3 {
            let line = pmi.call("", "set", deadline)?;
            let number = |name| line.field(name).and_then(|text| text.parse().ok());
            pmi.size = number("size").unwrap_or(pmi.size);
            pmi.rank = number("rank").unwrap_or(pmi.rank);
        }
        pmi.init(deadline)
    }

    pub fn new(socket: CloseOnFork<Socket>, rank: usize, size: usize, deadline: Instant) -> Self {
        let stream = Ok(BufReader::new(DeadlineSocket::new(socket, deadline)));
        Self { stream, namespace: String::new(), rank, size }
    }

    pub fn init(mut self, deadline: Instant) -> Result<Self> {
        self.call("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init", deadline)?;
        check_rank(self.rank, self.size)?;
        let reply = self.call("cmd=get_my_kvsname", "my_kvsname", deadline)?;
        let unnamed = || Error::Protocol("the PMI server did not name the job's namespace".into());
        self.namespace = reply.field("kvsname").ok_or_else(unnamed)?.to_owned();
        Ok(self)
    }

    /// Sends `request`, unless it is empty, and reads a successful reply named `expected`.
    fn call(&mut self, request: &str, expected: &str, deadline: Instant) -> Result<PmiMessage> {
        let stream = self.stream.as_mut().map_err(|error| error.clone())?;
        stream.get_mut().deadline = deadline;
        let request = if request.is_empty() { String::new() } else { format!("{request}\n") };
        let reply =
            stream.get_mut().write_all(request.as_bytes()).and_then(|()| PmiMessage::read(stream));
        let error = match reply {
            Ok(line) if line.is(expected) => return Ok(line),
            Ok(line) => {
                // Leave any value out of the error, since it may hold the job's secret.
                let reply = line.text().split("value=").next().unwrap_or_default();
                Error::Protocol(format!("the PMI server sent {reply:?} in place of {expected}"))
            }
            Err(cause) => describe_io_error(cause, expected),
        };
        self.stream = Err(error.clone());
        Err(error)
    }

    fn key(&self, chunk: usize) -> String {
        format!("kvsname={} key=distworld-{chunk}", self.namespace)
    }

    fn fetch(&mut self, deadline: Instant) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        for chunk in 0.. {
            let reply =
                self.call(&format!("cmd=get {}", self.key(chunk)), "get_result", deadline)?;
            let Some((bytes, more)) = reply.field("value").and_then(wire::from_chunk) else {
                break;
            };
            value.extend(bytes);
            if !more {
                return Ok(value);
            }
            if value.len() > MAX_EXCHANGE_LEN {
                break;
            }
        }
        Err(Error::Protocol("the PMI server garbled the value of rank 0".into()))
    }
}

fn describe_io_error(cause: io::Error, expected: &str) -> Error {
    match (cause.kind(), expected) {
        (io::ErrorKind::TimedOut, "barrier_out") => Error::Timeout(
            "every rank to reach the PMI barrier. PMI cannot tell which one is missing; check that \
             each rank gets as far as joining, or raise DIST_INIT_TIMEOUT"
                .into(),
        ),
        (_, "response_to_init") if is_disconnect(&cause) || cause.kind() == io::ErrorKind::TimedOut => {
            Error::Protocol(format!(
                "the PMI server did not answer ({cause}). It serves each rank once, so MPI_Init or \
                 an earlier program may have used it; set DIST_RENDEZVOUS to meet without PMI"
            ))
        }
        _ => Error::io(format!("waiting for {expected} from the PMI server"), cause),
    }
}

impl Service for Pmi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn broadcast(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<u8>> {
        let is_root = self.rank == 0;
        for (index, chunk) in wire::to_chunks(value).enumerate().filter(|_| is_root) {
            let request = format!("cmd=put {} value={chunk}", self.key(index));
            self.call(&request, "put_result", deadline)?;
        }
        self.call("cmd=barrier_in", "barrier_out", deadline)?;
        if is_root { Ok(value.to_vec()) } else { self.fetch(deadline) }
    }
}

impl Drop for Pmi {
    fn drop(&mut self) {
        let _ = self.call("cmd=finalize", "finalize_ack", with_grace(Instant::now()));
    }
}
