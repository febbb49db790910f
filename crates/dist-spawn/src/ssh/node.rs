//! A supervisor that a launcher has started through ssh. Its standard streams become pipes, which threads
//! join to the connection's frames.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dist_env::{Vars, var};
use dist_rdzv::Exchange;
use dist_rdzv::guest::spawn_thread;
use rustix::process::{Signal, getpid, kill_process};

use super::frames::{
    self, CHUNK, Ending, GREETING, HEARTBEAT, Patient, Request, ToLauncher, ToNode, VERSION,
};
use crate::config::Config;
use crate::error::Error;
use crate::signals::restore_defaults;
use crate::supervisor::supervise_node;
use crate::util::lock;
use crate::wait;

/// The most reads of each stream after the job. A daemon that keeps writing must not hold the node up.
const LAST_READS: usize = 32;

/// What a node's ranks are.
pub struct Job {
    /// The node's place among the others is added to it.
    pub config: Config,
    /// The program, and its arguments.
    pub command: Vec<OsString>,
}

/// What the node's threads share.
struct Uplink {
    stream: Mutex<File>,
    /// For stdout and stderr: whether the launcher wants no more of it.
    is_closed: [AtomicBool; 2],
}

impl Uplink {
    fn send(&self, frame: &ToLauncher) {
        // If the launcher is gone, the thread that reads from it ends this process.
        let _ = frames::write(&*lock(&self.stream), frame);
    }
}

/// The supervisors' exchange, which the launcher gathers.
struct Relay {
    uplink: Arc<Uplink>,
    gathered: Receiver<Vec<Vec<u8>>>,
    index: usize,
    nodes: usize,
}

impl Exchange for Relay {
    fn rank(&self) -> usize {
        self.index
    }

    fn size(&self) -> usize {
        self.nodes
    }

    /// The launcher bounds the wait, since it knows which host is late.
    fn all_gather(&mut self, value: &[u8], _: Instant) -> dist_rdzv::Result<Vec<Vec<u8>>> {
        self.uplink.send(&ToLauncher::Gather(value.to_vec()));
        self.gathered.recv().map_err(|_| dist_rdzv::Error::Closed("the launcher".into()))
    }
}

/// Makes this process a node. `parse` turns the launcher's request into a job, and may change the
/// supervisor's variables.
///
/// # Errors
/// If the standard streams are no launcher's connection. Any other error is sent to the launcher.
pub fn serve(parse: impl FnOnce(&Request, &mut Vars) -> Result<Job, String>) -> io::Result<()> {
    restore_defaults();
    let mut downlink = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut stream = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    stream.write_all(format!("{GREETING}{VERSION}\n").as_bytes())?;
    let ToNode::Start { request, folder, key, nodes, index, patience } =
        frames::read(&mut downlink)?
    else {
        return Err(io::ErrorKind::InvalidData.into());
    };

    let [(stdin, input), (output, stdout), (errors, stderr), (is_over, running)] =
        [io::pipe()?, io::pipe()?, io::pipe()?, io::pipe()?];
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    let uplink = Arc::new(Uplink { stream: Mutex::new(stream), is_closed: Default::default() });
    let ((to_relay, gathered), (to_input, pieces)) = (mpsc::channel(), mpsc::channel());
    let [for_frames, for_input, for_output] = [(); 3].map(|()| Arc::clone(&uplink));
    spawn_thread("dist-ssh", move || obey(downlink, patience, &for_frames, &to_relay, &to_input))?;
    spawn_thread("dist-input", move || (index == 0).then(|| feed(input, &for_input, &pieces)))?;
    let sender =
        spawn_thread("dist-ssh", move || send_output([output, errors], &is_over, &for_output))?;

    let mut relay = Relay { uplink: Arc::clone(&uplink), gathered, index, nodes };
    let mut may_lose_nodes = false;
    let run = || {
        let cannot_enter = format!("enter the working folder {}", folder.display());
        std::env::set_current_dir(&folder).map_err(Error::io(cannot_enter))?;
        let mut vars = Vars::from_process();
        let Job { config, command } = parse(&request, &mut vars).map_err(Error::config)?;
        vars.set(var::KEY, OsString::from_vec(key)).remove(var::RENDEZVOUS);
        // No rank starts before every host has come this far.
        relay.barrier(Instant::now())?;
        may_lose_nodes = config.min_ranks.is_some();
        supervise_node(&config.nodes(nodes, index), &vars, Some(&mut relay), &mut |_| {
            let mut rank = Command::new(&command[0]);
            rank.args(&command[1..]).env("PWD", &folder);
            rank
        })
    };
    let ending = match run() {
        Ok(report) => Ending::Concluded {
            code: report.exit_code(),
            report: report.complaint(),
            may_lose_nodes,
        },
        Err(error) => match &error {
            Error::Nodes { cause } => Ending::Abandoned(error.to_string(), cause.culprit()),
            _ => Ending::Failed(error.to_string()),
        },
    };
    drop(running);
    let _ = sender.join();
    uplink.send(&ToLauncher::Ended(ending));
    Ok(())
}

