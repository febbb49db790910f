//! One connection to a TCP store, with one request in flight at a time.

use std::fmt;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use dist_env::Endpoint;

use super::dial::DialTarget;
use super::wire::{self, Request, read_array, read_string};
use crate::deadline::with_grace;
use crate::deadline_socket::{DeadlineSocket, is_disconnect};
use crate::encryption::Encryptable;
use crate::error::{Error, Result};
use crate::reserved;
use crate::stores::tcp::Access;
use crate::stores::{MAX_VALUE_LEN, Store, check_limits, wait_timed_out};

/// The most keys that we put in one request.
const BATCH: usize = wire::MAX_KEYS / 8;

type Stream = BufReader<Encryptable<DeadlineSocket>>;

enum WaitReply {
    Ready,
    Cancelled,
    RankExited,
    RankDisconnected(usize),
}

/// A client of a [`TcpServer`](crate::TcpServer), or of PyTorch's `TCPStore`.
///
/// Keys travel as they are given. Python's client puts `/` before each of its keys.
pub struct TcpStore {
    /// The connection, or its first error. A failure may leave the stream in the middle of a reply,
    /// so every later call repeats the error.
    stream: Result<Stream>,
    pub(crate) address: SocketAddr,
    /// Whether `address` is that of another rank, which relays.
    pub(crate) is_relayed: bool,
    /// The rank that serves the store, if one is known to.
    pub(crate) server: Option<usize>,
    local_ip: IpAddr,
}

impl TcpStore {
    /// Connects to the store at `endpoint`, waiting until the deadline for it to come up.
    ///
    /// # Errors
    /// [`Error::KeyMismatch`] or [`Error::EncryptionMismatch`] at once if the job's store has another
    /// key or setting, and [`Error::NoStore`] at the deadline if nothing there has answered as that
    /// store. [`Error::Io`] at once if the store is on this host and the loopback interface is
    /// down.
    pub fn connect(endpoint: &Endpoint, access: &Access, deadline: Instant) -> Result<Self> {
        let (hosts, ports) = (std::slice::from_ref(&endpoint.host), &[endpoint.port]);
        DialTarget::new(hosts, ports, access).connect(deadline)
    }

    pub(crate) fn new(
        stream: Encryptable<DeadlineSocket>,
        address: SocketAddr,
        local_ip: IpAddr,
    ) -> Self {
        Self {
            stream: Ok(BufReader::new(stream)),
            address,
            is_relayed: false,
            server: None,
            local_ip,
        }
    }

    /// Sends `requests` in one write, and has `read` take their replies.
    fn call<T>(
        &mut self,
        requests: &[Request<'_>],
        deadline: Instant,
        read: impl FnOnce(&mut Stream) -> io::Result<T>,
    ) -> Result<T> {
        let stream = self.stream.as_mut().map_err(|error| error.clone())?;
        let mut bytes = Vec::new();
        requests.iter().for_each(|request| request.encode(&mut bytes));
        stream.get_mut().inner_mut().deadline = with_grace(deadline);
        stream.get_mut().write_all(&bytes).and_then(|()| read(stream)).map_err(|cause| {
            let address = self.address;
            let error = match self.server {
                Some(rank) if is_disconnect(&cause) => {
                    Error::Closed(format!("{address} (served by rank {rank})"))
                }
                None if is_disconnect(&cause) => Error::Closed(address.to_string()),
                server @ Some(_) if cause.kind() == io::ErrorKind::TimedOut => Error::NoStore {
                    address: address.to_string(),
                    cause: "it stopped answering".into(),
                    server,
                },
                _ => Error::io(format!("waiting for a reply from the store at {address}"), cause),
            };
            self.stream = Err(error.clone());
            error
        })
    }

    fn wait_batch(&mut self, keys: &[String], deadline: Instant) -> Result<WaitReply> {
        self.call(&[Request::Wait(as_bytes(keys)?)], deadline, |stream| {
            stream.get_mut().inner_mut().deadline = deadline;
            let timed_out = match stream.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => true,
                other => other.map(|_| false)?,
            };
            stream.get_mut().inner_mut().deadline = with_grace(deadline);
            if timed_out {
                let mut cancel = Vec::new();
                Request::CancelWait.encode(&mut cancel);
                stream.get_mut().write_all(&cancel)?;
            }
            let reply = match read_array(stream)? {
                [wire::CANCELLED] if timed_out => return Ok(WaitReply::Cancelled),
                [wire::READY] => WaitReply::Ready,
                [wire::INTERRUPTED] => WaitReply::Cancelled,
                [wire::RANK_EXITED] => WaitReply::RankExited,
                [wire::RANK_DISCONNECTED] => {
                    WaitReply::RankDisconnected(u32::from_le_bytes(read_array(stream)?) as usize)
                }
                _ => return Err(wire::garbled()),
            };
            // The server answered the wait before it read our cancel. It answers the cancel too,
            // and that reply must be consumed.
            if timed_out && read_array(stream)? != [wire::CANCELLED] {
                return Err(wire::garbled());
            }
            Ok(reply)
        })
    }

