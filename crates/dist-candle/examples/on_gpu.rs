//! Trains a small model on a GPU for each rank, and checks every step against the host's collectives.
//! `cargo xtask gpu-test` runs it.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Activation, AdamW, Optimizer, VarBuilder, VarMap, linear, loss, seq};
use dist_candle::{Collectives, DataParallel};
use distworld::{Comm, Op};

fn main() -> Result<()> {
    let world = distworld::init()?;
    let gpu = Device::new_cuda(world.device_comm()?.gpu().index())?;
    gpu.set_seed(world.rank() as u64)?;
    collectives(&world, &gpu)?;
    train(&world, &gpu)?;
    println!("finished");
    Ok(())
}

fn train(world: &Comm, gpu: &Device) -> Result<()> {
    let varmap = VarMap::new();
    let weights = VarBuilder::from_varmap(&varmap, DType::F32, gpu);
    let hidden = linear(16, 64, weights.pp("hidden"))?;
    let watched = hidden.weight().clone();
    let model = seq().add(hidden).add(Activation::Relu).add(linear(64, 1, weights.pp("out"))?);
    let mut optimizer = AdamW::new_lr(varmap.all_vars(), 0.03)?;
    let mut parallel = DataParallel::new(world, &varmap)?;

    let mut losses = Vec::new();
    for step in 0..30 {
        let batch = Tensor::randn(0f32, 1.0, (256, 16), gpu)?;
        let loss = loss::mse(&model.forward(&batch)?, &batch.sum_keepdim(1)?)?;
        let (own, means) = (loss.backward()?, parallel.backward(&loss)?);
        let [own, mean] =
            [&own, &means].map(|store| store.get(&watched).expect("it has a gradient"));
        let expected = own.to_device(&Device::Cpu)?.all_reduce(world, Op::Mean)?;
        ensure!(are_equal(mean, &expected)?, "in step {step} the GPU's mean is not the host's");
        optimizer.step(&means)?;
        losses.push(loss.to_scalar::<f32>()?);
    }
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    ensure!(last < first / 4.0, "the loss only went from {first} to {last}");
    // This fails unless all ranks have the same weights.
    println!("loss {first:.3} to {last:.3}; weights {}", parallel.weights_hash()?);
    Ok(())
}

/// Each collective, on a view that is only part of its storage.
fn collectives(world: &Comm, gpu: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let whole = Tensor::randn(0f32, 1.0, (world.size() + 2, 333), gpu)?.to_dtype(dtype)?;
        let calls = |whole: &Tensor| -> Result<_> {
            let view = whole.narrow(0, 1, world.size())?;
            let results = [
                view.t()?.all_reduce(world, Op::Sum)?,
                view.broadcast_from(world, world.size() - 1)?,
                view.all_gather(world, 1)?,
                view.reduce_scatter(world, Op::Mean, 0)?,
                view.all_to_all(world, 0)?,
                whole.clone(),
            ];
            view.all_reduce_in_place(world, Op::Sum)?;
            Ok(results)
        };
        let expected = calls(&whole.to_device(&Device::Cpu)?)?;
        for (index, (found, expected)) in calls(&whole)?.iter().zip(&expected).enumerate() {
            ensure!(are_equal(found, expected)?, "result {index} of {dtype:?} is not the host's");
        }
    }
    Ok(())
}

fn are_equal(on_gpu: &Tensor, on_host: &Tensor) -> Result<bool> {
    let values = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
    Ok(on_gpu.device().is_cuda() && values(on_gpu)? == values(on_host)?)
}
