//! The pipe on which a rank tells its supervisor that a peer, not it, is at fault.
//!
//! The order of exits cannot tell: a rank that panics may still be unwinding when the
//! ranks that it brought down are gone. A note is written before the error is returned, so
//! it always arrives before its writer's exit. Notes are advice, and may be lost.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

/// A pipe keeps so short a write whole, so the notes of several ranks never mix.
const NOTE_SIZE: usize = 8;

/// A call of rank `witness` failed, and rank `culprit` is at fault.
#[derive(Debug, PartialEq)]
pub(crate) struct Note {
    pub witness: usize,
    pub culprit: usize,
}

impl Note {
    fn encode(&self) -> [u8; NOTE_SIZE] {
        ((self.witness as u64) << 32 | self.culprit as u64).to_le_bytes()
    }

    fn decode(bytes: [u8; NOTE_SIZE]) -> Self {
        let both = u64::from_le_bytes(bytes);
        Self { witness: (both >> 32) as usize, culprit: both as u32 as usize }
    }
}

/// The supervisor's side. All ranks share one pipe, which costs no descriptor per rank.
pub(crate) struct Inbox {
    reader: PipeReader,
    writer: PipeWriter,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Self { reader, writer })
    }

    /// The descriptor that ranks must inherit.
    pub fn writer(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }

    /// What [`Outbox::parse`] needs, as `FD:INODE`.
    pub fn address(&self) -> io::Result<String> {
        Ok(format!("{}:{}", self.writer.as_raw_fd(), rustix::fs::fstat(&self.writer)?.st_ino))
    }

    /// The notes that have arrived, up to as many as a pipe holds.
    pub fn take(&self) -> Vec<Note> {
        let mut bytes = [0; NOTE_SIZE];
        let next = || {
            let whole = rustix::io::read(&self.reader, &mut bytes) == Ok(NOTE_SIZE);
            whole.then(|| Note::decode(bytes))
        };
        std::iter::from_fn(next).take((64 << 10) / NOTE_SIZE).collect()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

/// A rank's side.
#[derive(Clone, Copy)]
pub(crate) struct Outbox {
    fd: RawFd,
    inode: u64,
}

impl Outbox {
    pub fn parse(address: &str) -> Option<Self> {
        let (fd, inode) = address.split_once(':')?;
        Some(Self { fd: fd.parse().ok().filter(|&fd| fd >= 0)?, inode: inode.parse().ok()? })
    }

    /// Never blocks. Does nothing if a wrapper closed the pipe, and the number now means a file.
    pub fn send(&self, note: &Note) {
        // SAFETY: the number is not negative. Until it has proved to be the inherited pipe,
        // which nothing in this process owns or closes, it is used only for `fstat`.
        let fd = unsafe { BorrowedFd::borrow_raw(self.fd) };
        let is_ours = rustix::fs::fstat(fd).is_ok_and(|stat| {
            rustix::fs::FileType::from_raw_mode(stat.st_mode).is_fifo() && stat.st_ino == self.inode
        });
        if is_ours {
            let _ = rustix::io::write(fd, &note.encode());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pipe_loses_notes_but_blocks_nobody() {
        let inbox = Inbox::new().unwrap();
        let outbox = Outbox::parse(&inbox.address().unwrap()).unwrap();
        (0..200_000).for_each(|witness| outbox.send(&Note { witness, culprit: 70_000 }));
        assert_eq!(inbox.take()[3], Note { witness: 3, culprit: 70_000 });
    }

    #[test]
    fn a_reused_descriptor_is_not_written_to() {
        let (inbox, other) = (Inbox::new().unwrap(), Inbox::new().unwrap());
        let mut outbox = Outbox::parse(&inbox.address().unwrap()).unwrap();
        outbox.fd = other.writer().as_raw_fd();
        outbox.send(&Note { witness: 0, culprit: 1 });
        assert_eq!(other.take(), []);
    }
}
