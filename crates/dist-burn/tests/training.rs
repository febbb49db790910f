//! Training on several ranks, against burn's on one process. Ranks are threads.

use std::path::Path;

use anyhow::Result;
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::module::{Module, Param};
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData};
use burn::train::{
    InferenceStep, Learner, LearningResult, SupervisedTraining, TrainOutput, TrainStep,
};
use dist_burn::{Checkpoint, DataParallel, DataParallelStrategy, Progress};
use distworld::testing::threads;
use distworld::{Comm, Shards};

#[derive(Module, Debug)]
struct Model {
    layers: Vec<Param<Tensor<2>>>,
    /// Used only by batches whose first number is odd.
    rare: Param<Tensor<1>>,
    frozen: Param<Tensor<1>>,
    count: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

fn device() -> Device {
    Device::flex().autodiff()
}

fn wave<const D: usize>(
    shape: [usize; D],
    phase: usize,
    dtype: DType,
    device: &Device,
) -> Tensor<D> {
    let all =
        (0..shape.iter().product()).map(|at: usize| (0.7 * at as f32 + phase as f32).sin() / 2.0);
    Tensor::from_data(TensorData::new(all.collect(), shape), (device, dtype))
}

impl Model {
    fn new(seed: usize, dtype: DType) -> Self {
        let device = &device();
        let vector = || Param::from_tensor(wave([4], seed, dtype, device));
        Self {
            layers: vec![0, 1]
                .into_iter()
                .map(|at| Param::from_tensor(wave([4, 4], seed + at, dtype, device)))
                .collect(),
            rare: vector(),
            frozen: vector().no_grad(),
            count: Param::initialized(Default::default(), Tensor::from_data([seed as i32], device)),
            mask: Param::initialized(Default::default(), Tensor::from_data([seed == 0], device)),
        }
    }

    fn loss(&self, batch: &[usize]) -> Tensor<1> {
        let frozen = self.frozen.val();
        let rows = batch.iter().map(|at| wave([1, 4], *at, frozen.dtype(), &frozen.device()));
        let mut x = Tensor::cat(rows.collect(), 0) + frozen.unsqueeze();
        if batch[0] % 2 == 1 {
            x = x * self.rare.val().unsqueeze();
        }
        self.layers.iter().fold(x, |x, layer| x.matmul(layer.val()).tanh()).square().mean()
    }

    fn weights(&self) -> Vec<f32> {
        let layers = self.layers.iter().flat_map(|layer| floats(layer.val()));
        layers.chain(floats(self.rare.val())).chain(floats(self.frozen.val())).collect()
    }
}

impl TrainStep for Model {
    type Input = Vec<usize>;
    type Output = ();

    fn step(&self, batch: Vec<usize>) -> TrainOutput<()> {
        TrainOutput::new(self, self.loss(&batch).backward(), ())
    }
}

impl InferenceStep for Model {
    type Input = Vec<usize>;
    type Output = ();

    fn step(&self, batch: Vec<usize>) {
        assert!(floats(self.loss(&batch))[0].is_finite());
    }
}

fn floats<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() <= tolerance;
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_close),
        "{found:?}\n{expected:?}"
    );
}

fn on<T: Send>(ranks: usize, body: impl Fn(&Comm) -> Result<T> + Sync) -> Vec<T> {
    threads(ranks, |world| body(&world).unwrap())
}

/// Plain SGD, in which each step takes the mean loss of some batches.
fn on_one_process(dtype: DType, steps: &[&[&[usize]]]) -> Vec<f32> {
    let (mut model, mut optimizer) = (Model::new(0, dtype), SgdConfig::new().init());
    for batches in steps {
        let loss = Tensor::cat(batches.iter().map(|batch| model.loss(batch)).collect(), 0).mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(0.5, model, gradients);
    }
    assert_ne!(model.weights(), Model::new(0, dtype).weights());
    model.weights()
}

