//! The messages that the ranks of a device communicator send each other on its private host
//! communicator. Nothing here blocks.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Communicator, Request};
use crate::types::{Cause, ErrorKind, ExitReason, Status};

/// The tag of the consistency check's descriptions of sends and receives.
pub(super) const CHECK_TAG: u32 = 0;
/// The tag of acknowledgements.
pub(super) const ACK_TAG: u32 = 1;

/// A receive of one of these messages.
pub(super) type Receive = Request<(Vec<u8>, Status)>;

/// Sends `value` in the background. It is no error if `peer` has left: only a receive reports that.
pub(super) fn send(host: &Communicator, peer: usize, tag: u32, value: &impl Serialize) {
    host.nonblocking().send(postcard::to_stdvec(value).unwrap_or_default(), peer, tag).discard();
}

/// Decodes the message of a finished receive from `peer`.
pub(super) fn read<T: DeserializeOwned>(receive: Receive, peer: usize) -> Result<T, Cause> {
    // A receive from a rank that has left does not fail the host communicator. The device call
    // would wait for ever, though, so it becomes a cause of failure here. Any other error has
    // already failed the host communicator.
    let (bytes, _) = receive.wait().map_err(|error| match error.kind() {
        ErrorKind::PeerLeft { .. } => Cause::Exited(peer, ExitReason::Left),
        _ => Cause::Failed(peer, error.to_string()),
    })?;
    postcard::from_bytes(&bytes)
        .map_err(|_| Cause::Failed(peer, "it sent a message that makes no sense".into()))
}
