//! An exchange over the PMI-1 wire protocol, which hydra and `srun --mpi=pmi2` serve.
//!
//! A round is put, barrier, get. Dropping the exchange finalizes, because hydra kills a job whose
//! rank exits without that. The server then hangs up, so a process gets one exchange.

mod line;
mod socket;
#[cfg(test)]
mod tests;

use std::io::{self, BufReader, Write};
use std::time::Instant;

use dist_env::Endpoint;
use socket2::Socket;

use self::line::Line;
use crate::deadline::with_grace;
use crate::error::{Error, Result};
use crate::exchange::{Exchange, MAX_EXCHANGE_LEN, check_rank};
use crate::link::{Link, is_hang_up};

pub(crate) struct PmiExchange {
    /// After a failure a reply may be outstanding, so the failure stands.
    link: Result<BufReader<Link>>,
    namespace: String,
    rank: usize,
    size: usize,
    round: u64,
}

impl PmiExchange {
    /// Speaks on `PMI_FD`.
    pub fn inherit(fd: i32, rank: usize, size: usize, deadline: Instant) -> Result<Self> {
        Self::new(socket::inherited(fd)?, rank, size, deadline).init(deadline)
    }

    /// Speaks at `PMI_PORT`, where the server tells us the world's size.
    pub fn dial(endpoint: &Endpoint, id: usize, deadline: Instant) -> Result<Self> {
        let mut pmi = Self::new(socket::dialled(endpoint, deadline)?, id, 0, deadline);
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

    pub fn new(socket: Socket, rank: usize, size: usize, deadline: Instant) -> Self {
        let link = Ok(BufReader::new(Link::new(socket, deadline)));
        Self { link, namespace: String::new(), rank, size, round: 0 }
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
    fn call(&mut self, request: &str, expected: &str, deadline: Instant) -> Result<Line> {
        let link = self.link.as_mut().map_err(|error| error.clone())?;
        link.get_mut().deadline = deadline;
        let request = if request.is_empty() { String::new() } else { format!("{request}\n") };
        let reply = link.get_mut().write_all(request.as_bytes()).and_then(|()| Line::read(link));
        let error = match reply {
            Ok(line) if line.is(expected) => return Ok(line),
            Ok(line) => {
                // A value may be the job's secret.
                let reply = line.text().split("value=").next().unwrap_or_default();
                Error::Protocol(format!("the PMI server sent {reply:?} in place of {expected}"))
            }
            Err(cause) => explain(cause, expected),
        };
        self.link = Err(error.clone());
        Err(error)
    }

    fn key(&self, rank: usize, piece: usize) -> String {
        format!("kvsname={} key=distworld-{}-{rank}-{piece}", self.namespace, self.round)
    }

    fn fetch(&mut self, rank: usize, deadline: Instant) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        for piece in 0.. {
            let reply =
                self.call(&format!("cmd=get {}", self.key(rank, piece)), "get_result", deadline)?;
            let Some((bytes, more)) = reply.field("value").and_then(line::from_piece) else {
                break;
            };
            value.extend(bytes);
            if !more {
                return Ok(value);
            }
            if value.len() > 2 * MAX_EXCHANGE_LEN {
                break;
            }
        }
        Err(Error::Protocol(format!("the PMI server garbled the value of rank {rank}")))
    }
}

fn explain(cause: io::Error, expected: &str) -> Error {
    match (cause.kind(), expected) {
        (io::ErrorKind::TimedOut, "barrier_out") => Error::Timeout(
            "every rank to reach the PMI barrier. PMI cannot tell which one is missing; check that \
             each rank gets as far as joining, or raise DIST_INIT_TIMEOUT"
                .into(),
        ),
        (_, "response_to_init") if is_hang_up(&cause) || cause.kind() == io::ErrorKind::TimedOut => {
            Error::Protocol(format!(
                "the PMI server did not answer ({cause}). It serves each rank once, so MPI_Init or \
                 an earlier program may have used it; set DIST_RENDEZVOUS to meet without PMI"
            ))
        }
        _ => Error::io(format!("waiting for {expected} from the PMI server"), cause),
    }
}

impl Exchange for PmiExchange {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        for (index, piece) in line::to_pieces(value).enumerate() {
            let request = format!("cmd=put {} value={piece}", self.key(self.rank, index));
            self.call(&request, "put_result", deadline)?;
        }
        self.barrier(deadline)?;
        let own = self.rank;
        (0..self.size)
            .map(|rank| if rank == own { Ok(value.to_vec()) } else { self.fetch(rank, deadline) })
            .collect()
    }

    fn barrier(&mut self, deadline: Instant) -> Result<()> {
        self.call("cmd=barrier_in", "barrier_out", deadline).map(drop)
    }
}

impl Drop for PmiExchange {
    fn drop(&mut self) {
        let _ = self.call("cmd=finalize", "finalize_ack", with_grace(Instant::now()));
    }
}
