//! Trains a small byte-level language model, data-parallel, on any text file.
//!
//! ```text
//! cargo run --release --example train -- [FILE] [-n RANKS] [--kill-at STEP] [--replace]
//! ```
//!
//! The program starts its own ranks, or joins those of any launcher. A batch is divided into logical
//! shards, and each rank computes the gradients of those that it holds. So the weights' hash is the
//! same on every transport, on any number of ranks, and when ranks are lost or join on the way.
//! A rank that gets SIGUSR1 leaves at the end of its step.

mod adam;
mod model;
mod random;
mod state;
mod text;

use std::io::{Write, stdout};
use std::num::NonZeroU64;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::Parser;
use dist_env::{Settings, Vars};
use distworld::{Comm, Config, Elastic, ElasticState, Op, ShardReducer, Shards, WorldChange};
use rustix::process::{Signal, getpid, kill_process};

use crate::model::{CONTEXT, Model, WEIGHTS};
use crate::state::State;

const DEFAULT_RANKS: usize = 4;
const LEARNING_RATE: f32 = 0.01;
const REPORTS: u64 = 10;

/// Trains a small byte-level language model on several ranks.
#[derive(Parser)]
struct Args {
    /// The text to learn from [default: a built-in story]
    file: Option<PathBuf>,
    /// How many ranks to start [default: the launcher's, or 4]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// How many logical shards a batch has; this decides the result's bits, and the ranks don't
    #[arg(long, default_value_t = 8)]
    shards: usize,
    /// How many optimiser steps to take
    #[arg(long, default_value = "1000")]
    steps: NonZeroU64,
    /// The samples in one step, over all ranks
    #[arg(long, default_value_t = 192, value_parser = clap::value_parser!(u32).range(1..))]
    batch: u32,
    /// Chooses the first weights and the samples
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Go on after a failure while this many ranks are left [default with --kill-at or --replace: 1].
    /// With DIST_LISTEN, fewer wait for newcomers
    #[arg(long, value_name = "K")]
    min_ranks: Option<usize>,
    /// Admit newcomers only up to this many ranks
    #[arg(long, value_name = "N")]
    max_ranks: Option<usize>,
    /// Have rank 0 die of SIGKILL when it has done this many steps
    #[arg(long, value_name = "STEP")]
    kill_at: Option<u64>,
    /// Spawn a replacement for each rank that is lost
    #[arg(long)]
    replace: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    // A supervisor counts only the ranks that it started, so in a job that grows the loop alone decides.
    let settings = Settings::from_vars(&Vars::from_process());
    let grows = settings.is_ok_and(|it| it.listen.is_some() || it.join.is_some());
    let survives = args.kill_at.is_some() || args.replace;
    let min_ranks = if grows { Some(1) } else { args.min_ranks.or(survives.then_some(1)) };
    let config = Config::new().default_ranks(DEFAULT_RANKS).ranks(args.ranks).min_ranks(min_ranks);
    distworld::launch(config.seed(args.seed), |world| run(world, &args, grows))
}

fn run(world: Comm, args: &Args, grows: bool) -> Result<()> {
    let warning = Arc::default();
    signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::clone(&warning))?;
    let least = args.min_ranks.filter(|_| grows).unwrap_or(1);
    let mut elastic =
        Elastic::new(least..=args.max_ranks.unwrap_or(usize::MAX)).leave_when(warning);
    if args.replace {
        let program = std::env::current_exe()?;
        elastic = elastic.replace_with(move || {
            let mut command = Command::new(&program);
            command.args(std::env::args_os().skip(1));
            command
        });
    }
    let shards = Shards::new(args.shards)?;
    let mut job = Job {
        args,
        shards,
        kill_at: args.kill_at.filter(|_| world.rank() == 0 && world.parent().is_none()),
        text: Vec::new(),
        state: State::new(world.seed()),
        sums: vec![0.0; WEIGHTS + 1],
        reducer: None,
        progress: Progress { started: Instant::now(), losses: 0.0, steps: 0 },
    };
    if elastic.run(world, &mut job, |world, job| job.step(world))?.is_none() {
        writeln!(stdout(), "left after step {}", job.state.step)?;
    }
    Ok(())
}

/// What a rank keeps when its world changes.
struct Job<'a> {
    args: &'a Args,
    shards: Shards,
    kill_at: Option<u64>,
    text: Vec<u8>,
    state: State,
    /// The gradient, and after it the loss, so that one call adds up both.
    sums: Vec<f32>,
    /// It belongs to one world.
    reducer: Option<ShardReducer<f32>>,
    progress: Progress,
}

