//! A started process with a deadline, its captured output, and its clean-up.
//!
//! Invariant: the process leads a session of its own and stays unreaped until the
//! drop, so its id cannot come to mean a stranger while we may still signal it.

use std::fmt;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Signal, WaitId, WaitIdOptions};

use crate::errors::{Expected, Failure};
use crate::process_table;

/// Far above what any test needs, even on a loaded machine: it only catches hangs.
const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(3);

/// Runs a command to its end under the default deadline.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::spawn(command).finish()
}

/// Starts each command, in order.
#[track_caller]
pub fn spawn_all(commands: &mut [Command]) -> Vec<Process> {
    commands.iter_mut().map(Process::spawn).collect()
}

/// Waits until each process has printed a line that contains `text`.
#[track_caller]
pub fn wait_all<'a>(processes: impl IntoIterator<Item = &'a Process>, text: &str) {
    for process in processes {
        process.wait_for_line(text);
    }
}

/// [`Process::finish`] for each, in order.
#[track_caller]
pub fn finish_all(processes: impl IntoIterator<Item = Process>) -> Vec<Finished> {
    processes.into_iter().map(Process::finish).collect()
}

/// Waits until `condition` holds, and panics with `what` if it never does.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(POLL);
    }
}

/// A running process. Dropping it kills it and everything that it started.
pub struct Process {
    child: Child,
    label: String,
    started: Instant,
    limit: Duration,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    /// Starts `command` in a new session, with its output captured and a deadline of 60 s.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let label = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        // SAFETY: `setsid` and `signal` are allowed between fork and exec, and a signal's default
        // action runs none of our code.
        unsafe {
            command.pre_exec(|| {
                // This fails, harmlessly, only when a reused command runs the hook a second time.
                _ = rustix::process::setsid();
                // Tests that are started by `nohup`, or a script's `&`, inherit these as ignored.
                for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(())
            })
        };
        let spawned = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot start `{label}`: {error}"));
        let stdout = Capture::start(child.stdout.take().expect("piped"));
        let stderr = Capture::start(child.stderr.take().expect("piped"));
        Self { child, label, started: Instant::now(), limit: DEADLINE, stdout, stderr }
    }

    /// Replaces the deadline, which counts from the start.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// The process's id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Takes the input of a command that was given `Stdio::piped()`.
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("the command's input is piped, and taken once")
    }

    /// Signals this one process, and none that it started.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        process_table::send_signal(self.pid(), signal);
    }

    /// Everything on standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Everything on standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits for a whole line that contains `text`, on either stream, and returns the first.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        self.wait_for_lines(text, 1).swap_remove(0)
    }

    /// Waits until at least `count` whole lines contain `text`, and returns all that do.
    #[track_caller]
    pub fn wait_for_lines(&self, text: &str, count: usize) -> Vec<String> {
        loop {
            let closed = self.output_closed();
            let streams = [self.stdout(), self.stderr()];
            let lines = streams.iter().flat_map(|stream| stream.split_inclusive('\n'));
            let lines = lines.filter(|line| line.ends_with('\n') && line.contains(text));
            let lines: Vec<String> = lines.map(|line| line.trim_end().to_owned()).collect();
            if lines.len() >= count {
                return lines;
            }
            assert!(!closed, "ended without {count} line(s) with {text:?}: {self}");
            self.pause(format_args!("{count} line(s) with {text:?}"));
        }
    }

    /// The same for lines that end in a process id, and returns the ids.
    #[track_caller]
    pub fn wait_for_pids(&self, text: &str, count: usize) -> Vec<u32> {
        let pid = |line: &String| line.rsplit(' ').next()?.parse().ok();
        let pids: Option<_> = self.wait_for_lines(text, count).iter().map(pid).collect();
        pids.unwrap_or_else(|| panic!("a line with {text:?} does not end in an id: {self}"))
    }

    /// The exit status, if the process has exited.
    pub fn status(&self) -> Option<ExitStatus> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status =
            rustix::process::waitid(WaitId::Pid(process_table::to_pid(self.pid())), options);
        let status = status.expect("the process is our unreaped child")?;
        let raw = status.exit_status().map(|code| code << 8).or(status.terminating_signal());
        raw.map(ExitStatus::from_raw)
    }

    /// The ids of this process and all that it started, as far as they are still alive.
    pub fn alive(&self) -> Vec<u32> {
        process_table::members(self.pid())
    }

    /// Waits until this process and all that it started have ended by themselves.
    #[track_caller]
    pub fn wait_for_no_survivors(&self) {
        while let survivors @ [_, ..] = &self.alive()[..] {
            self.pause(format_args!("processes {survivors:?} to end"));
        }
    }

    /// Waits for the process to exit, then kills whatever it left behind.
    #[track_caller]
    pub fn finish(self) -> Finished {
        let status = loop {
            match self.status() {
                Some(status) => break status,
                None => self.pause(format_args!("the exit")),
            }
        };
        let elapsed = self.started.elapsed();
        self.kill_all();
        // A daemon that left the session may hold the pipes for ever.
        let give_up = Instant::now() + Duration::from_secs(5);
        while !self.output_closed() && Instant::now() < give_up {
            std::thread::sleep(POLL);
        }
        let label = self.label.clone();
        Finished { status, stdout: self.stdout(), stderr: self.stderr(), elapsed, label }
    }

    fn output_closed(&self) -> bool {
        self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
    }

    #[track_caller]
    fn pause(&self, awaited: fmt::Arguments<'_>) {
        let limit = self.limit;
        assert!(self.started.elapsed() < limit, "waited {limit:?} for {awaited}: {self}");
        std::thread::sleep(POLL);
    }

    fn kill_all(&self) {
        // Repeated, because a process may fork between our look and our signal.
        for _ in 0..1000 {
            let alive = self.alive();
            if alive.is_empty() {
                return;
            }
            for pid in alive {
                let _ = rustix::process::kill_process(process_table::to_pid(pid), Signal::KILL);
            }
            std::thread::sleep(POLL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill_all();
        let _ = self.child.wait();
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`\n--- stdout\n{}--- stderr\n{}", self.label, self.stdout(), self.stderr())
    }
}

/// What a process left. Its `Display` shows all of it, for assertion messages.
#[derive(Debug)]
pub struct Finished {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// The time from its start to its exit.
    pub elapsed: Duration,
    label: String,
}

impl Finished {
    /// Panics unless the exit status is 0.
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        self.assert_code(0)
    }

    /// Panics if the exit status is 0.
    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        assert!(!self.status.success(), "expected a failure: {self}");
        self
    }

    /// Panics unless the process exited with `code`.
    #[track_caller]
    pub fn assert_code(&self, code: i32) -> &Self {
        assert!(self.status.code() == Some(code), "expected exit code {code}: {self}");
        self
    }

    /// Panics unless standard output contains `text`.
    #[track_caller]
    pub fn assert_stdout(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout: {self}");
        self
    }

    /// Panics unless standard error contains `text`.
    #[track_caller]
    pub fn assert_stderr(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr: {self}");
        self
    }

    /// The errors that it, or the ranks under it, gave to [`report`](crate::errors::report).
    pub fn errors(&self) -> Vec<Failure> {
        self.stderr.lines().filter_map(Failure::parse).collect()
    }

    /// How many of its [`errors`](Self::errors) are as expected.
    pub fn count_errors(&self, expected: &Expected) -> usize {
        self.errors().iter().filter(|error| error.is(expected)).count()
    }

    /// Panics unless one of its [`errors`](Self::errors) is as expected.
    #[track_caller]
    pub fn assert_error(&self, expected: &Expected) -> &Self {
        assert!(self.count_errors(expected) > 0, "expected an error with {expected:?}: {self}");
        self
    }

    /// The lines of standard output, sorted, since ranks print in any order.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { label, status, stdout, stderr, .. } = self;
        write!(f, "`{label}` ({status})\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

/// One stream's bytes, gathered by a thread so that the process never blocks on a full pipe.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: std::thread::JoinHandle<()>,
}

impl Capture {
    fn start(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let reader = std::thread::spawn(move || {
            let mut chunk = [0; 16 << 10];
            while let Ok(count @ 1..) = stream.read(&mut chunk) {
                shared.lock().unwrap().extend_from_slice(&chunk[..count]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}
