//! Decides where the ranks' output goes, and carries it there.
//!
//! Standard error always passes through us, so that a report can quote it. Standard output
//! does only when an option needs it; otherwise ranks write to ours directly.

pub(crate) mod lines;
mod relay;
mod terminal;

use std::io::{self, IsTerminal, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use crate::error::Error;
use relay::{Arrival, Source, Stream};
pub(crate) use terminal::input_for_rank_zero;

/// How long an unfinished line, such as a prompt, is held back.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    pub prefix: bool,
    pub log_dir: Option<PathBuf>,
    /// Print with the standard macros, which a test runner captures.
    pub for_tests: bool,
}

impl Options {
    pub fn relays_stdout(&self) -> bool {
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

/// The output of one generation of ranks. A thread of its own copies it, so that a reader
/// who has stopped reading cannot keep the supervisor from ending the job.
pub(crate) struct Output {
    options: Options,
    arrivals: mpsc::Sender<Arrival>,
    /// A byte announces an arrival. Closing it asks the thread to finish.
    doorbell: Option<PipeWriter>,
    thread: Option<JoinHandle<Vec<Vec<String>>>>,
    stand_in: Option<OwnedFd>,
}

impl Output {
    pub fn start(options: &Options) -> io::Result<Self> {
        let (arrivals, inbox) = mpsc::channel();
        let (bell, doorbell) = io::pipe()?;
        let relay = relay::Relay::new(options);
        let thread = std::thread::Builder::new().name("dist-output".into());
        let thread = Some(thread.spawn(move || relay.run(&bell, &inbox))?);
        let (options, doorbell) = (options.clone(), Some(doorbell));
        Ok(Self { options, arrivals, doorbell, thread, stand_in: None })
    }

    /// Directs the output of `command`, which is to be started as `rank`.
    pub fn connect(&mut self, rank: usize, command: &mut Command) -> io::Result<()> {
        if self.options.relays_stdout() {
            let (reader, writer) = io::pipe()?;
            command.stdout(writer);
            // C's stdio flushes a pipe in mid-line, and a file's reader is in no hurry.
            let patience = io::stdout().is_terminal().then_some(PATIENCE);
            self.add(rank, Stream::Stdout, reader.into(), patience)?;
        }
        if rank == 0
            && !self.options.relays_stdout()
            && let Some((reader, writer)) = terminal::stand_in()
        {
            command.stderr(writer);
            self.stand_in = Some(reader.try_clone()?);
            return self.add(rank, Stream::Stderr, reader, Some(Duration::from_millis(10)));
        }
        let (reader, writer) = io::pipe()?;
        command.stderr(writer);
        self.add(rank, Stream::Stderr, reader.into(), Some(PATIENCE))
    }

    fn add(
        &mut self,
        rank: usize,
        stream: Stream,
        reader: OwnedFd,
        patience: Option<Duration>,
    ) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&reader, true)?;
        let source = Source::new(rank, stream, reader, patience, self.options.log_path(rank));
        self.send(Arrival::Source(source))
    }

    /// As [`say`], but never waits for whoever reads our stderr.
    pub fn say(&mut self, message: String) {
        let _ = self.send(Arrival::Message(message));
    }

    fn send(&mut self, arrival: Arrival) -> io::Result<()> {
        self.arrivals.send(arrival).map_err(|_| io::Error::other("the output thread has ended"))?;
        self.doorbell.iter_mut().try_for_each(|doorbell| doorbell.write_all(&[0]))
    }

    /// Passes on a change in the size of the user's terminal.
    pub fn resize(&self) {
        self.stand_in.iter().for_each(terminal::copy_size);
    }

    /// Copies what is left, and returns each rank's last lines of stderr, in order of connection.
    pub fn finish(&mut self) -> Vec<Vec<String>> {
        self.doorbell = None;
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Prints a message of our own on stderr, in one write so that no rank's line splits it.
pub(crate) fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("distworld: {message}\n").as_bytes());
}

pub(crate) fn warn(warning: impl std::fmt::Display) {
    say(format_args!("warning: {warning}"));
}
