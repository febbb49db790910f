//! Fine-tunes a pretrained GPT-2 on a text, with a sharded AdamW and clipping.
//!
//! ```text
//! cargo run --release --example finetune -- [FILE] [-n RANKS] [--steps TOTAL] [--checkpoint FOLDER]
//! ```
//!
//! A batch is divided into logical shards, so the weights' hash is the same on any number of ranks. A rank
//! that is lost takes its share of the optimizer's state with it, so the survivors replay from the last
//! checkpoint, or else from the start. Ranks that join take over their shares, and nothing is replayed.

mod gpt2;
mod input;

use std::fs;
use std::io::{Write, stdout};
use std::num::{NonZeroU64, NonZeroUsize};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::{ParamsAdamW, VarMap};
use clap::Parser;
use dist_candle::{Batches, Checkpoint, LastBatch, Progress, ShardedAdamW};
use distworld::{Comm, Config, Elastic, ElasticState, Op, Samples, Shards, WorldChange};

use crate::gpt2::Gpt2;
use crate::input::Files;

/// Fine-tunes a pretrained language model on several ranks.
#[derive(Parser)]
struct Args {
    /// The text to learn from, in UTF-8 [default: a short built-in one]
    file: Option<PathBuf>,
    /// A GPT-2 model's name on huggingface.co, or its folder
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// How many ranks to start [default: the launcher's, or 2]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// How many optimizer steps to end at, those of a checkpoint included
    #[arg(long, default_value_t = 6)]
    steps: u64,
    /// How many logical shards a batch has; this decides the result's bits, and the ranks don't
    #[arg(long, default_value_t = 4)]
    shards: usize,
    /// The passages in each shard of a batch
    #[arg(long, default_value = "2")]
    passages: NonZeroUsize,
    /// The tokens to guess in each passage
    #[arg(long, default_value = "32")]
    tokens: NonZeroUsize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 1e-4)]
    rate: f64,
    /// Resume from this folder if it has a checkpoint, and save there at the end
    #[arg(long, value_name = "FOLDER")]
    checkpoint: Option<PathBuf>,
    /// Also save after every so many steps
    #[arg(long, value_name = "STEPS", requires = "checkpoint")]
    save_every: Option<NonZeroU64>,
    /// Have rank 0 die of SIGKILL when it has done this many steps
    #[arg(long, value_name = "STEP")]
    kill_at: Option<u64>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let config = Config::new().default_ranks(2).ranks(args.ranks).min_ranks(1);
    distworld::launch(config, |world| run(world, &args))
}

/// Trains on whichever ranks the job has.
fn run(world: Comm, args: &Args) -> Result<()> {
    // One rank on each host downloads what is missing, and the others then find it there. The members are
    // in the loop by the time that a newcomer comes, so it can make no collective before that.
    if !world.is_newcomer() {
        if world.local_rank() == 0 {
            Files::find(&args.model, true)?;
        }
        world.barrier()?;
    }
    let files = Files::find(&args.model, world.is_newcomer())?;
    let tokens = input::tokens(args.file.as_deref(), &files.tokenizer)?;
    let describe = |folder: &PathBuf| checkpoint(folder, &world, args, &files, &tokens);
    let checkpoint = args.checkpoint.as_ref().map(describe).transpose()?;

    let varmap = VarMap::new();
    let model = Gpt2::new(&files.config, &varmap)?;
    let (len, most) = (args.tokens.get(), model.config.n_positions);
    ensure!(len <= most, "the model takes at most {most} tokens at once");
    ensure!(tokens.len() > len, "the text has {} tokens, and needs over {len}", tokens.len());
    let passages: Vec<_> = tokens.windows(len + 1).step_by(len).collect();
    let (shards, samples) = (Shards::new(args.shards)?, Samples::new(passages.len(), world.seed()));
    let batches =
        Batches::new(samples, args.passages.get().saturating_mul(shards.count()), LastBatch::Pad)?;
    let mut job = Job {
        args,
        weights: &files.weights,
        tokens: tokens.len(),
        passages,
        shards,
        batches,
        varmap,
        model,
        optimizer: None,
        progress: Progress::default(),
        checkpoint,
        kill_at: args.kill_at.filter(|_| world.rank() == 0),
        started: Instant::now(),
    };
    Elastic::new(..).run(world, &mut job, |world, job| job.step(world)).map(drop)
}

/// Its labels keep it from going on with a run that had other inputs.
fn checkpoint(
    folder: &Path,
    world: &Comm,
    args: &Args,
    files: &Files,
    tokens: &[u32],
) -> Result<Checkpoint> {
    // Better to fail now than after all the training.
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let model = blake3::Hasher::new().update_reader(fs::File::open(&files.weights)?)?.finalize();
    Ok(Checkpoint::new(folder)
        .label("model's hash", &model.to_hex()[..16])
        .label("text's hash", &blake3::hash(bytemuck::cast_slice(tokens)).to_hex()[..16])
        .label("seed", world.seed())
        .label("--shards", args.shards)
        .label("--passages", args.passages)
        .label("--tokens", args.tokens))
}