#[test]
fn a_loop_follows_one_process_in_every_type_and_when_data_ends_early() {
    for (dtype, tolerance) in [(DType::F32, 1e-6), (DType::BF16, 1e-2), (DType::F16, 2e-3)] {
        let expected = on_one_process(dtype, &[&[&[0], &[1], &[2]], &[&[3], &[4]]]);
        on(3, |world| {
            let (mut model, mut optimizer) =
                (Model::new(world.rank(), dtype), SgdConfig::new().init());
            let mut parallel = DataParallel::new(world, &mut model)?;
            for sample in (0..5).skip(world.rank()).step_by(world.size()) {
                let gradients = parallel.backward(&model, &model.loss(&[sample]))?;
                model = optimizer.step(0.5, model, gradients);
            }
            while let Some(gradients) = parallel.reduce(&model)? {
                model = optimizer.step(0.5, model, gradients);
            }
            assert_close(&model.weights(), &expected, tolerance);
            Ok(parallel.weights_hash(&model)?)
        });
    }
}

#[test]
fn tied_parameters_stay_one_tensor() {
    let tied = |seed| {
        let model = Model::new(seed, DType::F32);
        Model { layers: vec![model.layers[0].clone(); 2], ..model }
    };
    on(2, |world| {
        let (mut model, alone) = (tied(world.rank()), tied(0));
        let found = DataParallel::new(world, &mut model)?.backward(&model, &model.loss(&[0]))?;
        let expected = GradientsParams::from_grads(alone.loss(&[0]).backward(), &alone);
        let first = |all: &GradientsParams, model: &Model| {
            floats(all.get::<2>(model.layers[0].id).unwrap())
        };
        assert_eq!(first(&found, &model), first(&expected, &alone));
        Ok(())
    });
}

#[test]
fn a_parameter_that_differs_is_named() {
    on(2, |world| {
        let mut model = Model::new(0, DType::F32);
        model.layers.truncate(2 - world.rank());
        let error = DataParallel::new(world, &mut model).unwrap_err().to_string();
        assert!(error.contains("`layers.1` is missing on rank 1"), "{error}");
        Ok(())
    });
}

fn resume_loop(ranks: usize, folder: &Path, steps: u64) -> String {
    let run = |world: &Comm| {
        let (mut model, mut optimizer) =
            (Model::new(world.rank(), DType::F32), AdamConfig::new().init());
        let mut parallel =
            DataParallel::new(world, &mut model)?.with_shards(Shards::new(4)?).with_max_norm(0.01);
        let mut checkpoint = Checkpoint::new(folder);
        let mut progress: Progress =
            parallel.load(&mut checkpoint, &mut model, &mut optimizer)?.unwrap_or_default();
        while progress.step < steps {
            for shard in parallel.shards() {
                parallel.accumulate(
                    &model,
                    TrainStep::step(&model, vec![4 * progress.step as usize + shard]).grads,
                )?;
            }
            let gradients = parallel.reduce(&model)?.unwrap();
            assert!(parallel.norm().unwrap() > 0.01);
            (model, progress.step) = (optimizer.step(0.01, model, gradients), progress.step + 1);
        }
        parallel.save(&mut checkpoint, &model, &optimizer, progress)?;
        Ok(parallel.weights_hash(&model)?)
    };
    on(ranks, run).remove(0)
}

#[test]
fn state_that_burn_would_convert_to_another_type_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    on(2, |world| {
        let (mut model, mut adam) = (Model::new(0, DType::BF16), AdamConfig::new().init());
        let (mut parallel, mut checkpoint) =
            (DataParallel::new(world, &mut model)?, Checkpoint::new(&folder));
        let gradients = parallel.backward(&model, &model.loss(&[0]))?;
        model = adam.step(0.01, model, gradients);
        parallel.save(&mut checkpoint, &model, &adam, Progress::default())?;
        let error = parallel.load(&mut checkpoint, &mut model, &mut adam).unwrap_err();
        assert!(error.to_string().contains("BF16, but burn would load it as F32"), "{error}");
        Ok(())
    });
    Ok(())
}

#[test]
fn a_loop_has_the_same_bits_whichever_ranks_save_and_load_it() -> Result<()> {
    let [whole, parts] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let hashes =
        [(4, 2), (3, 3), (2, 4)].map(|(ranks, steps)| resume_loop(ranks, parts.path(), steps));
    assert!(hashes[2] == resume_loop(1, whole.path(), 4) && hashes[1] != hashes[2]);

    on(1, |world| {
        let (mut model, mut sgd) = (Model::new(0, DType::F32), SgdConfig::new().init());
        let parallel = DataParallel::new(world, &mut model)?;
        let error = parallel.load(&mut Checkpoint::new(&parts), &mut model, &mut sgd).unwrap_err();
        assert!(
            error.to_string().contains("checkpoint.json: it is of another optimizer"),
            "{error}"
        );
        Ok(())
    });
    Ok(())
}

