//! The thread that copies the ranks' pipes to our own output and to the log files.
//!
//! It sleeps in `poll` while the ranks are quiet, and holds at most one line per pipe.

use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::{self, PipeReader, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::lines::{LineBuffer, LinePrefixer};
use super::tail::Tail;
use super::{OutputOptions, print_message};
use crate::wait;

const CHUNK: usize = 64 << 10;
/// The most that is read from one stream after the ranks have ended. It is more than any pipe
/// holds, so nothing of theirs is lost, but a daemon that keeps writing cannot hold us up for ever.
const MAX_LAST_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

/// What the supervisor sends to the thread.
pub(super) enum ForwarderInput {
    /// A new stream to forward.
    Source(Source),
    /// A message of the supervisor's own, to print on stderr.
    Message(String),
}

/// One stream of one rank.
pub(super) struct Source {
    rank: usize,
    stream: Stream,
    /// `None` once the stream has ended.
    reader: Option<OwnedFd>,
    log: Option<PathBuf>,
    pending: LineBuffer,
    flush_delay: Option<Duration>,
    /// When the unfinished line is due to be shown. Without a `flush_delay`, it never is.
    flush_at: Option<Instant>,
    tail: Tail,
}

impl Source {
    pub fn new(
        rank: usize,
        stream: Stream,
        reader: OwnedFd,
        flush_delay: Option<Duration>,
        log: Option<PathBuf>,
    ) -> Self {
        let (reader, pending, tail) = (Some(reader), LineBuffer::default(), Tail::default());
        Self { rank, stream, reader, log, pending, flush_delay, flush_at: None, tail }
    }

    /// Opens the log for each write, since keeping it open would cost another descriptor per rank.
    fn append_to_log(&self, bytes: &[u8]) -> io::Result<()> {
        let Some(path) = &self.log else { return Ok(()) };
        OpenOptions::new().create(true).append(true).open(path)?.write_all(bytes)
    }
}

/// What is left to report when all output has been copied.
#[derive(Default)]
pub(crate) struct Forwarded {
    /// Each rank's last lines of stderr, in order of connection.
    pub tails: Vec<Vec<String>>,
    /// Why some output could not be written.
    pub lost: Option<String>,
}

pub(super) struct Forwarder {
    /// One for stdout and one for stderr, if lines get a prefix.
    prefixers: Option<[LinePrefixer; 2]>,
    for_tests: bool,
    chunk: Vec<u8>,
    /// The first failure to write.
    lost: Option<String>,
}

impl Forwarder {
    pub fn new(options: &OutputOptions) -> Self {
        let prefixers = options.prefix.then(Default::default);
        Self { prefixers, for_tests: options.for_tests, chunk: vec![0; CHUNK], lost: None }
    }

    /// Copies until `doorbell` closes.
    pub fn run(mut self, doorbell: &PipeReader, inputs: &Receiver<ForwarderInput>) -> Forwarded {
        let mut sources: Vec<Source> = Vec::new();
        let mut open = true;
        while open {
            let readers = sources.iter().filter_map(|source| Some(source.reader.as_ref()?.as_fd()));
            let deadline = sources.iter().filter_map(|source| source.flush_at).min();
            let mut ready = wait::readable(readers.chain([doorbell.as_fd()]), deadline).into_iter();
            let now = Instant::now();
            for source in sources.iter_mut().filter(|source| source.reader.is_some()) {
                if ready.next() == Some(true) {
                    self.copy(source);
                }
                if source.flush_at.is_some_and(|due| due <= now) {
                    self.flush(source);
                }
            }
            if ready.next() == Some(true) {
                open = rustix::io::read(doorbell, &mut self.chunk[..]) != Ok(0);
                for input in inputs.try_iter() {
                    match input {
                        ForwarderInput::Source(source) => sources.push(source),
                        ForwarderInput::Message(message) => print_message(message),
                    }
                }
            }
        }
        for source in &mut sources {
            let mut copied = 0;
            while let count @ 1.. = self.copy(source)
                && copied < MAX_LAST_BYTES
            {
                copied += count;
            }
            self.flush(source);
        }
        let stderr = sources.into_iter().filter(|source| source.stream == Stream::Stderr);
        Forwarded { tails: stderr.map(|source| source.tail.lines()).collect(), lost: self.lost }
    }

    /// Reads once, shows the finished lines, and returns the count of bytes read.
    fn copy(&mut self, source: &mut Source) -> usize {
        let Some(reader) = &source.reader else { return 0 };
        let count =
            match rustix::io::retry_on_intr(|| rustix::io::read(reader, &mut self.chunk[..])) {
                Ok(count @ 1..) => count,
                Err(Errno::AGAIN) => return 0,
                // A pipe ends with a read of 0 bytes, and a pseudo-terminal with an error.
                Ok(0) | Err(_) => {
                    self.flush(source);
                    source.reader = None;
                    return 0;
                }
            };
        if source.stream == Stream::Stderr {
            source.tail.push(&self.chunk[..count]);
        }
        let lines = source.pending.push(&self.chunk[..count]);
        let waiting_since = source.flush_at.filter(|_| lines.is_empty());
        let due = waiting_since.or_else(|| Some(Instant::now() + source.flush_delay?));
        source.flush_at = due.filter(|_| !source.pending.is_empty());
        self.show(source, lines);
        count
    }

    fn flush(&mut self, source: &mut Source) {
        source.flush_at = None;
        let rest = source.pending.take();
        self.show(source, rest);
    }

    fn show(&mut self, source: &mut Source, mut bytes: Vec<u8>) {
        if bytes.is_empty() {
            return;
        }
        if let Err(error) = source.append_to_log(&bytes) {
            self.record_loss(source.log.take().unwrap_or_default().display(), &error);
        }
        if let Some(prefixers) = &mut self.prefixers {
            bytes = prefixers[source.stream as usize].prefix(source.rank, &bytes);
        }
        let (name, written) = match (source.stream, self.for_tests) {
            (Stream::Stdout, true) => return print!("{}", String::from_utf8_lossy(&bytes)),
            (Stream::Stderr, true) => return eprint!("{}", String::from_utf8_lossy(&bytes)),
            (Stream::Stdout, false) => ("standard output", write_all(io::stdout().as_fd(), &bytes)),
            (Stream::Stderr, false) => ("standard error", write_all(io::stderr().as_fd(), &bytes)),
        };
        let Err(error) = written else { return };
        // A reader that has left, as `head` does, wants no more, so nothing is lost.
        let has_reader_left = error.kind() == io::ErrorKind::BrokenPipe;
        if !has_reader_left {
            self.record_loss(name, &error);
        }
        // Closing the rank's pipe fails its next write, as if it had written to ours directly. Few
        // programs stop for a full disk under stderr, so that alone does not end a rank.
        if has_reader_left || source.stream == Stream::Stdout {
            (source.reader, source.flush_at) = (None, None);
        }
    }

    /// Tells the user at once, since the job may run on for days, and remembers it for the report.
    fn record_loss(&mut self, place: impl Display, error: &io::Error) {
        if self.lost.is_none() {
            print_message(self.lost.insert(format!("cannot write to {place}: {error}")));
        }
    }
}

/// Like std's `write_all`, but waits for room if the descriptor is nonblocking, which any program
/// that shares it can make it.
fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
