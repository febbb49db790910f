//! The pipe on which a rank *blames* a peer: it tells its supervisor that one of its calls failed
//! because of that peer.
//!
//! The supervisor needs this to find a job's root cause. The order of exits does not show it, since
//! a rank that panics may still be unwinding after the ranks that it made fail have exited. A rank
//! writes its message before the call returns the error, so the message always arrives before that
//! rank's exit. A rank that goes on by shrinking withdraws its blame, since that peer does not explain
//! how it ends. Messages are only hints, and may be lost.
//!
//! The job's post-mortem comes the same way, in messages that each have a few bytes of its text.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use dist_comm::Options;
use dist_env::{Contract, Launcher, Vars, var};
use dist_rdzv::guest::UnlockedStderr;

/// A write this short to a pipe is atomic, so the messages of several ranks never mix.
const MESSAGE_SIZE: usize = 8;
/// The last byte of a message that begins a post-mortem, and of one that continues it. In a blame that is
/// the highest byte of a rank, which is far smaller.
const FIRST_TEXT: u8 = 0xfe;
const MORE_TEXT: u8 = 0xff;
const MAX_POST_MORTEM: usize = 16 << 10;
/// The longest write that every system makes atomic.
const ATOMIC: usize = 512;

/// Travels in place of a culprit, when there is none.
const NOBODY: u32 = u32::MAX;

/// A call of rank `reporter` failed, and rank `culprit` is at fault. With no culprit, the reporter
/// has recovered from its failures so far.
#[derive(Debug, PartialEq)]
pub(crate) struct BlameMessage {
    pub reporter: usize,
    pub culprit: Option<usize>,
}

impl BlameMessage {
    fn encode(&self) -> [u8; MESSAGE_SIZE] {
        let culprit = self.culprit.map_or(NOBODY, |rank| rank as u32);
        ((self.reporter as u64) << 32 | u64::from(culprit)).to_le_bytes()
    }

    fn decode(bytes: [u8; MESSAGE_SIZE]) -> Self {
        let both = u64::from_le_bytes(bytes);
        let culprit = (both as u32 != NOBODY).then_some(both as u32 as usize);
        Self { reporter: (both >> 32) as usize, culprit }
    }
}

/// The supervisor's end. All ranks write to one pipe, so the supervisor needs no descriptor per
/// rank.
pub(crate) struct BlameReceiver {
    reader: PipeReader,
    writer: PipeWriter,
    /// The text of the last post-mortem, and when it began to arrive.
    post_mortem: Option<(Vec<u8>, Instant)>,
}

impl BlameReceiver {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Self { reader, writer, post_mortem: None })
    }

    /// The descriptor that ranks must inherit.
    pub fn writer(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }

    /// The value for `DIST_SUPERVISOR_FD`, as `FD:INODE`, which [`BlameSender::parse`] reads.
    pub fn address(&self) -> io::Result<String> {
        Ok(format!("{}:{}", self.writer.as_raw_fd(), rustix::fs::fstat(&self.writer)?.st_ino))
    }

    /// The blames that have arrived, up to as many as a pipe holds.
    pub fn take(&mut self) -> Vec<BlameMessage> {
        let (mut bytes, mut blames) = ([0; MESSAGE_SIZE], Vec::new());
        for _ in 0..(64 << 10) / MESSAGE_SIZE {
            if rustix::io::read(&self.reader, &mut bytes) != Ok(MESSAGE_SIZE) {
                break;
            }
            let [piece @ .., kind] = bytes;
            match (kind, &mut self.post_mortem) {
                (FIRST_TEXT, post_mortem) => *post_mortem = Some((piece.to_vec(), Instant::now())),
                (MORE_TEXT, Some((text, _))) if text.len() < MAX_POST_MORTEM => text.extend(piece),
                (MORE_TEXT, _) => {}
                _ => blames.push(BlameMessage::decode(bytes)),
            }
        }
        blames
    }

    /// The last that [`take`](Self::take) has read.
    pub fn post_mortem(&self) -> Option<String> {
        let (text, _) = self.post_mortem.as_ref()?;
        Some(String::from_utf8_lossy(text).trim_end_matches('\0').to_owned())
    }

    pub fn forget_post_mortem_older_than(&mut self, age: Duration) {
        self.post_mortem.take_if(|(_, arrived)| arrived.elapsed() > age);
    }
}

impl AsFd for BlameReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

/// A rank's end.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BlameSender {
    fd: RawFd,
    inode: u64,
}

