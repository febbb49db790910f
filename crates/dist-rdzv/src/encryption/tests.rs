//! The wrapper by itself, on connections in memory.

use std::io::{ErrorKind, Read, Write};

use super::pipe::{carry, drain, end, pair};
use super::session::RECORDS_PER_KEY;
use super::{Role, is_altered};

#[test]
fn bytes_arrive_whole_however_little_the_stream_takes_at_once() {
    let mut stream = vec![0; 200_000];
    blake3::Hasher::new().finalize_xof().fill(&mut stream);
    for (room, step) in [(1, 70_000), (17, 1), (40_000, 1000), (usize::MAX, 32 << 10)] {
        // The handshake too goes a piece at a time.
        let mut ends = [Role::Client, Role::Server].map(|role| end(role, "key", ""));
        ends.iter_mut().for_each(|end| end.inner_mut().room = room);
        let ([writer, reader], mut counted, mut received) = (&mut ends, 0, Vec::new());
        for turn in 0..2 * stream.len() {
            // A writer may offer less than it did before.
            let offer = &stream[counted..stream.len().min(counted + 1 + turn * 7919 % 90_000)];
            counted += writer.write(offer).unwrap_or(0);
            carry(writer, reader);
            let (bytes, error) = drain(reader, step.min(stream.len() - received.len()).max(1));
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            received.extend(bytes);
            assert!(received.len() >= counted, "bytes were counted that had not left");
            carry(reader, writer);
            if counted == stream.len() {
                break;
            }
        }
        assert!(received == stream);
    }
}

#[test]
fn any_altered_bit_stops_the_stream_at_its_record() {
    let record_len = 2 + "first".len() + 16;
    for bit in 0..8 * record_len {
        let [mut client, mut server] = pair();
        for text in ["first", "other"].into_iter().chain(["last"; 2000]) {
            client.write_all(text.as_bytes()).unwrap();
        }
        client.inner_mut().written[record_len + bit / 8] ^= 1 << (bit % 8);
        carry(&mut client, &mut server);
        let (bytes, error) = drain(&mut server, 3 + bit % 4);
        assert!(bytes == b"first" && is_altered(&error), "bit {bit}: {error}");
        assert!(is_altered(&server.read(&mut [0; 9]).unwrap_err()));
        assert!(is_altered(&server.write(b"reply").unwrap_err()));
    }
}

#[test]
fn a_record_is_of_no_use_in_the_other_direction_or_on_another_connection() {
    let ([mut client, _], [_, mut stranger]) = (pair(), pair());
    client.write_all(b"text").unwrap();
    let record = client.inner().written.clone();
    for end in [&mut client, &mut stranger] {
        end.inner_mut().arrived.extend(&record);
        let mut buffer = [0; 4];
        assert!(is_altered(&end.read(&mut buffer).unwrap_err()) && buffer == [0; 4]);
    }
}

#[test]
fn a_server_says_nothing_to_another_secret_or_context() {
    for (secret, context) in [("other", "here"), ("key", "elsewhere")] {
        let mut client = end(Role::Client, secret, context);
        let mut server = end(Role::Server, "key", "here");
        assert_eq!(client.write(b"text").unwrap_err().kind(), ErrorKind::WouldBlock);
        carry(&mut client, &mut server);
        assert!(is_altered(&server.write(b"text").unwrap_err()));
        assert!(server.inner().written.is_empty());
    }
}

#[test]
fn both_ends_change_keys_at_the_same_record() {
    let [mut client, mut server] = pair();
    let stream = Vec::from_iter((0..RECORDS_PER_KEY + 10).map(|index| index as u8));
    stream.chunks(1).for_each(|byte| client.write_all(byte).unwrap());
    carry(&mut client, &mut server);
    assert!(drain(&mut server, 1).0 == stream);
}
