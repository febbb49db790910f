//! The user's process in a job over ssh. It passes signals and input to the nodes, relays their first
//! exchange, and says how the job ended.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use dist_env::{Settings, Vars};
use dist_rdzv::dial::reserve_descriptors;
use dist_rdzv::guest::spawn_thread;
use rustix::io::Errno;
use rustix::process::Signal;

use super::connection::{Connection, Patience};
use super::frames::{CHUNK, Ending, HEARTBEAT, Request, ToLauncher, ToNode};
use crate::config::Config;
use crate::error::Error;
use crate::inherit::random_hex;
use crate::options::{check_key, is_growing};
use crate::output::{Output, OutputOptions, is_in_background, print_message};
use crate::signals::{INTERRUPTIONS, Signals};
use crate::wait;

/// The default time for ssh to log in. Left to itself, it waits minutes for a host that is switched off.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the nodes get, beyond the grace period, to report after a signal. Their reports queue behind
/// output that our reader may never take.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// How often signals are looked for.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

struct Host {
    name: String,
    connection: Connection,
    /// Its part of the exchange that is under way.
    gathered: Option<Vec<u8>>,
    ending: Option<Ending>,
}

struct Launcher {
    hosts: Vec<Host>,
    /// Whether all nodes have come as far as their first exchange.
    have_met: bool,
    /// The first signal that ends the job, and when it came.
    interrupted: Option<(Signal, Instant)>,
}

/// Runs each request on its host, as one job. `program` is the `distworld` program on this host.
/// Prints what went wrong, and returns the code to exit with.
///
/// # Errors
/// If the settings are faulty, or ssh cannot be started.
pub fn launch(
    program: &Path,
    requests: Vec<(String, Request)>,
    vars: &Vars,
    grace: Option<Duration>,
) -> Result<ExitCode, Error> {
    let settings = Settings::from_vars(vars)?;
    let patience = Patience {
        login: settings.init_timeout.unwrap_or(LOGIN_TIMEOUT),
        afterwards: settings
            .peer_timeout
            .unwrap_or(Settings::DEFAULT_PEER_TIMEOUT)
            .max(8 * HEARTBEAT),
    };
    let folder = std::env::current_dir().map_err(Error::io("find the working folder"))?;
    check_key(&settings)?;
    // Newcomers must know the key of a job that grows.
    let key =
        settings.key.as_ref().filter(|_| is_growing(&settings)).map(|key| key.as_bytes().to_vec());
    let (key, nodes) = (key.unwrap_or(random_hex::<32>()?.into_bytes()), requests.len());
    reserve_descriptors(8 * nodes);
    let mut signals = Signals::listen().map_err(Error::io("listen for signals"))?;
    let mut output =
        Output::start(&OutputOptions::default()).map_err(Error::io("forward output"))?;

    let (inbox, frames) = mpsc::channel();
    let mut launcher = Launcher { hosts: Vec::new(), have_met: false, interrupted: None };
    for (index, (name, request)) in requests.into_iter().enumerate() {
        let start = ToNode::Start {
            request,
            folder: folder.clone().into(),
            key: key.clone(),
            nodes,
            index,
            patience: patience.afterwards,
        };
        let inbox = inbox.clone();
        let report = move |frame| _ = inbox.send((index, frame));
        let connection = Connection::open(&name, program, start, patience, &mut output, report)
            .map_err(Error::io(format!("start ssh for host {name}")))?;
        launcher.hosts.push(Host { name, connection, gathered: None, ending: None });
    }
    let (wants_input, requests) = mpsc::channel();
    let first = launcher.hosts.first().map(|host| host.connection.frames.clone());
    spawn_thread("dist-input", move || first.map(|node| pass_input(&requests, &node)))
        .map_err(Error::io("forward input"))?;

    let (grace, mut last_heartbeat) = (grace.unwrap_or(Config::DEFAULT_GRACE), Instant::now());
    while !launcher.is_over() {
        if let Some((signal, _)) =
            launcher.interrupted.filter(|it| it.1.elapsed() > grace + LAST_WORDS)
        {
            // Dropping it would wait for that reader too.
            std::mem::forget(output);
            return Ok((128 | signal.as_raw() as u8).into());
        }
        if last_heartbeat.elapsed() >= HEARTBEAT {
            launcher.hosts.iter().for_each(|host| host.connection.send(ToNode::Heartbeat));
            last_heartbeat = Instant::now();
        }
        signals.pending().into_iter().for_each(|signal| launcher.pass_on(signal));
        match frames.recv_timeout(SIGNAL_INTERVAL) {
            Ok((index, ToLauncher::Gather(value))) => launcher.gather(index, value),
            Ok((_, ToLauncher::WantsInput)) => _ = wants_input.send(()),
            Ok((index, ToLauncher::Ended(ending))) => {
                let host = &mut launcher.hosts[index];
                // If its supervisor still runs, that ends when it no longer hears from us, and so the
                // other nodes lose it too.
                if let Ending::Lost(why) = &ending
                    && launcher.have_met
                {
                    host.connection.close();
                    output.print_message(format!("lost host {}: {why}", host.name));
                }
                host.ending = Some(ending);
            }
            _ => {}
        }
    }
    let (code, messages) = launcher.conclude();
    drop(signals);
    let has_lost_output = output.finish().lost.is_some();
    messages.into_iter().for_each(print_message);
    Ok(code.max(has_lost_output.into()).into())
}

