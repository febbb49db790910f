//! Training on several ranks, against candle's on one process.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, SGD, VarMap};
use dist_candle::{Checkpoint, DataParallel, Progress, ShardedAdamW};
use distworld::testing::threads;
use distworld::{Comm, Shards};

const PARAMS: ParamsAdamW =
    ParamsAdamW { lr: 0.01, beta1: 0.8, beta2: 0.9, eps: 1e-3, weight_decay: 0.1 };
const NAMES: [&str; 5] = ["wide", "bias", "rare", "unused", "frozen"];

fn wave(shape: &[usize], phase: usize, dtype: DType) -> Tensor {
    let all = Tensor::arange(0f32, shape.iter().product::<usize>() as f32, &Device::Cpu).unwrap();
    let all = (all.affine(0.7, phase as f64).unwrap().sin().unwrap() * 0.1).unwrap();
    all.reshape(shape).unwrap().to_dtype(dtype).unwrap()
}

/// `wide` is long enough to be a bucket by itself, and is also `tied`.
struct Model(VarMap, [Var; 5]);

impl Model {
    fn new(seed: usize, dtype: DType) -> Self {
        let (varmap, shapes) = (VarMap::new(), [&[8, 4200][..], &[8], &[8], &[3], &[8]]);
        let vars = shapes.map(|shape| Var::from_tensor(&wave(shape, seed, dtype)).unwrap());
        let mut named = varmap.data().lock().unwrap();
        named.extend(NAMES.map(String::from).into_iter().zip(vars.clone()));
        named.insert("tied".into(), vars[0].clone());
        named.insert("count".into(), Var::new(&[seed as u32], &Device::Cpu).unwrap());
        drop(named);
        Self(varmap, vars)
    }

    /// Only the batches with an odd number use `rare`.
    fn loss(&self, batch: usize) -> Result<Tensor> {
        let [wide, bias, rare, _, frozen] =
            self.1.each_ref().map(|it| it.to_dtype(DType::F32).unwrap());
        let mut x = wave(&[2, 8], batch, DType::F32).broadcast_add(&(bias + frozen)?)?;
        if batch % 2 == 1 {
            x = x.broadcast_mul(&rare)?;
        }
        Ok((x.matmul(&wide)?.tanh()?.matmul(&wide.t()?)?.sqr()?.mean_all()? * 0.1)?)
    }

    fn mean_loss(&self, batches: impl Iterator<Item = usize>) -> Result<Tensor> {
        let losses = batches.map(|batch| self.loss(batch)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::stack(&losses, 0)?.mean_all()?)
    }

    fn trained(&self) -> Vec<Var> {
        self.1[..4].to_vec()
    }

    fn weights(&self) -> Vec<f32> {
        self.1.iter().flat_map(|var| floats(var)).collect()
    }
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    let largest = expected.iter().fold(0f32, |most, it| most.max(it.abs()));
    let worst = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0f32, f32::max);
    assert!(found.len() == expected.len() && found.iter().all(|it| it.is_finite()));
    assert!(largest > 0.0 && worst <= tolerance * largest, "off by {worst} of {largest}");
}

fn on<T: Send>(ranks: usize, body: impl Fn(&Comm) -> Result<T> + Sync) -> Vec<T> {
    threads(ranks, |world| body(&world).unwrap())
}

#[test]
fn gradients_are_those_of_the_mean_loss_in_every_type() {
    for (dtype, tolerance) in
        [(DType::F32, 1e-4), (DType::F64, 1e-4), (DType::BF16, 2e-2), (DType::F16, 1e-2)]
    {
        on(3, |world| {
            let model = Model::new(world.rank(), dtype);
            let mut parallel = DataParallel::new(world, &model.0)?.freeze(|name| name == "frozen");
            assert_eq!(model.weights(), Model::new(0, dtype).weights());
            // Rank 2 has two batches, and only rank 1 uses `rare`.
            if world.rank() == 2 {
                parallel.accumulate(&model.loss(4)?)?;
            }
            let found = parallel.backward(&model.loss(world.rank())?)?;
            let expected = model.mean_loss([0, 1, 2, 4].into_iter())?.backward()?;
            for var in &model.1[..3] {
                let found = found.get(var).unwrap();
                assert_eq!((found.dtype(), found.dims()), (dtype, var.dims()));
                assert_close(&floats(found), &floats(expected.get(var).unwrap()), tolerance);
            }
            assert_eq!(found.get_ids().count(), 3);
            Ok(())
        });
    }
}