/// Carries out the launcher's frames. When they end or cease, the launcher is gone, and so this process is killed:
/// its watchdog then kills the ranks.
fn obey(
    stream: File,
    patience: Duration,
    uplink: &Uplink,
    relay: &Sender<Vec<Vec<u8>>>,
    input: &Sender<Vec<u8>>,
) {
    let mut downlink = Patient { stream, limit: Some(patience) };
    while let Ok(frame) = frames::read(&mut downlink) {
        match frame {
            ToNode::Start { .. } => break,
            ToNode::Gathered(values) => _ = relay.send(values),
            ToNode::Heartbeat => {}
            ToNode::Signal(number) => {
                // A launcher that stops is silent until it is continued.
                downlink.limit = (number != libc::SIGTSTP).then_some(patience);
                Signal::from_named_raw(number).map(|signal| kill_process(getpid(), signal));
            }
            ToNode::Input(bytes) => _ = input.send(bytes),
            ToNode::Close(stream) => {
                _ = uplink.is_closed.get(stream).map(|it| it.store(true, Ordering::Relaxed))
            }
        }
    }
    let _ = kill_process(getpid(), Signal::KILL);
}

fn feed(mut input: PipeWriter, uplink: &Uplink, pieces: &Receiver<Vec<u8>>) {
    loop {
        uplink.send(&ToLauncher::WantsInput);
        if !pieces.recv().is_ok_and(|piece| !piece.is_empty() && input.write_all(&piece).is_ok()) {
            return;
        }
    }
}

/// Sends stdout and stderr, or else heartbeats, until `is_over` closes and they have nothing more.
fn send_output(streams: [PipeReader; 2], is_over: &PipeReader, uplink: &Uplink) {
    let (mut streams, mut buffer) =
        (Vec::from_iter(streams.into_iter().enumerate()), vec![0; CHUNK]);
    let mut last_reads = 0;
    while last_reads < LAST_READS {
        // Closing our end fails a rank's next write, as if it had written to the launcher's stream.
        streams.retain(|&(stream, _)| !uplink.is_closed[stream].load(Ordering::Relaxed));
        let pipes = streams.iter().map(|(_, pipe)| pipe.as_fd()).chain([is_over.as_fd()]);
        let ready = wait::readable(pipes, Some(Instant::now() + HEARTBEAT));
        for ((stream, pipe), _) in streams.iter_mut().zip(&ready).filter(|(_, is_ready)| **is_ready)
        {
            let count = pipe.read(&mut buffer).unwrap_or(0);
            uplink.send(&ToLauncher::Output(*stream, buffer[..count].to_vec()));
        }
        if !ready.contains(&true) {
            uplink.send(&ToLauncher::Heartbeat);
        }
        last_reads += usize::from(ready[streams.len()]);
    }
}
