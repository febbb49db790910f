//! A throwaway Slurm cluster on loopback, with all of its state in a temporary folder.
//!
//! The default partition is one node with this machine's name. The partition `pair` is two more
//! daemons whose node names are mere labels, as on clusters that set `NodeAddr`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::command::output;
use crate::ports::free_ports;

/// No valid DNS name has two dots in a row, so looking these up fails without asking any server.
const LABELS: [&str; 2] = ["label..a", "label..b"];
/// The controller, the three nodes, and then srun's own listeners.
const PORTS: u16 = 100;

pub struct Slurm {
    /// In order of starting.
    daemons: Vec<(String, Child)>,
    folder: TempDir,
}

impl Slurm {
    pub fn start() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("slurm").tempdir()?;
        let mut slurm = Self { daemons: Vec::new(), folder };
        slurm.boot().with_context(|| format!("starting a local Slurm{}", slurm.log_tails()))?;
        Ok(slurm)
    }

    /// The value of `SLURM_CONF` that reaches this cluster.
    pub fn conf(&self) -> PathBuf {
        self.path("slurm.conf")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn boot(&mut self) -> Result<()> {
        let host = output(Command::new("uname").arg("-n"))?;
        let host = host.trim().split('.').next().unwrap_or_default();
        let nodes = [host, LABELS[0], LABELS[1]];
        fs::write(self.conf(), configuration(self.folder.path(), nodes)?)?;
        fs::create_dir(self.path("state"))?;

        let mut key = [0; 128];
        File::open("/dev/urandom")?.read_exact(&mut key)?;
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.path("munge.key"))?
            .write_all(&key)?;
        let option = |name: &str, file: &str| format!("--{name}={}", self.path(file).display());
        let files = [
            ("socket", "munge.sock"),
            ("key-file", "munge.key"),
            ("pid-file", "munge.pid"),
            ("seed-file", "munge.seed"),
        ];
        let files = files.map(|(name, file)| option(name, file));
        self.spawn(
            "munged",
            Command::new("/usr/sbin/munged").args(["--foreground", "--force"]).args(files),
        )?;
        self.wait_until("munge listens", |slurm| slurm.path("munge.sock").exists())?;

        self.spawn("slurmctld", Command::new("/usr/sbin/slurmctld").args(["-D", "-c"]))?;
        for node in nodes {
            fs::create_dir(self.path(&format!("spool-{node}")))?;
            self.spawn(
                &format!("slurmd-{node}"),
                Command::new("/usr/sbin/slurmd").args(["-D", "-N", node]),
            )?;
        }
        self.wait_until("every node is idle", |slurm| {
            let states = slurm.ask("sinfo", &["--noheader", "--Node", "--format=%T"]);
            states.is_ok_and(|states| states.lines().eq(["idle"; 3]))
        })
    }

    fn spawn(&mut self, name: &str, command: &mut Command) -> Result<()> {
        let log = File::create(self.path(&format!("{name}.log")))?;
        command
            .env("SLURM_CONF", self.conf())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        self.daemons.push((name.to_owned(), child));
        Ok(())
    }

    fn ask(&self, program: &str, args: &[&str]) -> Result<String> {
        output(Command::new(program).args(args).env("SLURM_CONF", self.conf()))
    }

    fn wait_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            for (name, daemon) in &mut self.daemons {
                if let Some(status) = daemon.try_wait()? {
                    bail!("{name} ended ({status})");
                }
            }
            if done(self) {
                return Ok(());
            }
            if Instant::now() > deadline {
                bail!("timed out waiting until {what}");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn log_tails(&self) -> String {
        let mut tails = String::new();
        for (name, _) in &self.daemons {
            let log = fs::read_to_string(self.path(&format!("{name}.log"))).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            tails +=
                &format!("\n--- {name}\n{}\n", lines[lines.len().saturating_sub(5)..].join("\n"));
        }
        tails
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        // Steps outlive their daemons, so they have to end first.
        let _ = self.wait_until("no job is left", |slurm| {
            let jobs = slurm.ask("squeue", &["--noheader", "--format=%A"]).unwrap_or_default();
            let jobs: Vec<_> = jobs.split_whitespace().collect();
            jobs.is_empty() || slurm.ask("scancel", &jobs).is_err()
        });
        for (_, daemon) in self.daemons.iter_mut().rev() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }
}

fn configuration(folder: &Path, [host, first, second]: [&str; 3]) -> Result<String> {
    let (folder, port) = (folder.display(), free_ports(PORTS)?);
    let user = output(Command::new("id").arg("-un"))?;
    let user = user.trim();
    let node = |name: &str, offset: u16| {
        format!(
            "NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={} CPUs=32",
            port + offset
        )
    };
    let lines = [
        "ClusterName=interop".into(),
        format!("SlurmctldHost={host}(127.0.0.1)"),
        format!("SlurmctldPort={port}"),
        format!("SrunPortRange={}-{}", port + 4, port + PORTS - 1),
        "CommunicationParameters=NoInAddrAny,NoCtldInAddrAny".into(),
        format!("SlurmUser={user}"),
        format!("SlurmdUser={user}"),
        format!("AuthInfo=socket={folder}/munge.sock"),
        format!("StateSaveLocation={folder}/state"),
        format!("SlurmctldPidFile={folder}/slurmctld.pid"),
        format!("SlurmdPidFile={folder}/slurmd-%n.pid"),
        format!("SlurmdSpoolDir={folder}/spool-%n"),
        "MailProg=/bin/true".into(),
        "MpiDefault=none".into(),
        "ProctrackType=proctrack/linuxproc".into(),
        // Jobs share a node and start at once, whatever processors the machine really has.
        "SelectType=select/cons_tres".into(),
        "SelectTypeParameters=CR_CPU".into(),
        "SlurmdParameters=config_overrides".into(),
        "SchedulerParameters=batch_sched_delay=0".into(),
        "KillWait=2".into(),
        node(host, 1),
        node(first, 2),
        node(second, 3),
        format!("PartitionName=single Nodes={host} Default=YES"),
        format!("PartitionName=pair Nodes={first},{second}"),
    ];
    Ok(lines.join("\n") + "\n")
}
