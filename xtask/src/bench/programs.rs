//! Builds and starts each contestant, and reads its times. No traffic leaves this machine.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::case::{Case, Collective, Dtype, Transport};
use super::contestant::{Contestant, Peer};
use super::name;
use super::patterns::Group;
use super::row::Row;
use crate::adapters::rsmpi;
use crate::command::{cargo, output, root, run, target};
use crate::peers;
use crate::ports::free_ports;

/// The hosts of [`Row::Links`].
const HOSTS: u16 = 4;
/// The longest that one turn at the patterns may take, as `timeout` reads it.
const PATTERNS_DEADLINE: &str = "180s";

/// What `distworld bench` says of one size.
pub struct Measured {
    pub microseconds: f64,
    pub extra_bytes: f64,
}

/// The contestants' programs. A peer is made ready when it first plays.
pub struct Programs {
    target: PathBuf,
    /// Where each peer that is ready is installed.
    prefixes: HashMap<Peer, PathBuf>,
    /// The C programs that this run has compiled.
    compiled: HashSet<PathBuf>,
}

impl Programs {
    pub fn build(rows: &[Row]) -> Result<Programs> {
        let mut build = cargo(&["build", "--release", "-p", "dist-cli", "--bin", "distworld"]);
        if rows.iter().any(|row| row.is_shaped()) {
            build.args(["-p", "dist-tests", "--bin", "shaped-links"]);
        }
        if rows.iter().any(|row| row.times_patterns()) {
            build.args(["-p", "dist-patterns", "--bin", "patterns"]);
        }
        if rows.contains(&Row::Rsmpi) {
            build.args(["-p", "rsmpi-programs", "--bin", "rsmpi-programs"]);
        }
        run(&mut build)?;
        Ok(Programs { target: target()?, prefixes: HashMap::new(), compiled: HashSet::new() })
    }

    /// Microseconds per call, for each of the case's sizes; or for the whole job, in [`Row::Start`].
    pub fn time(&mut self, contestant: Contestant, case: &Case) -> Result<Vec<f64>> {
        let times = |sizes: Vec<Measured>| sizes.iter().map(|size| size.microseconds).collect();
        match contestant {
            Contestant::Distworld => self.measure(case).map(times),
            Contestant::DistworldF32 => {
                self.measure(&Case { dtype: Dtype::F32, ..case.clone() }).map(times)
            }
            Contestant::DistworldPlain => {
                self.measure(&Case { row: Row::Pair, ..case.clone() }).map(times)
            }
            Contestant::Stream => case.sizes.iter().map(|&size| self.stream(case, size)).collect(),
            Contestant::Bare(bare_loop) => {
                let mut cc = Command::new("cc");
                cc.args(["-O3", "-march=native"]);
                let mut command = Command::new(self.compile(cc, "bare_allreduce", "cc")?);
                time_other(command.arg(name(bare_loop)), case)
            }
            Contestant::Peer(peer) => {
                time_other(self.peer(peer, case)?.arg(name(case.collective)), case)
            }
        }
    }

    /// Runs a contestant's twin of the patterns, and returns what it printed.
    pub fn patterns(
        &mut self,
        contestant: Contestant,
        case: &Case,
        groups: &[Group],
    ) -> Result<String> {
        let (program, args) = match case.row {
            Row::Rsmpi => ("rsmpi-programs", vec!["timing".to_owned()]),
            _ => ("patterns", groups.iter().copied().map(name).collect()),
        };
        let mut launch;
        match contestant {
            Contestant::Distworld => {
                launch = Command::new(self.target.join("release/distworld"));
                launch.env("DIST_BACKEND", name(case.transport));
                launch.args(["run", "-n", &case.ranks.to_string()]);
                launch.args(["--bind", if case.pinned { "core" } else { "none" }]);
                launch.arg(self.target.join("release").join(program));
            }
            Contestant::Peer(peer) => launch = self.peer(peer, case)?,
            _ => bail!("it has no twin of the patterns"),
        }
        // Ranks that spin on a crowded core can take very long. `--foreground` lets Ctrl-C reach them.
        let mut command = Command::new("timeout");
        command.args(["--verbose", "--foreground", PATTERNS_DEADLINE]);
        command.arg(launch.get_program()).args(launch.get_args());
        command.envs(launch.get_envs().filter_map(|(key, value)| Some((key, value?))));
        output(command.args(args).stdin(Stdio::null()))
    }

