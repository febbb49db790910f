//! The text of PMI-1: lines of `name=value` fields, and how our bytes survive inside them.
//!
//! Servers end a value at a space, lose or cut long ones, and one crashes on an empty one. So a
//! value travels as hex, in pieces, each with a leading mark that says whether more follow.

use std::io::{self, BufRead, Read};

const MAX_LINE: u64 = 4096;
/// Slurm limits a whole request to 1,024 bytes, of which the namespace may take 256.
const PIECE_BYTES: usize = 255;

/// One message from the server.
#[derive(Debug)]
pub(crate) struct Line(String);

impl Line {
    pub fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let mut line = String::new();
        let length = from.take(MAX_LINE).read_line(&mut line)?;
        match line.strip_suffix('\n') {
            Some(line) => Ok(Self(line.to_owned())),
            None if (length as u64) < MAX_LINE => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Err(io::Error::new(io::ErrorKind::InvalidData, "the reply is too long")),
        }
    }

    /// Servers order their fields differently, and add their own.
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

/// At least one piece, none of them empty.
pub(crate) fn to_pieces(value: &[u8]) -> impl Iterator<Item = String> {
    let count = value.len().div_ceil(PIECE_BYTES).max(1);
    (1..=count).map(move |nth| {
        let bytes = &value[(nth - 1) * PIECE_BYTES..value.len().min(nth * PIECE_BYTES)];
        format!("{}{}", if nth < count { 'm' } else { 'z' }, hex::encode(bytes))
    })
}

/// A piece's bytes, and whether more pieces follow.
pub(crate) fn from_piece(piece: &str) -> Option<(Vec<u8>, bool)> {
    let (mark, digits) = piece.split_at_checked(1)?;
    let bytes = hex::decode(digits).ok()?;
    match mark {
        "m" if bytes.len() == PIECE_BYTES => Some((bytes, true)),
        "z" => Some((bytes, false)),
        _ => None,
    }
}
