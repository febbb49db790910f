//! What the tests of joining share: a rank's variables, a port, and the check that a world formed.

use std::ffi::OsString;
use std::fmt::Display;
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The variables that make a process one rank of a job that no launcher starts.
pub fn rank_vars(
    rank: usize,
    size: usize,
    rendezvous: impl Display,
) -> [(&'static str, String); 3] {
    [
        ("DIST_RANK", rank.to_string()),
        ("DIST_WORLD", size.to_string()),
        ("DIST_RENDEZVOUS", rendezvous.to_string()),
    ]
}

/// Gives `command` torchrun's variables, with no torchrun: rank 0 then serves the store at `port`.
pub fn bare(mut command: Command, rank: usize, size: usize, port: u16) -> Command {
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
    command.env("MASTER_ADDR", "localhost").env("MASTER_PORT", port.to_string());
    command
}

/// A loopback port that nothing listens on, and that no other socket will be given for a minute.
pub fn free_port() -> u16 {
    // A port in TIME_WAIT is not handed out again, but a listener that asks for it gets it.
    let listener = TcpListener::bind("127.0.0.1:0").expect("loopback has a free port");
    let address = listener.local_addr().expect("the listener is bound");
    let _client = TcpStream::connect(address).expect("the listener accepts");
    drop(listener.accept());
    stop_listening(listener);
    address.port()
}

/// The first of `count` unused loopback ports in a row, for a launcher that counts up from one.
///
/// They lie below those that xtask takes and those that the system hands out.
pub fn free_ports(count: usize) -> u16 {
    // Each call moves on, since the last caller may not be listening yet.
    static USED: AtomicUsize = AtomicUsize::new(0);
    let is_free = |port| TcpListener::bind(("127.0.0.1", port as u16)).map(stop_listening).is_ok();
    let first = (0..100).find_map(|_| {
        let used = USED.fetch_add(count, Ordering::Relaxed);
        // The process id keeps two runs at once from choosing the same ports.
        let first = 10_000 + (std::process::id() as usize * 128 + used) % 9_000;
        (first..first + count).all(is_free).then_some(first)
    });
    first.expect("loopback has that many free ports in a row") as u16
}

/// MLX's host file for a ring on free loopback ports.
pub struct HostFile {
    /// Each rank's addresses.
    pub rows: Vec<Vec<String>>,
    file: tempfile::NamedTempFile,
}

impl HostFile {
    /// Writes one for `ranks` that have `connections` to each neighbour.
    pub fn new(ranks: usize, connections: usize) -> Self {
        let row = |_| (0..connections).map(|_| format!("127.0.0.1:{}", free_port())).collect();
        let rows: Vec<_> = (0..ranks).map(row).collect();
        let file = tempfile::NamedTempFile::new().expect("a temporary file can be made");
        serde_json::to_writer(&file, &rows).expect("the file can be written");
        Self { rows, file }
    }

    /// The variables that make a process this rank.
    pub fn vars(&self, rank: usize) -> [(&'static str, OsString); 2] {
        [("MLX_RANK", rank.to_string().into()), ("MLX_HOSTFILE", self.file.path().into())]
    }

    /// The hosts as `init_with` takes them.
    pub fn hosts(&self) -> Vec<String> {
        self.rows.iter().map(|row| row.join(",")).collect()
    }
}

/// Closing is not enough: a child that another test is starting has a copy until its exec.
pub fn stop_listening(listener: TcpListener) {
    let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
}

/// Panics unless `output` has the line that scenario `join-sum` prints, exactly `times` for each
/// rank of one world of `size`, and for no other.
#[track_caller]
pub fn assert_sums(output: &str, size: usize, times: usize) {
    let sum = size * (size + 1) / 2;
    let line = |rank| format!("joined as rank {rank} of {size}, sum {sum}");
    let mut expected: Vec<_> = (0..size).flat_map(|rank| vec![line(rank); times]).collect();
    // Launchers add prefixes of their own, and a terminal adds a carriage return.
    let found = output.lines().filter_map(|line| Some(line[line.find("joined as ")?..].trim_end()));
    let mut found: Vec<_> = found.collect();
    found.sort_unstable();
    expected.sort_unstable();
    assert_eq!(found, expected, "in this output:\n{output}");
}