    /// Runs distworld.
    pub fn measure(&self, case: &Case) -> Result<Vec<Measured>> {
        let mut command;
        if case.row.is_shaped() {
            ensure!(case.ranks.is_multiple_of(HOSTS), "the ranks must divide among {HOSTS} hosts");
            command = self.shaped_links();
            command.args(["world", &HOSTS.to_string(), &(case.ranks / HOSTS).to_string()]);
        } else {
            // The usual limit, made a hard one.
            command = Command::new("sh");
            command.args(["-c", r#"ulimit -n 1024 && exec "$@""#, "sh"]);
            command.env("DIST_BACKEND", name(case.transport));
        }
        let encrypts = matches!(case.row, Row::Encrypted | Row::EncryptedLinks);
        command.env("DIST_ENCRYPT", if encrypts { "on" } else { "off" });
        command.arg(self.target.join("release/distworld"));
        command.args(["bench", "--csv", "-n", &case.ranks.to_string()]);
        command.args(["--collective", &name(case.collective), "--dtype", &name(case.dtype)]);
        command.args(["--batches", &case.batches.to_string()]);
        if matches!(case.row, Row::Start | Row::Memory) {
            command.args(["--calls", "1"]);
        }
        command.args((case.row == Row::Shared).then_some("--shared"));
        if case.pinned {
            command.args(["--bind", "core"]);
        }
        if case.collective != Collective::Barrier {
            command.arg("--sizes").args(case.sizes.iter().map(u64::to_string));
        }
        let lines = play(&mut command, case, 5)?.into_iter();
        let last = |fields: &[f64]| fields[fields.len() - 1];
        Ok(lines.map(|line| Measured { microseconds: line[0], extra_bytes: last(&line) }).collect())
    }

    /// The ratio of this time to an all_reduce's is that of their bus bandwidths.
    fn stream(&self, case: &Case, size: u64) -> Result<f64> {
        let bytes = 2 * size * u64::from(case.ranks - 1) / u64::from(case.ranks);
        Ok(output(self.shaped_links().args(["stream", &bytes.to_string()]))?.trim().parse()?)
    }

    fn shaped_links(&self) -> Command {
        Command::new(self.target.join("release/shaped-links"))
    }

    /// The command that starts a peer's program for this case, without the program's arguments.
    fn peer(&mut self, peer: Peer, case: &Case) -> Result<Command> {
        let prefix = self.install(peer)?;
        let bin = prefix.join("bin");
        let (ranks, script) = (case.ranks.to_string(), root().join("xtask/peers/collectives.py"));
        let mut command;
        match peer {
            // It binds ranks by itself, unless they outnumber the cores. Then they yield when idle.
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
                command.arg(self.mpi_program(peer, &prefix, case)?);
            }
            Peer::Mpich => {
                command = Command::new(bin.join("mpiexec"));
                command.args(["-hosts", "127.0.0.1", "-n", &ranks]);
                if case.pinned {
                    command.args(["-bind-to", "core"]);
                }
                command.arg(self.mpi_program(peer, &prefix, case)?);
            }
            Peer::IntelMpi => {
                command = Command::new(bin.join("mpiexec"));
                // Its launcher looks for its helpers on the path.
                let path = std::env::var_os("PATH").unwrap_or_default();
                let path = std::iter::once(bin).chain(std::env::split_paths(&path));
                command.env("PATH", std::env::join_paths(path)?);
                command.env("I_MPI_ROOT", &prefix).env("I_MPI_FABRICS", "shm");
                if case.pinned {
                    command.env("I_MPI_PIN_DOMAIN", "core");
                } else {
                    command.env("I_MPI_PIN", "off");
                    command.env("I_MPI_THREAD_YIELD", "2").env("I_MPI_SPIN_COUNT", "1");
                }
                command.args(["-hosts", "127.0.0.1", "-launcher", "fork", "-n", &ranks]);
                command.arg(self.mpi_program(peer, &prefix, case)?);
            }
            Peer::Gloo => {
                command = Command::new(bin.join("torchrun"));
                command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
                command.args([
                    "--master-addr",
                    "127.0.0.1",
                    "--master-port",
                    &free_ports(1)?.to_string(),
                ]);
                command.args(["--nproc-per-node", &ranks]).arg(script).arg("gloo");
            }
            Peer::Mlx => {
                command = Command::new(bin.join("mlx.launch"));
                command.args(["--backend", "ring", "--hosts", "127.0.0.1", "-n", &ranks]);
                command.args(["--starting-port", &free_ports(case.ranks)?.to_string(), "--"]);
                command.arg(bin.join("python")).arg(script).arg("mlx");
            }
        }
        Ok(command)
    }

    /// Installs a peer, and returns its prefix.
    fn install(&mut self, peer: Peer) -> Result<PathBuf> {
        if let Some(prefix) = self.prefixes.get(&peer) {
            return Ok(prefix.clone());
        }
        let package = match peer {
            Peer::OpenMpi => peers::Peer::OpenMpi,
            Peer::Mpich => peers::Peer::Mpich,
            Peer::IntelMpi => peers::Peer::IntelMpi,
            Peer::Gloo => peers::Peer::Torch,
            Peer::Mlx => peers::Peer::Mlx,
        };
        let prefix = package.install()?;
        self.prefixes.insert(peer, prefix.clone());
        Ok(prefix)
    }

    fn mpi_program(&mut self, peer: Peer, prefix: &Path, case: &Case) -> Result<PathBuf> {
        if case.row == Row::Rsmpi {
            return rsmpi::on_open_mpi();
        }
        let mut mpicc = Command::new(prefix.join("bin/mpicc"));
        if peer == Peer::IntelMpi {
            mpicc.env("I_MPI_ROOT", prefix);
        }
        mpicc.args(["-O2", "-Xlinker", "-rpath", "-Xlinker"]).arg(prefix.join("lib"));
        let source = if case.row.times_patterns() { "patterns" } else { "collectives" };
        self.compile(mpicc, source, &name(peer))
    }

    /// Compiles `xtask/peers/SOURCE.c` to `SOURCE-VARIANT` in the target folder, once in a run.
    fn compile(&mut self, mut compiler: Command, source: &str, variant: &str) -> Result<PathBuf> {
        let program = self.target.join(format!("{source}-{variant}"));
        if !self.compiled.contains(&program) {
            let source = root().join(format!("xtask/peers/{source}.c"));
            run(compiler.arg("-o").arg(&program).arg(source))?;
            self.compiled.insert(program.clone());
        }
        Ok(program)
    }
}

/// Runs a program of `xtask/peers` whose last arguments are the batches and the sizes.
fn time_other(command: &mut Command, case: &Case) -> Result<Vec<f64>> {
    // Given no size, the program joins, passes one barrier and exits.
    let sizes = if case.row == Row::Start { &[][..] } else { &case.sizes };
    command.arg(case.batches.to_string()).args(sizes.iter().map(u64::to_string));
    Ok(play(command, case, 0)?.iter().map(|fields| fields[0]).collect())
}

/// Runs a program that prints CSV with a size in `column`, and returns the numbers after each of the
/// case's sizes. The first is a time.
fn play(command: &mut Command, case: &Case, column: usize) -> Result<Vec<Vec<f64>>> {
    let started = Instant::now();
    let printed = output(command.stdin(Stdio::null()))?;
    if case.row == Row::Start {
        return Ok(vec![vec![started.elapsed().as_secs_f64() * 1e6]]);
    }
    let parse = |line: &str| {
        let mut fields = line.trim().split(',').skip(column);
        let size = fields.next()?.parse().ok()?;
        let numbers: Vec<f64> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
        (!numbers.is_empty()).then_some((size, numbers))
    };
    let mut lines: HashMap<u64, _> = printed.lines().filter_map(parse).collect();
    let lines: Option<_> = case.sizes.iter().map(|size| lines.remove(size)).collect();
    lines.with_context(|| format!("{command:?} left out a size:\n{printed}"))
}
