//! Who gets into a store that we serve.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use dist_env::Key;
use dist_rdzv::{Access, Error, Store, TcpServer, TcpStore};

use crate::server::{VALIDATE, raw_client, read_until_closed, string};
use crate::{
    assert_blames, assert_no_store, assert_one_world, free_address, join_error, join_with, later,
    loopback_server, on_ranks, rank_vars, shortly,
};

const SECRET: &str = "correct horse battery staple";

fn keyed() -> Access {
    Access::job("job", Some(Key::new(SECRET)))
}

/// What a real client and `server` say to each other while the client adds 1 to a counter.
fn record_a_visit(server: &TcpServer) -> [Vec<u8>; 2] {
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = relay.local_addr().unwrap().into();
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut seen, mut buffer) = (Vec::new(), [0; 1024]);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            seen.extend(&buffer[..count]);
            to.write_all(&buffer[..count]).unwrap();
        }
        let _ = to.shutdown(Shutdown::Write);
        seen
    };
    thread::scope(|scope| {
        let visitor = scope.spawn(|| {
            TcpStore::connect(&endpoint, &keyed(), later())
                .unwrap()
                .add("visits", 1, later())
                .unwrap()
        });
        loop {
            let (client, upstream) = (relay.accept().unwrap().0, raw_client(server, b""));
            let said = on_ranks(0..2, |side| {
                if side == 0 { copy(&client, &upstream) } else { copy(&upstream, &client) }
            });
            // On a loaded machine the client's handshake may time out, and it then dials again.
            if said[0].ends_with(&1_i64.to_le_bytes()) {
                assert_eq!(visitor.join().unwrap(), 1);
                return said.try_into().unwrap();
            }
        }
    })
}

#[test]
fn the_key_never_travels_and_a_recording_is_worthless() {
    let server = loopback_server(keyed());
    let [from_client, from_server] = record_a_visit(&server);
    for bytes in [&from_client, &from_server] {
        assert!(!bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes()));
    }
    let shown = format!("{server:?}");
    assert!(shown.contains("Key(<hidden>)") && !shown.contains("horse"), "{shown}");

    read_until_closed(raw_client(&server, &from_client));
    assert_eq!(server.connect(later()).unwrap().add("visits", 0, later()).unwrap(), 1);

    // Nor can a recording pass for the server.
    let impostor = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = impostor.local_addr().unwrap().into();
    let replay = thread::spawn(move || {
        let (mut stream, _) = impostor.accept().unwrap();
        stream.write_all(&from_server).map(|()| (stream, impostor)).unwrap()
    });
    let error = TcpStore::connect(&endpoint, &keyed(), shortly()).unwrap_err();
    assert_no_store(error, "cannot prove that it has the key");
    replay.join().unwrap();
}

#[test]
fn a_plain_client_can_neither_read_nor_write() {
    for access in [keyed(), Access::job("job", None)] {
        let server = loopback_server(access);
        let mut store = server.connect(later()).unwrap();
        store.set("key", b"private", later()).unwrap();
        let get = [VALIDATE, &[3], &string(b"key")].concat();
        let set = [VALIDATE, &[1], &string(b"key"), &string(b"changed")].concat();
        let endless =
            [VALIDATE, &[1], &string(b"key"), &1_000_000_u64.to_le_bytes(), &[0; 300]].concat();
        for bytes in [get, set, endless] {
            assert_eq!(read_until_closed(raw_client(&server, &bytes)), b"");
        }
        assert_eq!(store.get("key", later()).unwrap(), Some(b"private".to_vec()));
    }
}

#[test]
fn a_key_mismatch_is_reported_at_once_with_the_side_that_lacks_one() {
    let key = |text| Some(Key::new(text));
    let cases = [
        (key("one"), key("two"), "both have one"),
        (key("one"), None, "this process has none"),
        (None, key("two"), "the store has none"),
        (key(""), key("two"), "the store has none"),
    ];
    for (servers, clients, expected) in cases {
        let server = loopback_server(Access::job("job", servers));
        let endpoint = server.local_addr().into();
        let error =
            TcpStore::connect(&endpoint, &Access::job("job", clients), later()).unwrap_err();
        assert!(
            matches!(error, Error::KeyMismatch { detail, .. } if detail == expected),
            "{error}"
        );
    }
}

#[test]
fn a_client_with_a_key_does_not_settle_for_a_store_without() {
    let server = loopback_server(Access::open());
    let at = format!("store://{}", server.local_addr());
    let error = join_error(rank_vars(0, 2, &at).set("DIST_KEY", SECRET), shortly());
    assert_no_store(error, "checks neither job nor key");
}

#[test]
fn ranks_with_different_keys_all_say_so() {
    let (at, deadline) = (format!("tcp://{}", free_address()), shortly());
    let errors = on_ranks(0..3, |rank| {
        join_error(
            rank_vars(rank, 3, &at).set("DIST_KEY", ["same", "same", "other"][rank]),
            deadline,
        )
    });
    for error in &errors[..2] {
        assert!(matches!(error, Error::Missing { refused, .. } if refused == &[2]), "{error}");
        assert_blames(error, 2);
        assert!(error.to_string().contains("DIST_KEY"), "{error}");
    }
    assert!(matches!(errors[2], Error::KeyMismatch { .. }), "{}", errors[2]);
}

#[test]
fn outsiders_take_no_ranks_place() {
    let server = loopback_server(keyed());
    let at = format!("store://{}", server.local_addr());
    let vars = |rank, job: &str, key: &str| {
        rank_vars(rank, 2, &at).set("DIST_JOB_ID", job).set("DIST_KEY", key).clone()
    };
    on_ranks(0..2, |rank| {
        let _silent = raw_client(&server, b"");
        if rank == 1 {
            read_until_closed(raw_client(&server, &[0xAB; 100]));
            join_error(&vars(1, "another job", SECRET), Instant::now());
            join_error(&vars(1, "job", "a guess"), later());
        }
        assert_one_world(&mut *join_with(&vars(rank, "job", SECRET), later()).unwrap(), "real");
    });
}
