//! Decides where the ranks' output goes, and carries it there.
//!
//! A rank's stderr always passes through the supervisor, so that a report can quote it. Its stdout
//! does only when an option needs that; otherwise the rank writes directly to the supervisor's.

mod forwarder;
pub(crate) mod lines;
pub(crate) mod tail;
mod terminal;

use std::io::{self, IsTerminal, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use dist_rdzv::guest::spawn_thread;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::error::Error;
use forwarder::{Forwarded, ForwarderInput, Source, Stream};
pub(crate) use terminal::{input_for_rank_zero, is_in_background};

/// How long an unfinished line, such as a prompt, is held back.
const FLUSH_DELAY: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Default)]
pub(crate) struct OutputOptions {
    pub prefix: bool,
    pub log_dir: Option<PathBuf>,
    /// Print with the standard macros, which a test runner captures.
    pub for_tests: bool,
}

impl OutputOptions {
    pub fn forwards_stdout(&self) -> bool {
        self.prefix || self.log_dir.is_some()
    }

    fn log_path(&self, rank: usize) -> Option<PathBuf> {
        Some(self.log_dir.as_ref()?.join(format!("rank-{rank}.log")))
    }

    /// Empties the logs of `ranks`. Restarts then append to them.
    pub fn create_logs(&self, ranks: std::ops::Range<usize>) -> Result<(), Error> {
        let Some(dir) = &self.log_dir else { return Ok(()) };
        let failed = |path: &PathBuf| Error::io(format!("create {}", path.display()));
        std::fs::create_dir_all(dir).map_err(failed(dir))?;
        for path in ranks.filter_map(|rank| self.log_path(rank)) {
            std::fs::File::create(&path).map_err(failed(&path))?;
        }
        Ok(())
    }
}

/// The output of one generation of ranks. Writing it blocks if whoever reads the supervisor's
/// output has stopped reading, so a thread of its own does that, and the supervisor stays free to
/// end the job.
pub(crate) struct Output {
    options: OutputOptions,
    inputs: mpsc::Sender<ForwarderInput>,
    /// Wakes the thread from `poll`. A byte says that `inputs` has a new item, and closing the pipe
    /// asks the thread to finish.
    doorbell: Option<PipeWriter>,
    thread: Option<JoinHandle<Forwarded>>,
    /// The pseudo-terminal that is rank 0's stderr, if it has one.
    pty: Option<OwnedFd>,
}

impl Output {
    pub fn start(options: &OutputOptions) -> io::Result<Self> {
        let (inputs, receiver) = mpsc::channel();
        let (doorbell_reader, doorbell) = io::pipe()?;
        let forwarder = forwarder::Forwarder::new(options);
        // With signals blocked, a write past `ulimit -f` or to a closed pipe is an error, and does
        // not kill the supervisor.
        let forward = move || forwarder.run(&doorbell_reader, &receiver);
        let thread = Some(spawn_thread("dist-output", forward)?);
        let (options, doorbell) = (options.clone(), Some(doorbell));
        Ok(Self { options, inputs, doorbell, thread, pty: None })
    }

    /// Directs the output of `command`, which is to be started as `rank`.
    pub fn connect(&mut self, rank: usize, command: &mut Command) -> io::Result<()> {
        if self.options.forwards_stdout() {
            let (reader, writer) = io::pipe()?;
            command.stdout(writer);
            // C's stdio flushes a pipe in mid-line, so showing an unfinished line can split it. Do
            // that only for a terminal, where a user may be waiting for a prompt.
            let flush_delay = io::stdout().is_terminal().then_some(FLUSH_DELAY);
            self.add(rank, Stream::Stdout, reader.into(), flush_delay)?;
        }
        if rank == 0
            && !self.options.forwards_stdout()
            && let Some((reader, writer)) = terminal::open_pty()
        {
            command.stderr(writer);
            self.pty = Some(reader.try_clone()?);
            return self.add(rank, Stream::Stderr, reader, Some(Duration::from_millis(10)));
        }
        command.stderr(self.pipe(rank, Stream::Stderr)?);
        Ok(())
    }

    /// A pipe whose lines reach our stdout whole, among those of other pipes.
    pub fn stdout_pipe(&mut self) -> io::Result<PipeWriter> {
        self.pipe(0, Stream::Stdout)
    }

    /// The same for our stderr.
    pub fn stderr_pipe(&mut self) -> io::Result<PipeWriter> {
        self.pipe(0, Stream::Stderr)
    }

    fn pipe(&mut self, rank: usize, stream: Stream) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        self.add(rank, stream, reader.into(), Some(FLUSH_DELAY)).map(|()| writer)
    }

    fn add(
        &mut self,
        rank: usize,
        stream: Stream,
        reader: OwnedFd,
        flush_delay: Option<Duration>,
    ) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&reader, true)?;
        let source = Source::new(rank, stream, reader, flush_delay, self.options.log_path(rank));
        self.send(ForwarderInput::Source(source))
    }

    /// As [`print_message`], but never waits for whoever reads our stderr.
    pub fn print_message(&mut self, message: String) {
        let _ = self.send(ForwarderInput::Message(message));
    }

    fn send(&mut self, input: ForwarderInput) -> io::Result<()> {
        self.inputs.send(input).map_err(|_| io::Error::other("the output thread has ended"))?;
        self.doorbell.iter_mut().try_for_each(|doorbell| doorbell.write_all(&[0]))
    }

    /// Passes on a change in the size of the user's terminal.
    pub fn resize(&self) {
        self.pty.iter().for_each(terminal::copy_size);
    }

    /// Copies what is left.
    pub fn finish(&mut self) -> Forwarded {
        self.doorbell = None;
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Whether our stdout is a pipe whose reader has left.
pub(crate) fn has_reader_left() -> bool {
    let stdout = io::stdout();
    let mut polled = [PollFd::new(&stdout, PollFlags::OUT)];
    let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
    polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Prints a message of our own on stderr, in one write so that no rank's line splits it.
pub(crate) fn print_message(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("distworld: {message}\n").as_bytes());
}

/// Prints a warning on stderr.
pub fn warn(warning: impl std::fmt::Display) {
    print_message(format_args!("warning: {warning}"));
}
