//! The messages that the ranks of a device communicator send each other on its private host
//! communicator. Nothing here blocks.

use std::panic::Location;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Communicator, Request};
use crate::types::{Call, Cause, ErrorKind, ExitReason, Kind};

/// The tag of the audit's messages.
pub(super) const NOTES: u32 = 0;
/// The tag of those that confirm calls.
pub(super) const VOUCHERS: u32 = 1;

/// A peer that has left shows only where a rank listens to it.
pub(super) fn send(host: &Communicator, peer: usize, tag: u32, value: &impl Serialize) {
    let call = Call::unnumbered(Kind::Send, Location::caller());
    host.send_detached(call, postcard::to_stdvec(value).unwrap_or_default(), peer, tag);
}

/// What a receive from `peer` that is over has brought.
pub(super) fn read<T: DeserializeOwned>(heard: Request<Vec<u8>>, peer: usize) -> Result<T, Cause> {
    // A receive from a rank that has left fails nothing on the host, but here a call would wait for
    // ever. Any other error has failed the communicator already.
    let bytes = heard.wait().map_err(|error| match error.kind() {
        ErrorKind::PeerLeft { .. } => Cause::Exited(peer, ExitReason::Left),
        _ => Cause::Failed(peer, error.to_string()),
    })?;
    postcard::from_bytes(&bytes)
        .map_err(|_| Cause::Failed(peer, "it sent a message that makes no sense".into()))
}
