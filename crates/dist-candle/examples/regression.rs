//! Learns to add four numbers. It is the program of the manual's diff, and runs under any launcher.

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, linear, loss};

fn main() -> anyhow::Result<()> {
    let world = distworld::init()?;
    let varmap = VarMap::new();
    let model = linear(4, 1, VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
    let mut optimizer = AdamW::new_lr(varmap.all_vars(), 0.1)?;
    let mut parallel = dist_candle::DataParallel::new(&world, &varmap)?;

    let samples = Tensor::randn(0f32, 1.0, (2400, 4), &Device::Cpu)?;
    for batch in samples.chunk(200, 0)? {
        let batch = batch.chunk(world.size(), 0)?.swap_remove(world.rank());
        let loss = loss::mse(&model.forward(&batch)?, &batch.sum_keepdim(1)?)?;
        optimizer.step(&parallel.backward(&loss)?)?;
    }
    println!("{:.2?}", model.weight().to_vec2::<f32>()?);
    Ok(())
}
