//! Records on a stream that may take or give any part of one: each is a big-endian `u16` length, and
//! that many bytes. Knows no key.

use std::io::{self, Read, Write};
use std::ops::RangeInclusive;

const PREFIX: usize = size_of::<u16>();

#[derive(Debug, thiserror::Error)]
#[error(
    "bytes came that fail authentication: they were altered on the way, or their sender has another key"
)]
struct Altered;

pub(super) fn altered() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Altered)
}

/// Whether an encrypted stream failed because of bytes that its other end cannot have written.
pub fn is_altered(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Altered>())
}

/// The record that is arriving.
#[derive(Default)]
pub(super) struct Incoming {
    buffer: Vec<u8>,
    filled: usize,
}

impl Incoming {
    /// Reads the next record, whose length must be among `lengths`, and not a byte more.
    pub fn next(
        &mut self,
        from: &mut impl Read,
        lengths: RangeInclusive<usize>,
    ) -> io::Result<&[u8]> {
        self.fill(from, PREFIX)?;
        let len = usize::from(u16::from_be_bytes([self.buffer[0], self.buffer[1]]));
        if !lengths.contains(&len) {
            return Err(altered());
        }
        self.fill(from, PREFIX + len)?;
        self.filled = 0;
        Ok(&self.buffer[PREFIX..][..len])
    }

    fn fill(&mut self, from: &mut impl Read, end: usize) -> io::Result<()> {
        grow(&mut self.buffer, end);
        while self.filled < end {
            match from.read(&mut self.buffer[self.filled..end])? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => self.filled += read,
            }
        }
        Ok(())
    }
}

/// The records that have yet to leave.
#[derive(Default)]
pub(super) struct Outgoing {
    buffer: Vec<u8>,
    sent: usize,
    end: usize,
}

impl Outgoing {
    /// Adds the record that `write` puts into `room` bytes. It returns how many it used.
    pub fn push(
        &mut self,
        room: usize,
        write: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>,
    ) -> io::Result<()> {
        grow(&mut self.buffer, self.end + PREFIX + room);
        let (prefix, body) = self.buffer[self.end..].split_at_mut(PREFIX);
        let len = write(body).map_err(io::Error::other)?;
        // Noise limits a message to what fits.
        prefix.copy_from_slice(&(len as u16).to_be_bytes());
        self.end += PREFIX + len;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    pub fn flush(&mut self, to: &mut impl Write) -> io::Result<()> {
        while self.sent < self.end {
            match to.write(&self.buffer[self.sent..self.end])? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => self.sent += written,
            }
        }
        (self.sent, self.end) = (0, 0);
        Ok(())
    }
}

/// Buffers only grow, so that a connection takes what its traffic needs and zeroes that once.
pub(super) fn grow(buffer: &mut Vec<u8>, len: usize) {
    buffer.resize(buffer.len().max(len), 0);
}
