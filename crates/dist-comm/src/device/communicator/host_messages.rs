//! The messages that the ranks of a device communicator send each other on its private host
//! communicator. Nothing here blocks.

use std::panic::Location;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Communicator, Request};
use crate::types::{Call, Cause, ErrorKind, ExitReason, Kind};

/// The tag of the consistency check's descriptions of sends and receives.
pub(super) const CHECK_TAG: u32 = 0;
/// The tag of acknowledgements.
pub(super) const ACK_TAG: u32 = 1;

/// Sends `value` in the background. It is no error if `peer` has left: only a receive reports that.
pub(super) fn send(host: &Communicator, peer: usize, tag: u32, value: &impl Serialize) {
    let call = Call::unnumbered(Kind::Send, Location::caller());
    host.send_detached(call, postcard::to_stdvec(value).unwrap_or_default(), peer, tag);
}

/// Decodes the message of a finished receive from `peer`.
pub(super) fn read<T: DeserializeOwned>(
    receive: Request<Vec<u8>>,
    peer: usize,
) -> Result<T, Cause> {
    // A receive from a rank that has left does not fail the host communicator. The device call
    // would wait for ever, though, so it becomes a cause of failure here. Any other error has
    // already failed the host communicator.
    let bytes = receive.wait().map_err(|error| match error.kind() {
        ErrorKind::PeerLeft { .. } => Cause::Exited(peer, ExitReason::Left),
        _ => Cause::Failed(peer, error.to_string()),
    })?;
    postcard::from_bytes(&bytes)
        .map_err(|_| Cause::Failed(peer, "it sent a message that makes no sense".into()))
}
