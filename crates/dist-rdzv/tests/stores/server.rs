//! The TCP server under load, and with clients that misbehave.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use dist_rdzv::{Access, Error, MAX_KEY_LEN, Store, TcpServer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{later, loopback_server};

pub const VALIDATE: &[u8] = &[0, 0xCE, 0xF7, 0x85, 0x3C];

pub fn most_descriptors() -> Rlimit {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    Rlimit { current: current.max(Some(maximum.unwrap_or(u64::MAX).min(8192))), maximum }
}

pub fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

pub fn raw_client(server: &TcpServer, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server.local_addr()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// Whatever the server sends before it closes the connection, which it must.
pub fn read_until_closed(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    bytes
}

#[test]
fn a_thousand_clients_wait_at_once() {
    setrlimit(Resource::Nofile, most_descriptors()).unwrap();
    let server = loopback_server(Access::open());
    let arrive = [&[4][..], &string(b"arrived"), &1_i64.to_le_bytes()].concat();
    let wait = [&[6][..], &1_u64.to_le_bytes(), &string(b"go")].concat();
    let mut clients: Vec<_> =
        (0..1000).map(|_| raw_client(&server, &[VALIDATE, &wait, &arrive].concat())).collect();
    for client in &mut clients {
        client.read_exact(&mut [0; 8]).unwrap();
    }

    let mut store = server.connect(later()).unwrap();
    assert_eq!(store.add("arrived", 0, later()).unwrap(), 1000);
    store.set("go", b"", later()).unwrap();
    for client in &mut clients {
        let mut reply = [9];
        client.read_exact(&mut reply).unwrap();
        assert_eq!(reply, [0]);
    }
}

#[test]
fn stalled_clients_delay_nobody() {
    let server = loopback_server(Access::open());
    let mut store = server.connect(later()).unwrap();
    store.set("big", &vec![1; 1 << 20], later()).unwrap();

    let get_big = [&[3][..], &string(b"big")].concat();
    let _silent = raw_client(&server, b"");
    let _half_a_request = raw_client(&server, &[VALIDATE, &get_big[..6]].concat());
    // 4 GiB of replies, if the server made them all.
    let mut never_reads = raw_client(&server, &[VALIDATE, &get_big.repeat(4096)].concat());
    never_reads.read_exact(&mut [0]).unwrap();

    for expected in 1..=100 {
        assert_eq!(store.add("n", 1, later()).unwrap(), expected);
    }
}

#[test]
fn a_slow_reader_gets_every_reply() {
    let server = loopback_server(Access::open());
    let value = vec![5; 700_000];
    server.connect(later()).unwrap().set("big", &value, later()).unwrap();
    let gets = [&[3][..], &string(b"big")].concat().repeat(40);
    let mut client = raw_client(&server, &[VALIDATE, &gets].concat());
    let mut reply = string(&value);
    for _ in 0..40 {
        client.read_exact(&mut reply).unwrap();
        assert!(reply == string(&value));
    }
}

#[test]
fn a_garbled_client_loses_its_connection_and_changes_nothing() {
    let server = loopback_server(Access::open());
    let set = [&[1][..], &string(b"key"), &string(b"value")].concat();
    let cases: [Vec<u8>; 7] = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        set.clone(),
        [&[0, 1, 2, 3, 4][..], &set].concat(),
        [VALIDATE, &[99], &set].concat(),
        [VALIDATE, &[1], &string(&[b'k'; MAX_KEY_LEN + 1])].concat(),
        [VALIDATE, &[1], &string(b"key"), &u64::MAX.to_le_bytes()].concat(),
        [VALIDATE, &[6], &u64::MAX.to_le_bytes()].concat(),
    ];
    for bytes in cases {
        assert_eq!(read_until_closed(raw_client(&server, &bytes)), b"");
    }
    assert_eq!(server.connect(later()).unwrap().get("key", later()).unwrap(), None);
}

#[test]
fn a_client_learns_that_the_server_has_gone() {
    let server = loopback_server(Access::open());
    let mut store = server.connect(later()).unwrap();
    drop(server);
    assert!(matches!(store.wait(&["key".into()], later()), Err(Error::Closed(_))));
    assert!(matches!(store.get("key", later()), Err(Error::Closed(_))));
}

#[test]
fn a_finishing_server_serves_its_clients_until_they_leave() {
    let server = loopback_server(Access::open());
    let (address, mut store) = (server.local_addr(), server.connect(later()).unwrap());
    let finishing = std::thread::spawn(|| server.finish(Duration::from_secs(600)));
    let deadline = later();
    while TcpStream::connect(address).is_ok() {
        assert!(Instant::now() < deadline, "the listener should close");
        std::thread::sleep(Duration::from_millis(2));
    }
    assert_eq!(store.add("n", 1, later()).unwrap(), 1);
    drop(store);
    finishing.join().unwrap();
}

#[test]
fn a_server_may_linger_without_limit() {
    loopback_server(Access::open()).finish(Duration::MAX);
}

#[test]
fn a_refused_request_is_not_only_blamed_on_the_servers_end() {
    let server = loopback_server(Access::open());
    let mut store = server.connect(later()).unwrap();
    store.set("key", b"text", later()).unwrap();
    let error = store.add("key", 1, later()).unwrap_err();
    assert!(matches!(error, Error::Closed(_)), "{error}");
    assert!(error.to_string().contains("a key that holds no number"), "{error}");
}
