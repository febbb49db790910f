//! Measures what data parallelism costs, on 2 ranks with one thread each.
//!
//! ```text
//! RAYON_NUM_THREADS=1 cargo run --release --example bench
//! ```
//!
//! The ways that are compared take turns, and each figure is the median of the turns' ratios.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Activation, AdamW, Optimizer, VarBuilder, VarMap};
use dist_candle::{DataParallel, ShardedAdamW};
use distworld::{Bind, Comm, Config, Op};

const TURNS: usize = 41;
const LAYERS: usize = 8;
const WIDTH: usize = 512;
/// On each rank.
const SAMPLES: usize = 256;

fn main() -> ExitCode {
    distworld::launch(Config::new().default_ranks(2).bind(Bind::Core), |world| run(&world))
}

/// How long the slowest rank takes, when all begin together.
fn time(world: &Comm, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let started = Instant::now();
    work()?;
    let mut seconds = [started.elapsed().as_secs_f64()];
    world.all_reduce(&mut seconds, Op::Max)?;
    Ok(seconds[0])
}

fn run(world: &Comm) -> Result<()> {
    ensure!(candle_core::utils::get_num_threads() == 1, "set RAYON_NUM_THREADS=1");
    let varmap = VarMap::new();
    let builder = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
    let mut model = candle_nn::seq();
    for layer in 0..LAYERS {
        model =
            model.add(candle_nn::linear(WIDTH, WIDTH, builder.pp(layer))?).add(Activation::Relu);
    }
    let samples = Tensor::randn(0f32, 1.0, (SAMPLES, WIDTH), &Device::Cpu)?;
    let loss = || model.forward(&samples)?.sub(&samples)?.sqr()?.mean_all();
    let mut parallel = DataParallel::new(world, &varmap)?;
    let mut sharded = ShardedAdamW::new(world, &varmap, Default::default())?;
    let only_self = world.split(Some(world.rank()), 0)?.expect("it has a colour");
    let mut unsharded = ShardedAdamW::new(&only_self, &varmap, Default::default())?;
    let mut optimizer = AdamW::new(varmap.all_vars(), Default::default())?;
    let weights = LAYERS * (WIDTH + 1) * WIDTH;
    let (mut flat, ranks) = (vec![0f32; weights], world.size() as f64);

    let mut turns = Vec::new();
    for _ in 0..TURNS {
        // The tensors are kept, since freeing what the backward pass made is candle's work.
        let fresh = loss()?.backward()?;
        let kept: Vec<_> = fresh.get_ids().filter_map(|id| fresh.get_id(*id).cloned()).collect();
        let mut mean = None;
        let adapter = time(world, || {
            parallel.accumulate_fresh(fresh)?;
            mean = parallel.reduce()?;
            Ok(())
        })?;
        drop((kept, mean));
        // Like the gradients, the bare buffer has just been written, amid a backward pass.
        let other = loss()?.backward()?;
        flat.fill(1.0);
        let bare = time(world, || Ok(world.all_reduce(&mut flat, Op::Mean)?))?;
        drop(other);

        // The other ranks sleep meanwhile, and then take the weights of rank 0 again.
        let on_rank_0 = |step: &mut dyn FnMut() -> Result<()>| {
            time(world, || if world.rank() == 0 { step() } else { Ok(()) })
        };
        let alone = on_rank_0(&mut || Ok(optimizer.backward_step(&loss()?)?))?;
        let ours_alone = on_rank_0(&mut || Ok(unsharded.backward_step(&loss()?)?))?;
        DataParallel::new(world, &varmap)?;
        let together = time(world, || Ok(optimizer.step(&parallel.backward(&loss()?)?)?))?;
        let ours = time(world, || Ok(sharded.backward_step(&loss()?)?))?;
        let speed_ups = [alone / together, ours_alone / ours].map(|ratio| ranks * ratio);
        turns.push([adapter / bare - 1.0, bare, alone, ours_alone, speed_ups[0], speed_ups[1]]);
    }
    let [beyond, bare, alone, ours_alone, together, ours] = std::array::from_fn(|figure| {
        turns.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        turns[TURNS / 2][figure]
    });
    let share = sharded.state_bytes() as f64 / (8 * weights) as f64;
    if world.rank() == 0 {
        let [bare, alone, ours_alone] = [bare, alone, ours_alone].map(|seconds| seconds * 1e3);
        println!("{weights} weights, {SAMPLES} samples on each of {ranks} ranks");
        println!("a bare allreduce over {} takes {bare:.2} ms", world.transport());
        println!("time in the adapter beyond that: {:+.0}%", beyond * 100.0);
        println!(
            "candle's AdamW: {alone:.0} ms a step on one rank, {together:.2}x the samples on all"
        );
        println!(
            "ShardedAdamW: {ours_alone:.0} ms a step on one rank, {ours:.2}x the samples on all"
        );
        println!("optimizer memory of a rank, against candle's AdamW: {share:.3}");
    }
    Ok(())
}