/// What a rank keeps when its world is replaced.
struct Job<'a> {
    args: &'a Args,
    weights: &'a Path,
    tokens: usize,
    passages: Vec<&'a [u32]>,
    shards: Shards,
    batches: Batches,
    varmap: VarMap,
    model: Gpt2,
    /// That of the last world whose ranks all had their shares.
    optimizer: Option<ShardedAdamW>,
    progress: Progress,
    checkpoint: Option<Checkpoint>,
    kill_at: Option<u64>,
    started: Instant,
}

impl ElasticState<anyhow::Error> for Job<'_> {
    fn completed_steps(&self) -> u64 {
        self.progress.step
    }

    /// Goes on from the last world's state if that is whole, else from the checkpoint, and else from the
    /// pretrained weights.
    fn share(&mut self, world: &Comm, change: &WorldChange) -> Result<()> {
        let (args, ranks) = (self.args, world.size());
        if let Some(cause) = &change.cause {
            print_once(world, format!("{}; {ranks} rank(s) are left", cause.kind()))?;
        }
        let params = ParamsAdamW { lr: args.rate, ..Default::default() };
        let new_optimizer = || -> Result<_> {
            let optimizer = ShardedAdamW::new(world, &self.varmap, params.clone())?;
            Ok(optimizer.with_shards(self.shards).with_max_norm(1.0))
        };
        let mut optimizer = if change.step > 0 { Some(new_optimizer()?) } else { None };
        let is_whole = optimizer.as_mut().map(|new| new.take_over(self.optimizer.as_ref()));
        if is_whole.transpose()? == Some(true) {
            let mut place = [self.progress.step, self.progress.epoch, self.progress.position];
            world.broadcast(&mut place, 0)?;
            [self.progress.step, self.progress.epoch, self.progress.position] = place;
        } else {
            (self.optimizer, self.progress) = (None, Progress::default());
            if world.rank() == 0 {
                let cannot = || format!("cannot load {}", self.weights.display());
                gpt2::load(&self.varmap, self.weights).with_context(cannot)?;
            }
            let new = optimizer.insert(new_optimizer()?);
            let loaded = self.checkpoint.as_mut().map(|checkpoint| new.load(checkpoint));
            self.progress = loaded.transpose()?.flatten().unwrap_or_default();
        }
        self.optimizer = optimizer;

        let (first, steps, tokens) = (self.progress.step, args.steps, self.tokens);
        ensure!(first <= steps, "the checkpoint is at step {first}, which is past --steps {steps}");
        let weights: usize = self.varmap.all_vars().iter().map(|var| var.elem_count()).sum();
        let layout = format!("{} shard(s) on {ranks} rank(s)", self.shards.count());
        print_once(
            world,
            format!("from step {first}: {weights} weights, {tokens} tokens, {layout}"),
        )
    }
}

impl Job<'_> {
    fn step(&mut self, world: &Comm) -> Result<ControlFlow<()>> {
        let Self { args, shards, .. } = *self;
        let (optimizer, steps) =
            (self.optimizer.as_mut().context("the state comes first")?, args.steps);
        if self.progress.step == steps {
            let bytes = optimizer.state_bytes();
            print_once(world, format!("optimizer state on this rank: {bytes} bytes"))?;
            return print_once(world, format!("weights {}", optimizer.weights_hash()?))
                .map(ControlFlow::Break);
        }
        if self.kill_at == Some(self.progress.step) {
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            )?;
        }
        let (mut progress, mut loss) = (self.progress, [0.0]);
        let batch = self.batches.next(&mut progress);
        for shard in optimizer.shards() {
            let own = batch.samples(shards, shard).into_iter().map(|at| self.passages[at].to_vec());
            let own = self.model.loss(&Tensor::new(own.collect::<Vec<_>>(), &Device::Cpu)?)?;
            optimizer.accumulate(&own)?;
            loss[0] += f64::from(own.to_scalar::<f32>()?) / shards.count() as f64;
        }
        // Before the update, so that once that has succeeded only a save can fail.
        world.all_reduce(&mut loss, Op::Sum)?;
        let norm = optimizer.step()?.unwrap_or_default();
        let (step, [loss], seconds) = (progress.step, loss, self.started.elapsed().as_secs_f64());
        print_once(
            world,
            format!("step {step}/{steps}  loss {loss:.4}  norm {norm:.2}  {seconds:.1} s"),
        )?;

        let is_due = step == steps || args.save_every.is_some_and(|every| step % every == 0);
        if let Some(checkpoint) = self.checkpoint.as_mut().filter(|_| is_due) {
            // A step whose save has failed must be taken again, from the last checkpoint.
            let saved = optimizer.save(checkpoint, progress);
            saved.inspect_err(|_| self.optimizer = None)?;
            print_once(world, format!("saved step {step}"))?;
        }
        self.progress = progress;
        Ok(ControlFlow::Continue(()))
    }
}

fn print_once(world: &Comm, line: String) -> Result<()> {
    if world.rank() == 0 {
        writeln!(stdout(), "{line}")?;
    }
    Ok(())
}
