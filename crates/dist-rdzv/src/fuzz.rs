//! Feeds arbitrary bytes to each decoder, for the fuzz targets. Not part of a normal build.

use std::io::Write;
use std::net::{Ipv4Addr, Shutdown};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use dist_env::Key;
use socket2::Socket;

use crate::deadline_socket::DeadlineSocket;
use crate::encryption::{Encryptable, Role, pipe};
use crate::exchange::{Exchange, StoreExchange};
use crate::guest::CloseOnFork;
use crate::join::announcement::Announcement;
use crate::pmi::Pmi;
use crate::reserved;
use crate::service::Service;
use crate::stores::Store;
use crate::stores::tcp::sessions::Sessions;
use crate::stores::tcp::wire::{MAGIC, Request};
use crate::stores::tcp::{Access, TcpStore};

fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(10)
}

/// Runs `client` on a socket whose peer has sent `replies` and then closed its side.
fn with_replies(replies: &[u8], client: impl FnOnce(CloseOnFork<Socket>)) {
    let (ours, mut theirs) = CloseOnFork::open_with(UnixStream::pair).expect("a socket pair");
    // No thread reads while this one writes, so the replies must fit in the socket's buffer.
    theirs.write_all(&replies[..replies.len().min(4096)]).expect("room for the replies");
    theirs.shutdown(Shutdown::Write).expect("a connected socket");
    client(ours.map(|it| OwnedFd::from(it).into()));
}

/// The server's side: three clients' bytes, interleaved.
pub fn store_requests(data: &[u8]) {
    if let Ok((request, length)) = Request::decode(data) {
        let mut encoded = Vec::new();
        request.encode(&mut encoded);
        assert_eq!(encoded, data[..length]);
    }
    for access in [Access::open(), Access::job("job", Some(Key::new("key")))] {
        let guarded = access.has_key();
        let (mut sessions, mut opening) = (Sessions::new(access), Vec::new());
        Request::Validate(MAGIC).encode(&mut opening);
        Request::Get(reserved::CHALLENGE.as_bytes()).encode(&mut opening);
        for id in 0..3 {
            sessions.open(id);
            sessions.receive(id, &opening);
        }
        for (turn, bytes) in data.split(|&byte| byte == 0xFD).enumerate() {
            let id = turn % 3;
            sessions.receive(id, bytes);
            sessions.mark_sent(id, sessions.output(id).len());
            assert!(!(guarded && sessions.is_admitted(id)), "a client without the key got in");
        }
        (0..3).for_each(|id| sessions.close(id));
    }
}

/// The client's side: the access handshake, each request, and the generation handshake.
pub fn store_replies(data: &[u8]) {
    let Some((&choice, replies)) = data.split_first() else { return };
    with_replies(replies, |socket| {
        let mut stream = Encryptable::plain(DeadlineSocket::new(socket, deadline()));
        if choice % 4 == 0 {
            let access = Access::job("job", Some(Key::new("key")));
            let outcome = crate::stores::tcp::dial::handshake(&mut stream, &access, true);
            return assert!(outcome.is_err(), "a server without the key was believed");
        }
        let ip = Ipv4Addr::LOCALHOST.into();
        let mut store = TcpStore::new(stream, (ip, 1).into(), ip);
        if choice % 4 == 1 {
            let _ = store.delete("key", deadline());
            let _ = store.compare_set("key", b"old", b"new", deadline());
            let rank = usize::from(choice / 4 % 2);
            let _ = StoreExchange::new(store, rank, 2).all_gather(b"", deadline());
        } else {
            let _ = StoreExchange::fresh(store, "job", usize::from(choice % 2), 2, deadline());
        }
    });
}

/// A PMI server's replies, from init through a broadcast.
pub fn pmi_lines(data: &[u8]) {
    const OPENING: &[u8] =
        b"cmd=response_to_init\ncmd=my_kvsname kvsname=n\ncmd=barrier_out\ncmd=get_result ";
    for replies in [data, &[OPENING, data].concat()] {
        with_replies(replies, |socket| {
            let pmi = Pmi::new(socket, 1, 3, deadline()).init(deadline());
            let value = pmi.and_then(|mut pmi| pmi.broadcast(b"", deadline()));
            Announcement::decode(&value.unwrap_or(data.to_vec()));
        });
    }
}

/// A stranger's bytes to each end of an encrypted stream: in place of the handshake, and spliced into
/// genuine records.
pub fn encrypted_records(data: &[u8]) {
    const TEXT: &[u8] = b"only a beginning of this may arrive";
    for role in [Role::Client, Role::Server] {
        let mut end = pipe::end(role, "key", "");
        end.inner_mut().arrived.extend(data);
        assert!(end.handshake().is_err(), "an end without the key was believed");
    }
    let [at, cut, step, spliced @ ..] = data else { return };
    let [mut client, mut server] = pipe::pair();
    TEXT.chunks(9).for_each(|piece| client.write_all(piece).expect("the pipe has room"));
    let wire = &mut client.inner_mut().written;
    let start = usize::from(*at).min(wire.len());
    wire.splice(start..wire.len().min(start + usize::from(*cut)), spliced.iter().copied());
    pipe::carry(&mut client, &mut server);
    assert!(TEXT.starts_with(&pipe::drain(&mut server, usize::from(*step) + 1).0));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Mostly zeros and small numbers, which read as operations and short lengths.
    fn protocol_like() -> impl Strategy<Value = Vec<u8>> {
        let word = prop_oneof![
            3 => (0..20_u8).prop_map(|op| vec![op]),
            3 => (0..3_u64).prop_map(|length| length.to_le_bytes().to_vec()),
            1 => any::<u8>().prop_map(|byte| vec![byte]),
        ];
        prop::collection::vec(word, 0..60).prop_map(|words| words.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn decoders_survive_random_input(bytes in protocol_like(), line in "(value=[mz]?[0-9a-g]{0,9}|rc=[01]|[ =\n]){0,6}") {
            super::store_requests(&bytes);
            super::store_replies(&bytes);
            super::encrypted_records(&bytes);
            super::pmi_lines(line.as_bytes());
        }
    }
}
