//! The text of PMI-1: lines of `name=value` fields, and how our bytes survive inside them.
//!
//! Among PMI servers, some end a value at a space, some lose or cut long ones, and one crashes on
//! an empty one. So a value travels as hex, in *chunks* that each have a key of their own. A chunk
//! starts with `m` if more follow, and with `z` if it is the last.

use std::io::{self, BufRead, Read};

const MAX_LINE: u64 = 4096;
/// The bytes in one chunk. Hex doubles them, and Slurm limits a whole request to 1,024 bytes, of
/// which the namespace may take 256.
const CHUNK_BYTES: usize = 255;

/// One message from the server.
#[derive(Debug)]
pub(crate) struct PmiMessage(String);

impl PmiMessage {
    pub fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let mut line = String::new();
        let length = from.take(MAX_LINE).read_line(&mut line)?;
        match line.strip_suffix('\n') {
            Some(line) => Ok(Self(line.to_owned())),
            None if (length as u64) < MAX_LINE => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Err(io::Error::new(io::ErrorKind::InvalidData, "the reply is too long")),
        }
    }

    /// Finds a field by name, since servers order their fields differently and add their own.
    pub fn field(&self, name: &str) -> Option<&str> {
        let mut fields = self.0.split_whitespace().filter_map(|field| field.split_once('='));
        fields.find(|&(found, _)| found == name).map(|(_, value)| value)
    }

    /// Whether this is a successful `command`. Some servers leave out a zero `rc`.
    pub fn is(&self, command: &str) -> bool {
        self.field("cmd") == Some(command) && self.field("rc").is_none_or(|rc| rc == "0")
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}

/// Encodes a value as at least one chunk, none of which is empty text.
pub(crate) fn to_chunks(value: &[u8]) -> impl Iterator<Item = String> {
    let count = value.len().div_ceil(CHUNK_BYTES).max(1);
    (1..=count).map(move |nth| {
        let bytes = &value[(nth - 1) * CHUNK_BYTES..value.len().min(nth * CHUNK_BYTES)];
        format!("{}{}", if nth < count { 'm' } else { 'z' }, hex::encode(bytes))
    })
}

/// Decodes a chunk into its bytes, and whether more chunks follow.
pub(crate) fn from_chunk(chunk: &str) -> Option<(Vec<u8>, bool)> {
    let (mark, digits) = chunk.split_at_checked(1)?;
    let bytes = hex::decode(digits).ok()?;
    match mark {
        "m" if bytes.len() == CHUNK_BYTES => Some((bytes, true)),
        "z" => Some((bytes, false)),
        _ => None,
    }
}