#[derive(Clone)]
struct Indices;

impl Batcher<usize, Vec<usize>> for Indices {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        items
    }
}

/// Runs a `Learner` on the numbers below `items`, in batches of 2.
fn learn(
    learner: Learner<Model>,
    (items, shuffle): (usize, Option<u64>),
    configure: impl FnOnce(SupervisedTraining<Model>) -> SupervisedTraining<Model>,
) -> LearningResult<Model> {
    let loader = || {
        let builder = DataLoaderBuilder::new(Indices).batch_size(2);
        shuffle
            .into_iter()
            .fold(builder, DataLoaderBuilder::shuffle)
            .build(InMemDataset::new((0..items).collect()))
    };
    let logs = tempfile::tempdir().unwrap();
    configure(SupervisedTraining::new(&logs, loader(), loader()).with_application_logger(None))
        .launch(learner)
}

#[test]
fn a_learner_follows_one_process() {
    // Of 7 items, the ranks get 0 to 3 and 3 to 6. Accumulated gradients are summed, which doubles the rate.
    type Steps<'a> = &'a [&'a [&'a [usize]]];
    let cases: [(usize, f64, Steps); 2] = [
        (1, 0.5, &[&[&[0, 1], &[3, 4]], &[&[2, 3], &[5, 6]]]),
        (2, 0.25, &[&[&[0, 1], &[2, 3], &[3, 4], &[5, 6]]]),
    ];
    for (accumulation, rate, steps) in cases {
        let expected = on_one_process(DType::F32, steps);
        on(2, |world| {
            let learner =
                Learner::new(Model::new(world.rank(), DType::F32), SgdConfig::new().init(), rate);
            let strategy = DataParallelStrategy::new(world).into();
            let result = learn(learner, (7, None), |it| {
                it.with_training_strategy(strategy).grads_accumulation(accumulation)
            });
            assert!(result.error.is_none(), "{:?}", result.error);
            assert_close(&result.model.weights(), &expected, 1e-6);
            Ok(())
        });
    }
}

#[test]
fn a_learner_has_the_same_bits_whichever_ranks_save_and_load_it() -> Result<()> {
    let resume = |ranks, folder: &Path, epochs| {
        let run = |world: &Comm| {
            let scheduler = ExponentialLrSchedulerConfig::new(0.05, 0.9).init().unwrap();
            let learner = Learner::new(
                Model::new(world.rank(), DType::F32),
                AdamConfig::new().init(),
                scheduler,
            );
            let strategy = DataParallelStrategy::new(world).with_shards(Shards::new(3)?);
            let strategy = strategy.with_checkpoint(Checkpoint::new(folder)).into();
            let result = learn(learner, (17, Some(5)), |it| {
                it.with_training_strategy(strategy).num_epochs(epochs)
            });
            Ok(result.error.map_or(Ok(result.model.weights()), |error| Err(error.to_string())))
        };
        on(ranks, run).remove(ranks - 1)
    };
    let [whole, parts] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let weights = [(4, 1), (3, 2), (2, 3)]
        .map(|(ranks, epochs)| resume(ranks, parts.path(), epochs).unwrap());
    assert!(weights[2] == resume(1, whole.path(), 3).unwrap() && weights[1] != weights[2]);

    std::fs::write(parts.path().join("checkpoint.json"), "{")?;
    assert!(resume(2, parts.path(), 4).unwrap_err().contains("checkpoint.json"));
    Ok(())
}

#[test]
fn when_one_ranks_learner_is_interrupted_all_stop() {
    on(2, |world| {
        let learner = Learner::new(Model::new(0, DType::F32), SgdConfig::new().init(), 0.5);
        let result = learn(learner, (8, None), |training| {
            if world.rank() == 1 {
                training.interrupter().stop(Some("enough"));
            }
            training.with_training_strategy(DataParallelStrategy::new(world).into())
        });
        let reason = result.interrupted.unwrap().reason.unwrap();
        assert_eq!(reason, ["another rank was interrupted", "enough"][world.rank()]);
        assert_eq!(result.model.weights(), Model::new(0, DType::F32).weights());
        Ok(())
    });
}
