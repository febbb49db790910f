//! Builds and starts each contestant, all on loopback, and reads its times.

use std::collections::HashMap;
use std::fmt;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::case::{Case, Collective, Dtype, Transport, or_all};
use super::name;
use crate::command::{cargo, output, root, run};
use crate::peers;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Peer {
    OpenMpi,
    Mpich,
    Gloo,
    Mlx,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contestant {
    Distworld,
    /// What a half type is compared with.
    DistworldF32,
    Peer(Peer),
}

impl Contestant {
    /// Those that distworld is compared with in this case.
    pub fn rivals(case: &Case, chosen: &[Peer]) -> Vec<Contestant> {
        use Collective::{AllGather, AllReduce, PingPong};
        if case.dtype != Dtype::F32 {
            return vec![Contestant::DistworldF32];
        }
        let tcp = case.transport == Transport::Tcp;
        let plays = |peer: &Peer| match peer {
            Peer::OpenMpi => true,
            Peer::Mpich => !tcp,
            Peer::Gloo => tcp,
            Peer::Mlx => tcp && matches!(case.collective, AllReduce | AllGather | PingPong),
        };
        let chosen = or_all::<Peer>(&[]).iter().filter(|peer| or_all(chosen).contains(peer));
        chosen.copied().filter(plays).map(Contestant::Peer).collect()
    }
}

impl fmt::Display for Contestant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Contestant::Distworld => "distworld",
            Contestant::DistworldF32 => "distworld, f32",
            Contestant::Peer(Peer::OpenMpi) => "Open MPI",
            Contestant::Peer(Peer::Mpich) => "MPICH",
            Contestant::Peer(Peer::Gloo) => "Gloo",
            Contestant::Peer(Peer::Mlx) => "MLX",
        })
    }
}

/// The contestants' programs. A peer is made ready when it first plays.
pub struct Programs {
    target: PathBuf,
    /// Where each peer that is ready is installed.
    prefixes: HashMap<Peer, PathBuf>,
}

impl Programs {
    pub fn build() -> Result<Programs> {
        run(&mut cargo(&["build", "--release", "--package", "dist-cli"]))?;
        // This program is TARGET/PROFILE/xtask, wherever cargo was told to put TARGET.
        let xtask = std::env::current_exe()?;
        let target = xtask.ancestors().nth(2).context("xtask is not in a target folder")?;
        Ok(Programs { target: target.to_owned(), prefixes: HashMap::new() })
    }

    /// Cargo's target folder.
    pub fn folder(&self) -> &Path {
        &self.target
    }

    /// Microseconds per call, for each of the case's sizes.
    pub fn time(&mut self, contestant: Contestant, case: &Case) -> Result<Vec<f64>> {
        // The column of the size; the time is in the next one.
        let (mut command, column) = match contestant {
            Contestant::Distworld => (self.distworld(case, case.dtype), 5),
            Contestant::DistworldF32 => (self.distworld(case, Dtype::F32), 5),
            Contestant::Peer(peer) => (self.peer(peer, case)?, 0),
        };
        let printed = output(command.stdin(Stdio::null()))?;
        let row = |line: &str| {
            let mut fields = line.trim().split(',').skip(column);
            Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
        };
        let times: HashMap<u64, f64> = printed.lines().filter_map(row).collect();
        let times: Option<_> = case.sizes.iter().map(|size| times.get(size).copied()).collect();
        times.with_context(|| format!("{contestant} left out a size of {case}:\n{printed}"))
    }

    fn distworld(&self, case: &Case, dtype: Dtype) -> Command {
        let mut command = Command::new(self.target.join("release/distworld"));
        command.env("DIST_BACKEND", name(case.transport));
        command.args(["bench", "--csv", "-n", &case.ranks.to_string()]);
        command.args(["--collective", &name(case.collective), "--dtype", &name(dtype)]);
        if case.pinned {
            command.args(["--bind", "core"]);
        }
        if case.collective != Collective::Barrier {
            command.arg("--sizes").args(case.sizes.iter().map(u64::to_string));
        }
        command
    }

    fn peer(&mut self, peer: Peer, case: &Case) -> Result<Command> {
        let bin = self.prepare(peer)?.join("bin");
        let (ranks, script) = (case.ranks.to_string(), root().join("xtask/peers/collectives.py"));
        let mut command;
        match peer {
            // It binds ranks by itself, unless they outnumber the cores.
            Peer::OpenMpi => {
                command = Command::new(bin.join("mpirun"));
                command.args(["--allow-run-as-root", "--oversubscribe", "-n", &ranks]);
                command.args(["--mca", "pml", "ob1", "--mca", "btl"]);
                match case.transport {
                    Transport::Shm => command.arg("self,sm"),
                    Transport::Tcp => {
                        command.args(["self,tcp", "--mca", "btl_tcp_if_include", "lo"])
                    }
                };
                command.arg(self.mpi_program(peer));
            }
            Peer::Mpich => {
                command = Command::new(bin.join("mpiexec"));
                command.args(["-hosts", "127.0.0.1", "-n", &ranks]);
                if case.pinned {
                    command.args(["-bind-to", "core"]);
                }
                command.arg(self.mpi_program(peer));
            }
            Peer::Gloo => {
                command = Command::new(bin.join("torchrun"));
                command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
                command.args(["--master-addr", "127.0.0.1", "--master-port", &free_ports(1)?]);
                command.args(["--nproc-per-node", &ranks]).arg(script).arg("gloo");
            }
            Peer::Mlx => {
                command = Command::new(bin.join("mlx.launch"));
                command.args(["--backend", "ring", "--hosts", "127.0.0.1", "-n", &ranks]);
                command.args(["--starting-port", &free_ports(case.ranks)?, "--"]);
                command.arg(bin.join("python")).arg(script).arg("mlx");
            }
        }
        command.arg(name(case.collective)).args(case.sizes.iter().map(u64::to_string));
        Ok(command)
    }

    /// Installs a peer, compiles its program if it needs one, and returns its prefix.
    fn prepare(&mut self, peer: Peer) -> Result<PathBuf> {
        if let Some(prefix) = self.prefixes.get(&peer) {
            return Ok(prefix.clone());
        }
        let package = match peer {
            Peer::OpenMpi => peers::Peer::OpenMpi,
            Peer::Mpich => peers::Peer::Mpich,
            Peer::Gloo => peers::Peer::Torch,
            Peer::Mlx => peers::Peer::Mlx,
        };
        let prefix = package.install()?;
        if matches!(peer, Peer::OpenMpi | Peer::Mpich) {
            let mut mpicc = Command::new(prefix.join("bin/mpicc"));
            mpicc.args(["-O2", "-o"]).arg(self.mpi_program(peer));
            mpicc.arg(root().join("xtask/peers/collectives.c"));
            run(mpicc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(prefix.join("lib")))?;
        }
        self.prefixes.insert(peer, prefix.clone());
        Ok(prefix)
    }

    fn mpi_program(&self, peer: Peer) -> PathBuf {
        self.target.join(format!("collectives-{}", name(peer)))
    }
}

/// The first of `count` free ports in a row, below those that the system hands out.
fn free_ports(count: u16) -> Result<String> {
    // Each call moves on, since the last turn's connections may linger on its ports.
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(0);
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let first = (0..100).find_map(|_| {
        let used = NEXT.fetch_add(count, std::sync::atomic::Ordering::Relaxed);
        let first = 20_000 + ((std::process::id() * 64 + u32::from(used)) % 9_000) as u16;
        (first..first.checked_add(count)?).all(is_free).then_some(first)
    });
    Ok(first.context("no free ports on loopback")?.to_string())
}
