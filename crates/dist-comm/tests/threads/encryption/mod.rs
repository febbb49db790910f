//! Each kind of connection that can be encrypted, through a proxy that reads it and meddles with it.

mod links;
mod mlx_ring;
mod store;

use std::ops::Range;
use std::time::Duration;

use dist_comm::{Communicator, Error, ErrorKind, Options};
use dist_env::Key;

use crate::proxy::Meddling;
use crate::world::on_threads;

const TEXT: &[u8] = b"not for the network's eyes";
/// The lengths of records that can only be part of a long payload.
const LONG: Range<usize> = 10_000..usize::MAX;

fn key() -> Key {
    Key::new("correct-horse-battery-staple")
}

fn options(encrypts: bool) -> Options {
    Options::default().key(key()).encrypt(encrypts).op_timeout(Duration::from_secs(60))
}

/// Several records long, and all of them different.
fn payload() -> Vec<u8> {
    (0..5000_u32).flat_map(|index| [TEXT, &index.to_le_bytes()].concat()).collect()
}

/// Sends the payload from rank 0 to rank 1, and returns how the receive ended.
fn transfer(worlds: &[Communicator]) -> Result<(), Error> {
    let worlds = worlds.to_vec();
    let mut outcomes = on_threads(2, move |rank| {
        let (world, payload) = (&worlds[rank], payload());
        if rank == 0 {
            return world.send(&payload, 1, 0);
        }
        let mut buffer = vec![0; payload.len()];
        let outcome = world.recv(&mut buffer, 0, 0).map(drop);
        let is_right = |(&got, &sent): (&u8, &u8)| got == sent || got == 0 && outcome.is_err();
        assert!(buffer.iter().zip(&payload).all(is_right), "a stranger's bytes were received");
        outcome
    });
    outcomes.remove(1)
}

/// Panics unless the error blames rank 0, and says that its bytes were altered where that shows.
#[track_caller]
fn assert_caught(error: &Error, meddling: Meddling) {
    assert!(
        error.culprit() == Some(0) && error.to_string().contains("rank 0"),
        "{meddling:?}: {error}"
    );
    let says_so = matches!(error.kind(), ErrorKind::PeerUnreachable { reason, .. } if reason.contains("altered"));
    assert_eq!(says_so, meddling != Meddling::Cut, "{meddling:?}: {error}");
}
