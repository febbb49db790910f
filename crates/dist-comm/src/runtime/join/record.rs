//! What processes tell each other before they have a connection, marked with the build that wrote it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::PROTOCOL_VERSION;

/// Begins every record. Data travels in the host's layout, so word size and byte order must agree too.
pub(super) const FORMAT: [u8; 8] = [
    b'd',
    b'i',
    b's',
    b't',
    PROTOCOL_VERSION,
    usize::BITS as u8,
    cfg!(target_endian = "big") as u8,
    0,
];

/// What a process has, if its record cannot be read.
pub(super) const OTHER_BUILD: &str =
    "another version of distworld, word size or byte order; run one build everywhere";

pub(super) fn encode(record: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(record, FORMAT.to_vec()).expect("our records have no part that can fail")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&FORMAT)?).ok()
}