impl BlameSender {
    pub fn parse(address: &str) -> Option<Self> {
        let (fd, inode) = address.split_once(':')?;
        Some(Self { fd: fd.parse().ok().filter(|&fd| fd >= 0)?, inode: inode.parse().ok()? })
    }

    /// Sends without blocking. A wrapper program may have closed the pipe, and its number may now
    /// belong to another file, so nothing is written unless the inode matches.
    fn write(&self, bytes: &[u8]) -> bool {
        // SAFETY: the number is not negative. Until it has proved to be the inherited pipe,
        // which nothing in this process owns or closes, it is used only for `fstat`.
        let fd = unsafe { BorrowedFd::borrow_raw(self.fd) };
        let is_ours = rustix::fs::fstat(fd).is_ok_and(|stat| {
            rustix::fs::FileType::from_raw_mode(stat.st_mode).is_fifo() && stat.st_ino == self.inode
        });
        is_ours && rustix::io::write(fd, bytes).is_ok()
    }

    pub fn send(&self, message: &BlameMessage) {
        self.write(&message.encode());
    }

    /// Returns whether all of it was sent.
    pub fn send_post_mortem(&self, text: &str) -> bool {
        let text = &text.as_bytes()[..text.floor_char_boundary(MAX_POST_MORTEM)];
        let encode = |(index, piece): (usize, &[u8])| {
            let mut message = [0; MESSAGE_SIZE];
            message[..piece.len()].copy_from_slice(piece);
            message[MESSAGE_SIZE - 1] = if index == 0 { FIRST_TEXT } else { MORE_TEXT };
            message
        };
        let messages = Vec::from_iter(text.chunks(MESSAGE_SIZE - 1).enumerate().flat_map(encode));
        messages.chunks(ATOMIC).all(|bytes| self.write(bytes))
    }
}

/// Speaks for one rank to its supervisor. Under any other launcher, blame goes nowhere.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Reporter {
    rank: usize,
    sender: Option<BlameSender>,
}

impl Reporter {
    pub fn new(contract: &Contract, vars: &Vars) -> Self {
        let address =
            vars.get(var::SUPERVISOR_FD).filter(|_| contract.launcher == Launcher::Distworld);
        Self {
            rank: contract.rank,
            sender: address.and_then(|it| BlameSender::parse(it.to_str()?)),
        }
    }

    /// Makes a world that is joined with `options` report its failures here.
    pub fn attach(self, options: Options) -> Options {
        let options = options.on_failure(move |culprit| self.report(Some(culprit)));
        options.on_post_mortem(move |text| self.post_mortem(&text))
    }

    /// Blames `culprit`, or with `None` withdraws the blame so far.
    pub fn report(&self, culprit: Option<usize>) {
        if let Some(sender) = &self.sender {
            sender.send(&BlameMessage { reporter: self.rank, culprit });
        }
    }

    /// Gives a post-mortem to the supervisor for its report, or else prints it.
    pub fn post_mortem(&self, text: &str) {
        if !self.sender.is_some_and(|sender| sender.send_post_mortem(text)) {
            let _ = UnlockedStderr.write_all(format!("distworld: {text}\n").as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pipe_loses_messages_but_blocks_nobody() {
        let mut receiver = BlameReceiver::new().unwrap();
        let sender = BlameSender::parse(&receiver.address().unwrap()).unwrap();
        (0..200_000)
            .for_each(|reporter| sender.send(&BlameMessage { reporter, culprit: Some(70_000) }));
        assert_eq!(receiver.take()[3], BlameMessage { reporter: 3, culprit: Some(70_000) });
    }

    #[test]
    fn the_last_post_mortem_arrives_whole_between_blames() {
        let mut receiver = BlameReceiver::new().unwrap();
        let sender = BlameSender::parse(&receiver.address().unwrap()).unwrap();
        let (blame, text) =
            (BlameMessage { reporter: 1, culprit: Some(2) }, "größer\n".repeat(200));
        assert!(sender.send_post_mortem("an earlier one"));
        sender.send(&blame);
        assert!(sender.send_post_mortem(&text));
        assert_eq!(receiver.take(), [blame]);
        assert_eq!(receiver.post_mortem(), Some(text));
    }

    #[test]
    fn a_reused_descriptor_is_not_written_to() {
        let (receiver, mut other) = (BlameReceiver::new().unwrap(), BlameReceiver::new().unwrap());
        let mut sender = BlameSender::parse(&receiver.address().unwrap()).unwrap();
        sender.fd = other.writer().as_raw_fd();
        sender.send(&BlameMessage { reporter: 0, culprit: Some(1) });
        assert_eq!(other.take(), []);
    }
}