impl ElasticState<anyhow::Error> for Job<'_> {
    fn completed_steps(&self) -> u64 {
        self.state.step
    }

    fn share(&mut self, world: &Comm, change: &WorldChange) -> Result<()> {
        let (ranks, transport) = (world.size(), world.transport());
        if let Some(cause) = &change.cause {
            print_once(
                world,
                format!("{}; {} rank(s) are left", cause.kind(), ranks - change.newcomers),
            )?;
        }
        if world.any(self.text.is_empty())? {
            self.text = share_text(world, &self.text, self.args.file.as_deref())?;
        }
        if change.is_anyone_behind {
            self.state = self.state.broadcast(world, change)?;
        }
        self.reducer = None;
        let layout =
            format!("{} shard(s) on {ranks} rank(s), transport {transport}", self.shards.count());
        match (self.state.step, self.text.len()) {
            (0, bytes) => {
                print_once(world, format!("{WEIGHTS} weights, {bytes} bytes of text, {layout}"))
            }
            (step, _) => print_once(world, format!("going on from step {step}: {layout}")),
        }
    }
}

impl Job<'_> {
    fn step(&mut self, world: &Comm) -> Result<ControlFlow<()>> {
        let Self { args, shards, text, state, sums, progress, .. } = self;
        let (step, steps, batch) = (state.step, args.steps.get(), u64::from(args.batch));
        if step >= steps {
            return self.conclude(world).map(ControlFlow::Break);
        }
        if self.kill_at == Some(step) {
            // As an out-of-memory kill would.
            kill_process(getpid(), Signal::KILL)?;
        }
        let reducer = self.reducer.get_or_insert_with(|| world.shard_reducer(*shards, Op::Sum));
        for shard in reducer.shards() {
            sums.fill(0.0);
            let (gradient, loss) = sums.split_at_mut(WEIGHTS);
            for position in shards.positions(shard, step * batch..(step + 1) * batch) {
                loss[0] +=
                    state.model.backward(text::sample(text, world.seed(), position), gradient);
            }
            reducer.add(sums)?;
        }
        reducer.all_reduce(sums)?;
        sums.iter_mut().for_each(|sum| *sum /= batch as f32);

        state.advance(&sums[..WEIGHTS], LEARNING_RATE * (1.0 - step as f32 / steps as f32));
        if let Some(line) = progress.record(state.step, steps, sums[WEIGHTS]) {
            print_once(world, line)?;
        }
        Ok(ControlFlow::Continue(()))
    }

    fn conclude(&self, world: &Comm) -> Result<()> {
        let (hash, ranks) = (agreed_hash(world, &self.state.model)?, world.size());
        let sample = self.state.model.generate(&self.text[..CONTEXT], 200, world.seed());
        print_once(world, format!("sample: {}", text::printable(&sample)))?;
        print_once(
            world,
            format!("weights hash {} (equal on all {ranks} rank(s))", &hash.to_hex()[..16]),
        )
    }
}

/// Only rank 0 reads the text, so other hosts need no copy of the file.
fn share_text(world: &Comm, own: &[u8], path: Option<&Path>) -> Result<Vec<u8>> {
    let read =
        if world.rank() == 0 && own.is_empty() { text::read(path) } else { Ok(own.to_vec()) };
    let (mut text, error) =
        read.map_or_else(|error| (Vec::new(), Err(error)), |text| (text, Ok(())));
    world.broadcast_vec(&mut text, 0)?;
    error?;
    if text.is_empty() {
        // Rank 0 could not read the text, and is reporting why. The barrier fails once it has left;
        // the other ranks then exit without adding errors of their own.
        let _ = world.barrier();
        std::process::exit(1);
    }
    Ok(text)
}

/// The hash of the weights, once every rank is known to have the same.
fn agreed_hash(world: &Comm, model: &Model) -> Result<blake3::Hash> {
    let hash = blake3::hash(bytemuck::cast_slice(&model.weights));
    let mut hashes = vec![0; blake3::OUT_LEN * world.size()];
    world.all_gather(&hash.as_bytes()[..], &mut hashes)?;
    if let Some(other) = hashes.chunks(blake3::OUT_LEN).position(|theirs| hash != *theirs) {
        bail!("rank {other} and rank {} ended with different weights", world.rank());
    }
    Ok(hash)
}

/// Prints a line once for the whole world.
fn print_once(world: &Comm, line: String) -> Result<()> {
    if world.rank() == 0 {
        writeln!(stdout(), "{line}")?;
    }
    Ok(())
}

/// The losses since the last report.
struct Progress {
    started: Instant,
    losses: f64,
    steps: u64,
}

impl Progress {
    /// Notes a step's loss, and gives a line to print when one is due.
    fn record(&mut self, done: u64, total: u64, loss: f32) -> Option<String> {
        self.losses += f64::from(loss);
        self.steps += 1;
        let every = total.div_ceil(REPORTS).min(500);
        (done == 1 || done == total || done.is_multiple_of(every)).then(|| {
            let loss = std::mem::take(&mut self.losses) / std::mem::take(&mut self.steps) as f64;
            let (width, seconds) =
                (total.ilog10() as usize + 1, self.started.elapsed().as_secs_f64());
            format!("step {done:width$}/{total}  loss {loss:.4}  {seconds:5.1} s")
        })
    }
}
