//! The rules of [`Transport`] and [`Connector`], checked on every transport. One thread plays both ends.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use dist_env::Backend;
use dist_rdzv::dial::{Encryptable, Role};
use dist_rdzv::guest::CloseOnFork;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::memory::Network;
use super::{CONNECTORS, Connected, LinkError, LocalEnd, Owner, Transport, rdma};
use crate::progress::{Doorbell, Interest, ProgressEngine, Reactor};
use crate::sys;
use crate::types::{ErrorKind, LocalSocket, Member, Options, ProcessId};
use crate::util::digest;

/// Generous, since the RDMA cases run under emulation.
const DEADLINE: Duration = Duration::from_secs(120);

/// Each entry says how two processes must be set up for their link to use that transport.
macro_rules! transports {
    ($($(#[$attribute:meta])* $name:ident: $set_up:expr,)*) => {
        $(
            #[test]
            $(#[$attribute])*
            fn $name() {
                let set_up: fn(&Network) -> (Options, bool) = $set_up;
                for check in CHECKS {
                    let network = Network::new();
                    let (options, shares_memory) = set_up(&network);
                    check(connect(&options, shares_memory));
                }
            }
        )*

        #[test]
        fn every_transport_is_checked() {
            assert_eq!(CONNECTORS.len(), [$(stringify!($name)),*].len());
        }
    };
}

transports! {
    memory: |network| (network.options(), false),
    shm: |_| (Options::default(), true),
    encrypted: |_| (Options::default().encrypt(true), false),
    tcp: |_| (Options::default(), false),
    #[ignore = "needs an RDMA device; `cargo xtask interop` runs it on software RoCE"]
    rdma: |_| (Options::default().backend(Backend::Rdma), false),
}

const CHECKS: [fn([End; 2]); 9] = [
    bytes_arrive_in_order_both_ways_however_they_are_cut_up,
    new_bytes_wake_a_parked_reader,
    an_unread_stream_fills_and_new_room_wakes_a_parked_writer,
    bytes_that_no_descriptor_shows_are_reported_as_buffered,
    a_graceful_shutdown_ends_the_stream_after_its_last_byte,
    a_peer_that_is_gone_ends_the_stream,
    whole_writes_and_peeks_see_the_same_stream_as_plain_ones,
    lent_bytes_arrive_in_order_whenever_they_are_recalled,
    a_write_counts_what_a_peer_took_before_it_went,
];

fn bytes_arrive_in_order_both_ways_however_they_are_cut_up(mut ends: [End; 2]) {
    let streams = [pattern(1 << 20, 1), pattern(1 << 20, 2)];
    let (mut sent, mut received, mut step) = ([0; 2], [Vec::new(), Vec::new()], 0u64);
    // From one byte up to more than any transport takes at once.
    let mut length = || {
        step += 1;
        let random = digest(&step.to_le_bytes()) as usize;
        1 + (random >> 8) % (1 << (random % 18))
    };
    eventually("the streams arrive", || {
        for (side, end) in ends.iter_mut().enumerate() {
            let rest = &streams[side][sent[side]..];
            let (head, body) = rest[..length().min(rest.len())].split_at(rest.len().min(1));
            sent[side] += if rest.is_empty() { 0 } else { end.transport.write(head, body) };
            received[1 - side].extend(end.read(length()).unwrap());
        }
        received.iter().all(|stream| stream.len() >= 1 << 20)
    });
    assert!(received == streams);
    assert!(ends.iter_mut().all(|end| end.read(1) == Ok(Vec::new())));
}

fn new_bytes_wake_a_parked_reader([mut writer, mut reader]: [End; 2]) {
    // The first bytes get any set-up traffic out of the way, which could also wake the reader.
    writer.write_all(b"first");
    reader.expect(b"first");
    let interests = reader.park(false);
    writer.write_all(b"second");
    assert!(is_ready(&interests, DEADLINE));
    reader.expect(b"second");
}

fn an_unread_stream_fills_and_new_room_wakes_a_parked_writer([mut writer, mut reader]: [End; 2]) {
    let (chunk, mut total) = (pattern(64 << 10, 3), 0);
    writer.write_all(b"first");
    reader.expect(b"first");
    let interests = loop {
        let interests = writer.arm(true);
        match writer.transport.write(&[], &chunk) {
            0 if !is_ready(&interests, Duration::from_millis(50)) => break interests,
            written => total += written,
        }
        assert!(total < 64 << 20, "it buffers without limit");
    };
    eventually("the writer is woken", || {
        reader.read(chunk.len()).unwrap();
        is_ready(&interests, Duration::ZERO)
    });
    writer.write_all(b"more");
}

fn bytes_that_no_descriptor_shows_are_reported_as_buffered([mut writer, mut reader]: [End; 2]) {
    writer.write_all(b"one and two");
    reader.expect(b"one");
    if let Some(interest) = reader.transport.readiness(false) {
        assert!(reader.transport.has_buffered() || is_ready(&[interest], Duration::ZERO));
    }
    reader.expect(b" and two");
    assert!(!reader.transport.has_buffered());
}

fn a_graceful_shutdown_ends_the_stream_after_its_last_byte([mut writer, mut reader]: [End; 2]) {
    let bytes = pattern(10_000, 4);
    writer.write_all(&bytes);
    writer.transport.shutdown_write();
    eventually("all is acknowledged", || {
        writer.transport.poll();
        !writer.transport.has_unacked()
    });
    writer.transport.close();
    drop(writer);
    reader.transport.on_peer_exit();
    reader.expect(&bytes);
    eventually("the stream ends", || reader.has_ended());
}

fn a_peer_that_is_gone_ends_the_stream([mut gone, mut survivor]: [End; 2]) {
    gone.transport.close();
    drop(gone);
    // Writing to it may be refused, but must neither raise a signal nor wait.
    assert!((0..3).all(|_| survivor.transport.write(b"to", b"nobody") <= 8));
    survivor.transport.on_peer_exit();
    eventually("the stream ends", || survivor.has_ended());
}

fn whole_writes_and_peeks_see_the_same_stream_as_plain_ones([mut writer, mut reader]: [End; 2]) {
    assert!(reader.transport.peek().unwrap().is_none_or(<[u8]>::is_empty));
    let stream = pattern(300, 5);
    for part in stream.chunks(100) {
        if !writer.transport.write_whole(&[bytemuck::pod_read_unaligned(&part[..8])], &part[8..]) {
            writer.write_all(part);
        }
    }
    reader.expect(&stream[..2]);
    let shown = [(); 2].map(|()| reader.transport.peek().unwrap().map(<[u8]>::to_vec));
    let [Some(first), Some(second)] = shown else { return reader.expect(&stream[2..]) };
    assert!(first.len() >= 98 && stream[2..].starts_with(&first) && second.starts_with(&first));
    reader.transport.consume(50);
    reader.expect(&stream[52..]);
}

fn lent_bytes_arrive_in_order_whenever_they_are_recalled([mut writer, mut reader]: [End; 2]) {
    let stream = pattern(16 << 20, 6);
    let (mut lent, mut sent, mut received, mut step) = (stream.clone(), 0, Vec::new(), 0u64);
    eventually("the stream arrives", || {
        step += 1;
        let random = digest(&step.to_le_bytes()) as usize;
        let end = ((sent / 100_000 + 1) * 100_000).min(stream.len());
        let (head, body) = lent[sent..end].split_at(usize::from(sent % 100_000 == 0));
        sent += if sent == end { 0 } else { writer.transport.write_or_lend(head, body) };
        if random.is_multiple_of(64) {
            // The reader must not see what becomes of a buffer that has been recalled.
            writer.transport.recall();
            lent[sent..end].fill(0);
            received.extend(reader.read(70_000).unwrap());
            lent[sent..end].copy_from_slice(&stream[sent..end]);
        }
        writer.transport.poll();
        received.extend(reader.read(1 + (random >> 8) % 70_000).unwrap());
        received.len() >= stream.len()
    });
    assert!(received == stream);
}

fn a_write_counts_what_a_peer_took_before_it_went([mut writer, mut reader]: [End; 2]) {
    let (body, mut sent, mut received) = (pattern(40_000, 7), 0, 0);
    eventually("the bytes arrive", || {
        writer.transport.poll();
        if sent < body.len() {
            sent += writer.transport.write_or_lend(&[], &body[sent..]);
        }
        received += reader.read(body.len()).unwrap().len();
        received == body.len()
    });
    reader.transport.close();
    drop(reader);
    writer.transport.on_peer_exit();
    assert!(sent == body.len() || sent + writer.transport.write(&[], &body[sent..]) == body.len());
}

struct End {
    transport: Box<dyn Transport>,
    doorbell: Arc<Doorbell>,
}

impl End {
    fn read(&mut self, most: usize) -> Result<Vec<u8>, LinkError> {
        let mut bytes = vec![0; most];
        self.transport.poll();
        self.transport.read(&mut bytes).map(|len| bytes[..len].to_vec())
    }

    fn write_all(&mut self, mut bytes: &[u8]) {
        eventually("the bytes are taken", || {
            self.transport.poll();
            bytes = &bytes[self.transport.write(&[], bytes)..];
            bytes.is_empty()
        });
    }

    fn expect(&mut self, expected: &[u8]) {
        let mut got = Vec::new();
        eventually("the bytes arrive", || {
            got.extend(self.read(expected.len() - got.len()).unwrap());
            got.len() == expected.len()
        });
        assert_eq!(got, expected);
    }

    fn has_ended(&mut self) -> bool {
        self.read(1).inspect(|bytes| assert!(bytes.is_empty())).is_err()
    }

    /// All that a thread which parks now would watch.
    fn arm(&mut self, wants_write: bool) -> Vec<Interest> {
        self.doorbell.drain();
        let mut interests = vec![(self.doorbell.clone() as _, PollFlags::IN)];
        self.transport.arm_wakeup(wants_write, &mut interests);
        interests
    }

    /// Arms the wake-up until it stays quiet, which on an idle stream it must.
    fn park(&mut self, wants_write: bool) -> Vec<Interest> {
        let mut interests = Vec::new();
        eventually("an idle stream lets a thread sleep", || {
            interests = self.arm(wants_write);
            assert_eq!(self.read(1), Ok(Vec::new()));
            !is_ready(&interests, Duration::from_millis(20))
        });
        interests
    }
}

/// Stands in for the process.
struct Recipient(Sender<Box<dyn Transport>>);

impl Owner for Recipient {
    fn add_transport(&self, _: Arc<Member>, transport: Box<dyn Transport>) {
        self.0.send(transport).unwrap();
    }

    fn break_down(&self, cause: ErrorKind) {
        panic!("{cause}");
    }

    fn has_stopped(&self) -> bool {
        false
    }
}

struct Idle;

impl Reactor for Idle {
    fn has_work(&self) -> bool {
        false
    }

    fn progress_all(&self, _: bool) -> Vec<Interest> {
        Vec::new()
    }
}

/// Opens a link as the control thread does.
fn connect(options: &Options, shares_memory: bool) -> [End; 2] {
    let [first, second] = [0, 1].map(|world_rank| {
        let fabric = rdma::Fabric::open(options, &rdma::Placement::default()).unwrap();
        let (id, connectivity) =
            (ProcessId(sys::random_id().unwrap()), fabric.connectivity.clone());
        let pid = std::process::id();
        let me = Member { id, pid, world_rank, shares_memory, connectivity, ..Member::default() };
        let me = Arc::new(me);
        let doorbell = Arc::new(Doorbell::bind(&me.socket_name(LocalSocket::Doorbell)).unwrap());
        let (sender, opened) = crossbeam_channel::unbounded();
        let owner = Arc::new(Recipient(sender));
        let progress = Arc::new(ProgressEngine::new(&me, None, Box::new(Idle)));
        (
            Arc::new(LocalEnd { me, options: options.clone(), doorbell, fabric, progress, owner }),
            opened,
        )
    });
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let memory = first.0.connector_for(&second.0.me).allocate(2).unwrap().map(Arc::new);
    let accepted = listener.accept().unwrap().0;
    let mut sockets = [(dialled, Role::Client), (accepted, Role::Server)].map(|(socket, role)| {
        socket.set_nonblocking(true).and(socket.set_nodelay(true)).unwrap();
        let mut socket = Encryptable::plain(CloseOnFork::open(|| socket.try_clone()).unwrap());
        options.encrypts.then(|| socket.encrypt(role, b"secret", b"").unwrap());
        socket
    });
    eventually("both have keys", || {
        sockets.each_mut().map(|it| it.handshake().is_ok()) == [true; 2]
    });
    for (((local, _), (remote, _)), socket) in
        [(&first, &second), (&second, &first)].into_iter().zip(sockets)
    {
        let (peer, memory) =
            (remote.me.clone(), memory.clone().ok_or(std::io::ErrorKind::NotFound.into()));
        local.connector_for(&peer).open(local, Connected { peer, socket, memory }).unwrap();
    }
    [first, second].map(|(local, opened)| End {
        transport: opened.recv_timeout(DEADLINE).unwrap(),
        doorbell: local.doorbell.clone(),
    })
}

fn is_ready(interests: &[Interest], limit: Duration) -> bool {
    let mut watched: Vec<_> = interests
        .iter()
        .map(|(fd, events)| PollFd::from_borrowed_fd(fd.as_fd(), *events))
        .collect();
    rustix::event::poll(&mut watched, Some(&Timespec::try_from(limit).unwrap())).unwrap() > 0
}

fn eventually(what: &str, mut is_done: impl FnMut() -> bool) {
    let end = Instant::now() + DEADLINE;
    while !is_done() {
        assert!(Instant::now() < end, "not in time: {what}");
        std::thread::yield_now();
    }
}

fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}
