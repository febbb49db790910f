//! Trains a small byte-level language model, data-parallel, on any text file.
//!
//! ```text
//! cargo run --release --example train -- [FILE] [-n RANKS]
//! ```
//!
//! The program starts its own ranks, or joins those of any launcher. Each rank
//! computes the gradient of its shard of a batch, one `all_reduce` adds them,
//! and all take the same step. The weights' hash is the same on every transport.

mod adam;
mod model;
mod random;
mod text;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::Parser;
use distworld::{Comm, Config, Op};

use crate::adam::Adam;
use crate::model::{CONTEXT, Model, WEIGHTS};

const DEFAULT_RANKS: usize = 4;
const LEARNING_RATE: f32 = 0.01;
const REPORTS: usize = 10;

/// Trains a small byte-level language model on several ranks.
#[derive(Parser)]
struct Args {
    /// The text to learn from [default: a built-in story]
    file: Option<PathBuf>,
    /// How many ranks to start [default: the launcher's, or 4]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// How many optimiser steps to take
    #[arg(long, default_value = "1000")]
    steps: NonZeroUsize,
    /// The samples in one step, over all ranks
    #[arg(long, default_value_t = 192, value_parser = clap::value_parser!(u32).range(1..))]
    batch: u32,
    /// Chooses the first weights and the samples
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let config = Config::new().seed(args.seed);
    let config = match args.ranks {
        Some(ranks) => config.ranks(ranks),
        None => config.default_ranks(DEFAULT_RANKS),
    };
    distworld::launch(config, |world| run(&world, &args).map_err(|error| format!("{error:#}")))
}

fn run(world: &Comm, args: &Args) -> Result<()> {
    let Some(text) = share_text(world, args.file.as_deref())? else { return Ok(()) };
    let (bytes, ranks, transport) = (text.len(), world.size(), world.transport());
    say(
        world,
        format!("{WEIGHTS} weights, {bytes} bytes of text, {ranks} rank(s), transport {transport}"),
    )?;

    let model = train(world, &text, args)?;

    let sample = model.generate(&text[..CONTEXT], 200, world.seed());
    say(world, format!("sample: {}", text::printable(&sample)))?;
    let hash = agreed_hash(world, &model)?;
    say(world, format!("weights hash {} (equal on all {ranks} rank(s))", &hash.to_hex()[..16]))
}

fn train(world: &Comm, text: &[u8], args: &Args) -> Result<Model> {
    let (steps, batch, seed) = (args.steps.get(), args.batch as usize, world.seed());
    let mut model = Model::new(seed);
    let mut adam = Adam::new(WEIGHTS);
    let mut progress = Progress { started: Instant::now(), losses: 0.0, steps: 0 };
    // The gradient, and after it the loss, so that one call adds up both.
    let mut sums = vec![0.0; WEIGHTS + 1];

    for step in 0..steps {
        let samples = shard(batch, world.rank(), world.size());
        shard_gradient(&model, samples.map(|i| text::sample(text, seed, step, i)), &mut sums);
        world.all_reduce(&mut sums, Op::Sum)?;
        sums.iter_mut().for_each(|sum| *sum /= batch as f32);

        let rate = LEARNING_RATE * (1.0 - step as f32 / steps as f32);
        adam.step(&mut model.weights, &sums[..WEIGHTS], rate);
        if let Some(line) = progress.record(step + 1, steps, sums[WEIGHTS]) {
            say(world, line)?;
        }
    }
    Ok(model)
}

/// The indices of the samples in one of a batch's `shards` contiguous parts.
fn shard(batch: usize, shard: usize, shards: usize) -> Range<usize> {
    batch * shard / shards..batch * (shard + 1) / shards
}

/// Fills `sums` with the samples' total gradient, followed by their total loss.
fn shard_gradient<'a>(
    model: &Model,
    samples: impl Iterator<Item = &'a model::Sample>,
    sums: &mut [f32],
) {
    sums.fill(0.0);
    let (gradient, loss) = sums.split_at_mut(WEIGHTS);
    for sample in samples {
        loss[0] += model.backward(sample, gradient);
    }
}

/// Only rank 0 reads the text, so other hosts need no copy of the file. If it
/// cannot, it alone has an error to tell, and the other ranks get `None`.
fn share_text(world: &Comm, path: Option<&Path>) -> Result<Option<Vec<u8>>> {
    let read = if world.rank() == 0 { text::read(path) } else { Ok(Vec::new()) };
    let mut len = [read.as_ref().map_or(0, Vec::len)];
    world.broadcast(&mut len, 0)?;
    let mut text = read?;
    text.resize(len[0], 0);
    if text.is_empty() {
        return Ok(None);
    }
    world.broadcast(&mut text, 0)?;
    Ok(Some(text))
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
fn say(world: &Comm, line: String) -> Result<()> {
    if world.rank() == 0 {
        writeln!(stdout(), "{line}")?;
    }
    Ok(())
}

/// The losses since the last report.
struct Progress {
    started: Instant,
    losses: f64,
    steps: usize,
}

impl Progress {
    /// Notes a step's loss, and gives a line to print when one is due.
    fn record(&mut self, done: usize, total: usize, loss: f32) -> Option<String> {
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
