//! Trains a classifier on synthetic data: points on the three arms of a spiral, with some noise.
//!
//! ```text
//! cargo run --release --example classify -- [-n RANKS] [--steps TOTAL] [--checkpoint FOLDER]
//! ```
//!
//! A batch is divided into logical shards, so the weights' hash is the same on any number of ranks. When a
//! rank is lost, the survivors replay from the last checkpoint, or else from the start.

use std::f32::consts::TAU;
use std::fs;
use std::io::{Write, stdout};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Int, Tensor, TensorData};
use clap::Parser;
use dist_burn::{Batches, Checkpoint, DataParallel, LastBatch};
use distworld::{Comm, Config, ErrorKind, Op, Samples, Shards};
use rustix::process::{Signal, getpid, kill_process};

const ARMS: usize = 3;
const WIDTH: usize = 48;
/// The points that follow these are held out.
const TRAINING_POINTS: usize = 3000;
const HELD_OUT_POINTS: usize = 600;
const POINTS_IN_A_SHARD: usize = 32;
const LEARNING_RATE: f64 = 0.01;

/// Trains a classifier of synthetic points on several ranks.
#[derive(Parser)]
struct Args {
    /// How many ranks to start [default: the launcher's, or 2]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// How many optimizer steps to end at, those of a checkpoint included
    #[arg(long, default_value_t = 300)]
    steps: u64,
    /// How many logical shards a batch has; this decides the result's bits, and the ranks don't
    #[arg(long, default_value_t = 4)]
    shards: usize,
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

#[derive(Module, Debug)]
struct Classifier {
    input: Linear,
    hidden: Linear,
    output: Linear,
}

impl Classifier {
    fn new(device: &Device) -> Self {
        let layer = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self { input: layer(2, WIDTH), hidden: layer(WIDTH, WIDTH), output: layer(WIDTH, ARMS) }
    }

    fn scores(&self, points: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(relu(self.input.forward(points)))))
    }
}

/// The points with these indices, and the arm that each lies on.
fn points(samples: Samples, indices: &[usize], device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let point = |&index: &usize| {
        let bits = samples.seed(0, index);
        let [radius, noise] = [bits as u16, (bits >> 16) as u16].map(|it| f32::from(it) / 65536.0);
        let angle = TAU * ((index % ARMS) as f32 / ARMS as f32 + radius + noise / 5.0);
        [angle.cos(), angle.sin()].map(|it| it * (0.2 + 2.0 * radius))
    };
    let points = TensorData::new(indices.iter().flat_map(point).collect(), [indices.len(), 2]);
    let arms = TensorData::new(
        indices.iter().map(|index| (index % ARMS) as i32).collect(),
        [indices.len()],
    );
    (Tensor::from_data(points, device), Tensor::from_data(arms, device))
}

fn main() -> ExitCode {
    let args = Args::parse();
    let config = Config::new().default_ranks(2).ranks(args.ranks).min_ranks(1);
    distworld::launch(config, |world| run(world, &args))
}

/// Trains, and goes on with the ranks that are left whenever one is lost.
fn run(mut world: Comm, args: &Args) -> Result<()> {
    let mut checkpoint = None;
    if let Some(folder) = &args.checkpoint {
        // Better to fail now than after all the training.
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        checkpoint = Some(
            Checkpoint::new(folder).label("seed", world.seed()).label("--shards", args.shards),
        );
    }
    let kill_at = args.kill_at.filter(|_| world.rank() == 0);
    while let Err(error) = train(&world, args, &mut checkpoint, kill_at) {
        let Some(dist_burn::Error::Comm(cause)) = error.downcast_ref() else { return Err(error) };
        let survivors = world.shrink()?;
        // With nobody lost, only a link that broke will not fail in the same way again.
        let is_link = matches!(cause.kind(), ErrorKind::PeerUnreachable { .. });
        ensure!(survivors.size() < world.size() || is_link, error);
        world = survivors;
        print_once(&world, format!("{}; {} rank(s) are left", cause.kind(), world.size()))?;
    }
    Ok(())
}

/// Trains from the checkpoint, or else from the start, to the last step.
fn train(
    world: &Comm,
    args: &Args,
    checkpoint: &mut Option<Checkpoint>,
    kill_at: Option<u64>,
) -> Result<()> {
    let device = Device::flex().autodiff();
    device.seed(world.seed());
    let (mut model, mut optimizer) = (Classifier::new(&device), AdamWConfig::new().init());
    let (shards, samples) =
        (Shards::new(args.shards)?, Samples::new(TRAINING_POINTS, world.seed()));
    let batches = Batches::new(samples, POINTS_IN_A_SHARD * shards.count(), LastBatch::Pad)?;
    let cross_entropy = CrossEntropyLossConfig::new().init(&device);

    let mut parallel = DataParallel::new(world, &mut model)?.with_shards(shards).with_max_norm(1.0);
    let loaded = checkpoint.as_mut().map(|it| parallel.load(it, &mut model, &mut optimizer));
    let mut progress = loaded.transpose()?.flatten().unwrap_or_default();
    let (first, steps) = (progress.step, args.steps);
    ensure!(first <= steps, "the checkpoint is at step {first}, which is past --steps {steps}");
    let layout = format!("{} shard(s) on {} rank(s)", shards.count(), world.size());
    print_once(world, format!("from step {first}: {TRAINING_POINTS} synthetic points, {layout}"))?;

    while progress.step < steps {
        if kill_at == Some(progress.step) {
            kill_process(getpid(), Signal::KILL)?;
        }
        let (batch, mut loss) = (batches.next(&mut progress), [0.0]);
        for shard in parallel.shards() {
            let (points, arms) = points(samples, &batch.samples(shards, shard), &device);
            let own = cross_entropy.forward(model.scores(points), arms);
            parallel.accumulate(&model, GradientsParams::from_grads(own.backward(), &model))?;
            loss[0] += own.into_scalar::<f64>() / shards.count() as f64;
        }
        if let Some(gradients) = parallel.reduce(&model)? {
            model = optimizer.step(LEARNING_RATE, model, gradients);
        }
        let step = progress.step;
        if step == first + 1 || step == steps || step % 50 == 0 {
            world.all_reduce(&mut loss, Op::Sum).map_err(dist_burn::Error::Comm)?;
            print_once(world, format!("step {step}/{steps}  loss {:.4}", loss[0]))?;
        }
        let is_due = step == steps || args.save_every.is_some_and(|every| step % every == 0);
        if let Some(checkpoint) = checkpoint.as_mut().filter(|_| is_due) {
            parallel.save(checkpoint, &model, &optimizer, progress)?;
            print_once(world, format!("saved step {step}"))?;
        }
    }

    let held_out = Vec::from_iter(TRAINING_POINTS..TRAINING_POINTS + HELD_OUT_POINTS);
    let (points, arms) = points(samples, &held_out, &device.inner());
    let guesses = model.valid().scores(points).argmax(1).reshape([HELD_OUT_POINTS]);
    let accuracy = guesses.equal(arms).float().mean().into_scalar::<f64>() * 100.0;
    print_once(world, format!("held-out accuracy {accuracy:.1}% of {HELD_OUT_POINTS} points"))?;
    print_once(world, format!("weights {}", parallel.weights_hash(&model)?))
}

fn print_once(world: &Comm, line: String) -> Result<()> {
    if world.rank() == 0 {
        writeln!(stdout(), "{line}")?;
    }
    Ok(())
}
