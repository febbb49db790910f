//! A proxy on loopback that stands in front of a listener, records what passes, and may meddle with it.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use dist_comm::{Communicator, Options};
use dist_rdzv::{Exchange, MemoryStore, StoreExchange};

use crate::world::on_threads;

/// What is done to one encrypted record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meddling {
    Alter,
    Replay,
    /// It comes after the next one.
    Reorder,
    Drop,
    /// Half of it comes, and then the connection ends.
    Cut,
}

pub const MEDDLINGS: [Meddling; 5] =
    [Meddling::Alter, Meddling::Replay, Meddling::Reorder, Meddling::Drop, Meddling::Cut];

/// The bytes of one connection: from the caller, and to it.
pub type Recording = [Vec<u8>; 2];

pub struct Proxy {
    pub address: SocketAddr,
    pub real_port: AtomicU16,
    /// If the traffic is encrypted, how many plain bytes come first in each direction.
    preambles: Option<[u64; 2]>,
    /// What to do, once, to the next record whose length is in the range.
    pub plan: Mutex<Option<(Meddling, Range<usize>)>>,
    recordings: Mutex<Vec<Recording>>,
}

impl Proxy {
    pub fn start(preambles: Option<[u64; 2]>) -> Arc<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (address, (real_port, plan, recordings)) =
            (listener.local_addr().unwrap(), Default::default());
        let proxy = Arc::new(Self { address, real_port, preambles, plan, recordings });
        let this = Arc::clone(&proxy);
        std::thread::spawn(move || listener.incoming().flatten().for_each(|it| _ = this.serve(it)));
        proxy
    }

    /// Connects to the real listener.
    pub fn call(&self) -> io::Result<TcpStream> {
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.real_port.load(Ordering::SeqCst)))
    }

    pub fn recordings(&self) -> Vec<Recording> {
        self.recordings.lock().unwrap().clone()
    }

    pub fn has_seen(&self, text: &[u8]) -> bool {
        self.recordings()
            .iter()
            .flatten()
            .any(|bytes| bytes.windows(text.len()).any(|it| it == text))
    }

    fn serve(self: &Arc<Self>, caller: TcpStream) -> io::Result<()> {
        let (ends, mut recordings) = ([caller, self.call()?], self.recordings.lock().unwrap());
        recordings.push(Recording::default());
        for direction in 0..2 {
            let (stream, mut to) = (ends[direction].try_clone()?, ends[1 - direction].try_clone()?);
            let (proxy, connection) = (Arc::clone(self), recordings.len() - 1);
            to.set_nodelay(true)?;
            std::thread::spawn(move || {
                let _ = proxy
                    .forward(&mut Tap { stream, proxy: &proxy, connection, direction }, &mut to);
                to.shutdown(Shutdown::Write)
            });
        }
        Ok(())
    }

    fn forward(&self, from: &mut Tap<'_>, to: &mut TcpStream) -> io::Result<()> {
        let plain = self.preambles.map_or(u64::MAX, |preambles| preambles[from.direction]);
        io::copy(&mut Read::take(&mut *from, plain), to)?;
        loop {
            let mut record = from.record()?;
            let plan = self.plan.lock().unwrap().take_if(|(_, it)| it.contains(&record.len()));
            match plan.map(|(meddling, _)| meddling) {
                None => {}
                Some(Meddling::Alter) => record[2] ^= 1,
                Some(Meddling::Replay) => to.write_all(&record)?,
                Some(Meddling::Reorder) => to.write_all(&from.record()?)?,
                Some(Meddling::Drop) => continue,
                Some(Meddling::Cut) => return to.write_all(&record[..record.len() / 2]),
            }
            to.write_all(&record)?;
        }
    }
}

/// One direction of a connection. It records what is read from it.
struct Tap<'a> {
    stream: TcpStream,
    proxy: &'a Proxy,
    connection: usize,
    direction: usize,
}

impl Tap<'_> {
    /// The next encrypted record, with its length.
    fn record(&mut self) -> io::Result<Vec<u8>> {
        let mut record = vec![0; 2];
        self.read_exact(&mut record)?;
        record.resize(2 + usize::from(u16::from_be_bytes([record[0], record[1]])), 0);
        self.read_exact(&mut record[2..]).map(|()| record)
    }
}

impl Read for Tap<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.stream.read(into)?;
        self.proxy.recordings.lock().unwrap()[self.connection][self.direction].extend(&into[..len]);
        Ok(len)
    }
}

/// An exchange in which a function may change what this rank reads.
pub struct Forged<F>(pub StoreExchange<MemoryStore>, pub F);

impl<F: FnMut(&mut [Vec<u8>]) + Send> Exchange for Forged<F> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> dist_rdzv::Result<Vec<Vec<u8>>> {
        let mut records = self.0.all_gather(value, deadline)?;
        self.1(&mut records);
        Ok(records)
    }
}

/// Joins a world in which the others reach each rank through its proxy.
pub fn join_through(proxies: &[Arc<Proxy>], options: Options) -> Vec<Communicator> {
    let (store, proxies, size) = (MemoryStore::new(), proxies.to_vec(), proxies.len());
    on_threads(size, move |rank| {
        let detour = |records: &mut [Vec<u8>]| {
            for other in (0..size).filter(|&other| other != rank) {
                redirect(&mut records[other], &proxies[other]);
            }
        };
        let mut exchange = Forged(StoreExchange::new(store.clone(), rank, size), detour);
        Communicator::join(&mut exchange, options.clone()).unwrap()
    })
}

/// Puts the proxy's port in the place of the one that `record` names, if it names one.
fn redirect(record: &mut Vec<u8>, proxy: &Proxy) {
    let Some(at) = record.windows(4).position(|bytes| bytes == Ipv4Addr::LOCALHOST.octets()) else {
        return;
    };
    let (port, rest) = postcard::take_from_bytes(&record[at + 4..]).unwrap();
    proxy.real_port.store(port, Ordering::SeqCst);
    let detour = postcard::to_stdvec(&proxy.address.port()).unwrap();
    *record = [&record[..at + 4], &detour, rest].concat();
}
