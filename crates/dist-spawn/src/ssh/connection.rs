//! The launcher's side of one host: an `ssh` process, a thread that writes to it and one that reads.

use std::io::{self, BufRead, BufReader, PipeWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use dist_rdzv::guest::spawn_thread;

use super::SUBCOMMAND;
use super::frames::{self, Ending, GREETING, Patient, ToLauncher, ToNode, VERSION};
use crate::output::Output;

/// ssh stays in our process group, so that it can ask for a password. It must then ignore what the
/// terminal sends to that group, or the connection would close before the signal had crossed it.
const START_SSH: &str = r#"trap '' HUP INT QUIT TERM TSTP USR1 USR2; exec ssh -T "$0" sh"#;
/// The most that a login's scripts may print before the greeting.
const MAX_BANNER: u64 = 1 << 20;

/// How long a host may stay silent.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub login: Duration,
    pub afterwards: Duration,
}

/// Dropping it ends the connection, and so the node and its ranks.
pub(super) struct Connection {
    ssh: Child,
    pub frames: Sender<ToNode>,
}

impl Connection {
    /// Starts `program` on `host`, or else the `distworld` on its `PATH`, and gives it `start`. `report`
    /// gets the frames that are not output, of which the last is an ending.
    pub fn open(
        host: &str,
        program: &Path,
        start: ToNode,
        patience: Patience,
        output: &mut Output,
        report: impl Fn(ToLauncher) + Send + 'static,
    ) -> io::Result<Self> {
        let mut ssh = Command::new("/bin/sh");
        ssh.args(["-c", START_SSH, host]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (sinks, ssh_errors) =
            ([output.stdout_pipe()?, output.stderr_pipe()?], output.stderr_pipe()?);
        let mut ssh = ssh.stderr(ssh_errors).spawn()?;
        let (mut stdin, stdout) = ssh.stdin.take().zip(ssh.stdout.take()).expect("both are piped");
        let (frames, outbox) = mpsc::channel();
        let connection = Self { ssh, frames: frames.clone() };

        let (script, (greeted, greeting)) = (script(program), mpsc::channel());
        spawn_thread("dist-ssh", move || {
            // A shell reads ahead, so nothing may follow the script until the node has taken its place.
            if stdin.write_all(&script).is_ok() && greeting.recv().is_ok() {
                let mut all = std::iter::once(start).chain(outbox);
                let _ = all.try_for_each(|frame| frames::write(&mut stdin, &frame));
            }
        })?;
        spawn_thread("dist-ssh", move || {
            let mut stdout =
                BufReader::new(Patient { stream: stdout, limit: Some(patience.login) });
            let ending = await_greeting(&mut stdout).and_then(|()| {
                let _ = greeted.send(());
                stdout.get_mut().limit = Some(patience.afterwards);
                relay(stdout, sinks, &frames, &report).map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => {
                        "its supervisor or its ssh connection has ended".into()
                    }
                    io::ErrorKind::TimedOut => format!("{error}; DIST_PEER_TIMEOUT sets how long"),
                    _ => error.to_string(),
                })
            });
            report(ToLauncher::Ended(ending.unwrap_or_else(Ending::Lost)));
        })?;
        Ok(connection)
    }

    pub fn send(&self, frame: ToNode) {
        // The reading thread reports a connection that has ended.
        let _ = self.frames.send(frame);
    }

    pub fn close(&mut self) {
        let _ = self.ssh.kill();
        let _ = self.ssh.wait();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

/// It goes to `sh` as input, since the quoting of a command would depend on the login shell.
fn script(program: &Path) -> Vec<u8> {
    let pieces = Vec::from_iter(program.as_os_str().as_bytes().split(|&byte| byte == b'\''));
    let run = format!("'; [ -x \"$p\" ] || p=distworld; exec \"$p\" {SUBCOMMAND}\n");
    [b"p='", &pieces.join(&br"'\''"[..])[..], run.as_bytes()].concat()
}

fn await_greeting(stdout: &mut impl BufRead) -> Result<(), String> {
    for line in stdout.take(MAX_BANNER).split(b'\n') {
        let line = line.map_err(|error| {
            format!("ssh did not get in: {error}; DIST_INIT_TIMEOUT sets how long")
        })?;
        match String::from_utf8_lossy(&line).split_once(GREETING) {
            Some((_, VERSION)) => return Ok(()),
            Some((_, theirs)) => {
                return Err(format!("it has distworld {theirs:.40}, but this host has {VERSION}"));
            }
            None => {}
        }
    }
    // ssh passes on the host's own account of this a moment later.
    std::thread::sleep(Duration::from_millis(200));
    Err(format!(
        "ssh could not start distworld there. Check that ssh gets in, and that the host has version {}, \
         at the same path as here or on its PATH",
        env!("CARGO_PKG_VERSION")
    ))
}

fn relay(
    mut stdout: impl Read,
    mut sinks: [PipeWriter; 2],
    replies: &Sender<ToNode>,
    report: impl Fn(ToLauncher),
) -> io::Result<Ending> {
    loop {
        match frames::read(&mut stdout)? {
            ToLauncher::Heartbeat => {}
            ToLauncher::Output(stream, bytes) => {
                if sinks.get_mut(stream).is_some_and(|sink| sink.write_all(&bytes).is_err()) {
                    let _ = replies.send(ToNode::Close(stream));
                }
            }
            ToLauncher::Ended(ending) => return Ok(ending),
            frame => report(frame),
        }
    }
}