#[test]
fn ranks_whose_data_ends_early_follow_the_others_to_the_end() -> Result<()> {
    let reference = Model::new(0, DType::F32);
    let mut optimizer = AdamW::new(reference.trained(), PARAMS)?;
    for batches in [0..3, 3..6, 6..7] {
        optimizer.backward_step(&reference.mean_loss(batches)?)?;
    }
    let found = on(3, |world| {
        let [plain, sharded] = [(); 2].map(|()| Model::new(world.rank(), DType::F32));
        let mut parallel = DataParallel::new(world, &plain.0)?;
        let mut optimizer = AdamW::new(plain.trained(), PARAMS)?;
        for batch in (0..7).skip(world.rank()).step_by(world.size()) {
            optimizer.step(&parallel.backward(&plain.loss(batch)?)?)?;
        }
        while let Some(grads) = parallel.reduce()? {
            optimizer.step(&grads)?;
        }
        parallel.weights_hash()?;

        let mut optimizer =
            ShardedAdamW::new(world, &sharded.0, PARAMS)?.freeze(|it| it == "frozen");
        for batch in (0..7).skip(world.rank()).step_by(world.size()) {
            optimizer.backward_step(&sharded.loss(batch)?)?;
        }
        while optimizer.step()?.is_some() {}
        Ok([plain.weights(), sharded.weights()])
    });
    found.iter().flatten().for_each(|found| assert_close(found, &reference.weights(), 1e-3));
    Ok(())
}

#[test]
fn the_sharded_optimizer_gives_the_bits_of_candles_own_on_any_number_of_ranks() {
    let run = |world: &Comm| {
        let [plain, sharded] = [(); 2].map(|()| Model::new(world.rank(), DType::F32));
        let (shards, max_norm) = (Shards::new(4)?, 0.01);
        let mut parallel =
            DataParallel::new(world, &plain.0)?.with_shards(shards).with_max_norm(max_norm);
        let mut candles = AdamW::new(plain.1.to_vec(), PARAMS)?;
        let mut ours = ShardedAdamW::new(world, &sharded.0, PARAMS)?
            .with_shards(shards)
            .with_max_norm(max_norm);
        for step in 0..4 {
            // In odd steps no shard uses `rare`.
            for batch in parallel.shards().map(|shard| (4 * step + shard) << (step % 2)) {
                parallel.accumulate(&plain.loss(batch)?)?;
                ours.accumulate(&sharded.loss(batch)?)?;
            }
            let clipped = parallel.reduce()?.unwrap();
            candles.step(&clipped)?;
            assert_eq!(ours.step()?, parallel.norm());
            let squares = plain.1.iter().flat_map(|var| clipped.get(var)).flat_map(floats);
            let norm = squares.map(|it| f64::from(it).powi(2)).sum::<f64>().sqrt();
            assert!(parallel.norm().unwrap() > max_norm && (norm / max_norm - 1.0).abs() < 1e-6);
            candles.set_learning_rate(ours.learning_rate() / 2.0);
            ours.set_learning_rate(ours.learning_rate() / 2.0);
        }
        assert!(plain.weights() == sharded.weights());
        assert!(ours.state_bytes().abs_diff(8 * (33_600 + 24) / world.size()) < 64);
        Ok(ours.weights_hash()?)
    };
    let hashes: Vec<_> = (1..=4).flat_map(|ranks| on(ranks, run)).collect();
    assert!(hashes.iter().all(|hash| *hash == hashes[0]));
}

#[test]
fn a_variable_that_differs_or_comes_late_is_named() {
    on(2, |world| {
        let model = Model::new(0, DType::F32);
        let add =
            |len: usize| model.0.get(len, "extra", Default::default(), DType::F32, &Device::Cpu);
        let mut parallel = DataParallel::new(world, &model.0)?;
        add(2 + world.rank())?;
        let error = parallel.backward(&model.loss(0)?).unwrap_err();
        assert!(error.to_string().contains("`extra` is new"), "{error}");
        let error = DataParallel::new(world, &model.0).unwrap_err();
        assert!(error.to_string().contains("`extra` is f32 [3] on rank 1, but f32 [2]"), "{error}");
        Ok(())
    });
}

#[test]
fn candle_opens_the_weights_of_a_checkpoint() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let saved = on(3, |world| {
        let model = Model::new(0, DType::BF16);
        let mut parallel = DataParallel::new(world, &model.0)?;
        SGD::new(model.trained(), 1.0)?.step(&parallel.backward(&model.loss(world.rank())?)?)?;
        parallel.save(&mut Checkpoint::new(&folder), Progress::default())?;
        Ok(model.weights())
    });
    assert_ne!(saved[0], Model::new(0, DType::BF16).weights());

    let mut model = Model::new(1, DType::BF16);
    let mut names = 0;
    for entry in std::fs::read_dir(&folder)? {
        let path = entry?.path();
        if path.file_name().unwrap().to_string_lossy().starts_with("weights") {
            let tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
            names += tensors.len();
            model.0.set(tensors.into_iter())?;
        }
    }
    assert!(names == 7 && model.weights() == saved[0]);
    on(2, |world| {
        let model = Model::new(1, DType::BF16);
        DataParallel::new(world, &model.0)?.load(&mut Checkpoint::new(&folder))?.unwrap();
        assert!(model.weights() == saved[0]);
        Ok(())
    });
    Ok(())
}
