//! Real handshakes, recorded by a relay between two ranks and then played to a listener again.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dist_comm::{Communicator, Op, Options};
use dist_env::{Backend, Key};
use dist_rdzv::{Exchange, MemoryStore, StoreExchange};

const KEY: &[u8] = b"correct-horse-battery-staple";

/// Stands in front of one rank's listener, and keeps what callers send to it.
struct Relay {
    listener: TcpListener,
    real_port: AtomicU16,
    recordings: Mutex<Vec<Arc<Mutex<Vec<u8>>>>>,
}

impl Relay {
    fn start() -> Arc<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let relay = Arc::new(Self { listener, real_port: 0.into(), recordings: Mutex::default() });
        let this = Arc::clone(&relay);
        std::thread::spawn(move || {
            for caller in this.listener.incoming().flatten() {
                let Ok(callee) = this.call() else { return };
                let recording = Arc::default();
                this.recordings.lock().unwrap().push(Arc::clone(&recording));
                copy(callee.try_clone().unwrap(), caller.try_clone().unwrap(), Arc::default());
                copy(caller, callee, recording);
            }
        });
        relay
    }

    fn call(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.real_port.load(Ordering::SeqCst)))
    }

    /// What the real listener says to `bytes` before it hangs up.
    fn play(&self, bytes: &[u8]) -> Vec<u8> {
        let (mut stream, mut answer) = (self.call().unwrap(), Vec::new());
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let ended = stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut answer));
        assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
        answer
    }
}

fn copy(mut from: TcpStream, mut to: TcpStream, recording: Arc<Mutex<Vec<u8>>>) {
    std::thread::spawn(move || {
        let mut chunk = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut chunk) {
            recording.lock().unwrap().extend(&chunk[..count]);
            let _ = to.write_all(&chunk[..count]);
        }
        to.shutdown(Shutdown::Write)
    });
}

/// Tells its rank that the last rank listens at the relay.
struct Detour<'a>(StoreExchange<MemoryStore>, &'a Relay);

impl Exchange for Detour<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&mut self, value: &[u8], deadline: Instant) -> dist_rdzv::Result<Vec<Vec<u8>>> {
        let mut records = self.0.all_gather(value, deadline)?;
        let last = records.last_mut().unwrap();
        let address = last.windows(4).position(|bytes| bytes == Ipv4Addr::LOCALHOST.octets());
        if let Some(address) = address.filter(|_| self.rank() + 1 < self.size()) {
            let (port, rest) = postcard::take_from_bytes(&last[address + 4..]).unwrap();
            self.1.real_port.store(port, Ordering::SeqCst);
            let detour =
                postcard::to_stdvec(&self.1.listener.local_addr().unwrap().port()).unwrap();
            *last = [&last[..address + 4], &detour, rest].concat();
        }
        Ok(records)
    }
}

fn on_all<R: Send>(work: impl Fn(usize) -> R + Sync) -> [R; 3] {
    let work = &work;
    std::thread::scope(|threads| {
        [0, 1, 2].map(|rank| threads.spawn(move || work(rank))).map(|rank| rank.join().unwrap())
    })
}

fn join_through(relay: &Relay) -> [Communicator; 3] {
    let store = MemoryStore::new();
    on_all(|rank| {
        let options = Options::default().backend(Backend::Tcp).key(Key::new(KEY));
        let mut exchange = Detour(StoreExchange::new(store.clone(), rank, 3), relay);
        Communicator::join(&mut exchange, options.op_timeout(Duration::from_secs(60))).unwrap()
    })
}

#[test]
fn a_replay_gets_nowhere_in_its_own_job_or_in_another_with_the_same_key() {
    let (ours, theirs) = (Relay::start(), Relay::start());
    let worlds = [join_through(&ours), join_through(&theirs)];
    let recordings = ours.recordings.lock().unwrap().clone();
    let recordings: Vec<_> = recordings.iter().map(|bytes| bytes.lock().unwrap().clone()).collect();
    // One that the callee's own call overtook may have ended before its proof.
    let whole: Vec<_> = recordings.iter().filter(|bytes| bytes.len() > 90).collect();
    assert!(!whole.is_empty(), "{recordings:?}");
    for recording in whole {
        assert!(recording.windows(KEY.len()).all(|bytes| bytes != KEY));
        let answer = ours.play(recording);
        let challenge_len = u32::from_le_bytes(*answer.first_chunk().unwrap()) as usize;
        assert_eq!(answer.len(), 4 + challenge_len, "more than a challenge came back");
        assert!(theirs.play(recording).is_empty());
    }
    for world in worlds {
        let sums = on_all(|rank| {
            let mut sum = [rank + 1];
            world[rank].all_reduce(&mut sum, Op::Sum).map(|()| sum[0]).unwrap()
        });
        assert_eq!(sums, [6; 3]);
    }
}