    fn get_batch(&mut self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>> {
        let keys = as_bytes(keys)?;
        let mut values: Vec<_> =
            self.call(&[Request::MultiGet(keys.clone())], deadline, |stream| {
                keys.iter().map(|_| read_string(stream, MAX_VALUE_LEN).map(Some)).collect()
            })?;

        // The protocol gives an absent key as an empty value, so each empty value is fetched again,
        // with a check of its presence.
        let is_ambiguous = |&index: &usize| values[index].as_ref().is_some_and(Vec::is_empty);
        let ambiguous: Vec<_> = (0..keys.len()).filter(is_ambiguous).collect();
        for indices in ambiguous.chunks(64) {
            let requests: Vec<_> =
                indices.iter().flat_map(|&index| optional_get(keys[index])).collect();
            self.call(&requests, deadline, |stream| {
                for &index in indices {
                    values[index] = read_optional_get(stream)?;
                }
                Ok(())
            })?;
        }
        Ok(values)
    }
}

/// Tells ranks that are joining through a [`TcpServer`](crate::TcpServer) that `rank` has ended.
///
/// Every join that is waiting for another rank, now or later, fails at once with
/// [`Error::Exited`], which quotes `how`. Nothing else is affected, so a supervisor may call this
/// for every rank that ends, without knowing whether it had joined. The first declaration stands.
pub fn declare_exited(
    store: &mut TcpStore,
    rank: usize,
    how: &str,
    deadline: Instant,
) -> Result<()> {
    let notice = reserved::exited_notice(rank, how);
    store.compare_set(reserved::EXITED, b"", notice.as_bytes(), deadline).map(drop)
}

fn as_bytes(keys: &[String]) -> Result<Vec<&[u8]>> {
    keys.iter().map(|key| check_limits(key, &[]).map(|()| key.as_bytes())).collect()
}

/// The requests for a value that may be absent. A get alone gives an absent key as empty, so a
/// check of its presence comes first.
fn optional_get(key: &[u8]) -> [Request<'_>; 2] {
    [Request::Check(vec![key]), Request::Get(key)]
}

/// Reads the replies to [`optional_get`]. A value that is not empty counts even if the check
/// failed, since the key may have been set between the two requests.
fn read_optional_get(stream: &mut Stream) -> io::Result<Option<Vec<u8>>> {
    let present = read_array(stream)? == [wire::READY];
    let value = read_string(stream, MAX_VALUE_LEN)?;
    Ok((present || !value.is_empty()).then_some(value))
}

fn read_i64(stream: &mut Stream) -> io::Result<i64> {
    read_array(stream).map(i64::from_le_bytes)
}

impl Store for TcpStore {
    fn set(&mut self, key: &str, value: &[u8], deadline: Instant) -> Result<()> {
        check_limits(key, value)?;
        // The server does not answer a set, but serves requests in order. So the reply to a ping
        // shows that the set is done.
        let requests = [Request::Set(key.as_bytes(), value), Request::Ping(0)];
        self.call(&requests, deadline, |stream| read_array::<4>(stream).map(drop))
    }

    fn get(&mut self, key: &str, deadline: Instant) -> Result<Option<Vec<u8>>> {
        check_limits(key, &[])?;
        self.call(&optional_get(key.as_bytes()), deadline, read_optional_get)
    }

    fn get_many(&mut self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>> {
        let mut values = Vec::with_capacity(keys.len());
        for batch in keys.chunks(BATCH) {
            values.extend(self.get_batch(batch, deadline)?);
        }
        Ok(values)
    }

    fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()> {
        for batch in keys.chunks(BATCH) {
            match self.wait_batch(batch, deadline)? {
                WaitReply::Ready => {}
                WaitReply::Cancelled => return Err(wait_timed_out(keys)),
                WaitReply::RankExited => {
                    let notice = self.get(reserved::EXITED, deadline)?.unwrap_or_default();
                    return Err(reserved::exited_error(&notice));
                }
                WaitReply::RankDisconnected(rank) => {
                    return Err(Error::Exited {
                        rank,
                        how: "its connection to the store closed".into(),
                    });
                }
            }
        }
        Ok(())
    }

    /// Our server and PyTorch's both close the connection if the key holds no number.
    fn add(&mut self, key: &str, amount: i64, deadline: Instant) -> Result<i64> {
        check_limits(key, &[])?;
        self.call(&[Request::Add(key.as_bytes(), amount)], deadline, read_i64)
    }

    fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>> {
        check_limits(key, expected).and(check_limits(key, desired))?;
        // For an absent key the server echoes `expected`, which could not be told from a successful
        // swap to the same value. Such a swap changes nothing, so a get answers it.
        if expected == desired && !expected.is_empty() {
            return Ok(self.get(key, deadline)?.unwrap_or_default());
        }
        let request = Request::CompareSet { key: key.as_bytes(), expected, desired };
        let reply = self.call(&[request], deadline, |stream| read_string(stream, MAX_VALUE_LEN))?;
        // A stored value equal to `expected` would have been replaced by `desired`. So a reply
        // equal to `expected` is the server's echo for an absent key.
        Ok(if reply == expected { Vec::new() } else { reply })
    }

    fn delete(&mut self, key: &str, deadline: Instant) -> Result<bool> {
        check_limits(key, &[])?;
        Ok(self.call(&[Request::Delete(key.as_bytes())], deadline, read_i64)? != 0)
    }

    fn local_ip(&self) -> Option<IpAddr> {
        Some(self.local_ip)
    }
}

impl fmt::Debug for TcpStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpStore").field("address", &self.address).finish_non_exhaustive()
    }
}