impl Launcher {
    /// Nodes that have met notice by themselves that one is gone. Until then they wait for us. And if one
    /// could not start its ranks, the others' would wait for those, whatever minimum was given.
    fn is_over(&self) -> bool {
        let has_ended = |host: &Host| host.ending.is_some();
        let is_meeting = !self.have_met || self.hosts.iter().any(|host| host.gathered.is_some());
        self.hosts.iter().all(has_ended)
            || self.hosts.iter().any(|host| matches!(host.ending, Some(Ending::Failed(_))))
            || (is_meeting && (self.interrupted.is_some() || self.hosts.iter().any(has_ended)))
    }

    fn gather(&mut self, index: usize, value: Vec<u8>) {
        self.hosts[index].gathered = Some(value);
        if self.hosts.iter().all(|host| host.gathered.is_some()) {
            let values =
                Vec::from_iter(self.hosts.iter_mut().flat_map(|host| host.gathered.take()));
            self.hosts
                .iter()
                .for_each(|host| host.connection.send(ToNode::Gathered(values.clone())));
            self.have_met = true;
        }
    }

    fn pass_on(&mut self, signal: Signal) {
        if INTERRUPTIONS.contains(&signal) {
            self.interrupted.get_or_insert((signal, Instant::now()));
        }
        if self.have_met && ![Signal::CHILD, Signal::WINCH].contains(&signal) {
            self.hosts
                .iter()
                .for_each(|host| host.connection.send(ToNode::Signal(signal.as_raw())));
        }
        if signal == Signal::TSTP {
            // Stopping would stop the threads that have yet to write the frames.
            std::thread::sleep(SIGNAL_INTERVAL);
            let _ = signal_hook::low_level::raise(libc::SIGSTOP);
        }
    }

    /// Closes the connections. Returns the exit code, and what to print.
    fn conclude(self) -> (u8, Vec<String>) {
        let (names, endings): (Vec<_>, Vec<_>) =
            self.hosts.into_iter().map(|it| (it.name, it.ending)).unzip();
        let mut endings = Vec::from_iter(
            endings.into_iter().zip(&names).filter_map(|(it, name)| Some((it?, name))),
        );
        endings.sort();
        match (endings.first(), self.interrupted) {
            (Some((Ending::Concluded { code, report, may_lose_nodes }, _)), _) => {
                let failures = endings.iter().filter_map(|(ending, name)| match ending {
                    Ending::Concluded { .. } | Ending::Lost(_) => None,
                    Ending::Failed(why) | Ending::Abandoned(why, _) => {
                        Some(format!("the job went on without host {name}: {why}"))
                    }
                });
                // A host that only we have lost may have finished its part, but its output is gone.
                let is_whole = endings.iter().all(|(it, _)| matches!(it, Ending::Concluded { .. }));
                let code = if is_whole || *may_lose_nodes { *code } else { 1.max(*code) };
                (code, failures.chain(report.clone()).collect())
            }
            (_, Some((signal, _))) => (128 | signal.as_raw() as u8, Vec::new()),
            (Some((Ending::Abandoned(why, Some(node)), name)), _) if *node < names.len() => {
                (1, vec![format!("host {name} has lost host {}: {why}", names[*node])])
            }
            (
                Some((Ending::Failed(why) | Ending::Lost(why) | Ending::Abandoned(why, _), name)),
                _,
            ) => (1, vec![format!("host {name}: {why}")]),
            (None, None) => (1, Vec::new()),
        }
    }
}

/// Answers each request with the next piece of our input.
fn pass_input(requests: &Receiver<()>, node: &Sender<ToNode>) {
    let (stdin, mut buffer) = (io::stdin(), vec![0; CHUNK]);
    for () in requests {
        let count = loop {
            match (!is_in_background()).then(|| rustix::io::read(&stdin, &mut buffer[..])) {
                Some(Err(Errno::AGAIN | Errno::INTR)) => _ = wait::readable([stdin.as_fd()], None),
                read => break read.and_then(Result::ok).unwrap_or(0),
            }
        };
        let _ = node.send(ToNode::Input(buffer[..count].to_vec()));
    }
}
