//! Data parallelism for burn's `Learner`.

mod records;

use std::sync::Arc;

use burn::optim::GradientsAccumulator;
use burn::train::train::WorkerFailure;
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel,
    SupervisedLearningStrategy, SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents,
    TrainingError, TrainingItem, TrainingStrategy, ValidLoader,
};
use dist_train::checkpoint::Checkpoint;
use dist_train::{Error, Progress, Result};
use distworld::{Comm, Shards};

use crate::parallel::DataParallel;

/// Has a `Learner` train on all ranks of a world: pass it, with `.into()`, to
/// `SupervisedTraining::with_training_strategy`.
///
/// Every rank passes loaders of all the data. The training data is cut into an equal slice for each rank,
/// with a few items twice if need be, and a step takes one batch of each. So training metrics are each
/// rank's own, and each rank needs its own folder for burn's logs. Every rank validates on all the data.
///
/// When one rank is interrupted or stops early, all do. A failure ends the training, and is in the result's
/// `error`. burn's own checkpointers run on every rank, each in its folder.
#[derive(Clone, Debug)]
pub struct DataParallelStrategy {
    world: Comm,
    shards: Option<Shards>,
    checkpoint: Option<Checkpoint>,
}

impl DataParallelStrategy {
    /// It makes no collective call.
    pub fn new(world: &Comm) -> Self {
        Self { world: world.clone(), shards: None, checkpoint: None }
    }

    /// Cuts the data into a slice for each logical shard rather than each rank. The weights then have the
    /// same bits on any number of ranks, if the loader has at most one worker and the model draws no random
    /// numbers.
    #[must_use]
    pub fn with_shards(self, shards: Shards) -> Self {
        Self { shards: Some(shards), ..self }
    }

    /// Resumes from this checkpoint if there is one, and saves the weights, the optimizer and the scheduler
    /// there after each epoch.
    #[must_use]
    pub fn with_checkpoint(self, checkpoint: Checkpoint) -> Self {
        Self { checkpoint: Some(checkpoint), ..self }
    }
}

impl<M: LearnerModel> From<DataParallelStrategy> for TrainingStrategy<M> {
    fn from(strategy: DataParallelStrategy) -> Self {
        Self::Custom(Arc::new(strategy))
    }
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for DataParallelStrategy {
    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let mut run =
            Run { world: &self.world, components, learner, progress: Progress::default() };
        run.progress.epoch = first_epoch as u64 - 1;
        if let Err(error) = run.fit(self, train, valid) {
            run.fail(self.world.rank(), error);
        }
        (run.learner.model(), run.components.event_processor)
    }
}

struct Run<'a, M: LearnerModel> {
    world: &'a Comm,
    components: TrainingComponents<M>,
    learner: Learner<M>,
    progress: Progress,
}

impl<M: LearnerModel> Run<'_, M> {
    fn fit(
        &mut self,
        strategy: &DataParallelStrategy,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
    ) -> Result<()> {
        // A rank that resumed alone would have another optimizer and schedule than the rest.
        let epochs = self.world.all_gather_value(&self.progress.epoch)?;
        if let Some(rank) = epochs.iter().position(|epoch| *epoch != epochs[0]) {
            let (theirs, first) = (epochs[rank], epochs[0]);
            let reason =
                format!("rank {rank} resumes after epoch {theirs}, but rank 0 after {first}");
            return Err(Error::InvalidArgument(reason));
        }
        let none = || Error::InvalidArgument("the model has no parameters".into());
        let device = self.learner.model().devices().first().cloned().ok_or_else(none)?;
        let device = if device.is_autodiff() { device } else { device.autodiff() };
        self.learner.fork(&device);
        let (mut model, shards) =
            (self.learner.model(), strategy.shards.unwrap_or(Shards::new(self.world.size())?));
        let mut parallel = DataParallel::new(self.world, &mut model)?.with_shards(shards);
        self.learner.load_model(model.into_record());

        let (mut checkpoint, store) =
            (strategy.checkpoint.clone(), self.components.event_store.clone());
        if let Some(checkpoint) = &mut checkpoint {
            let loaded = records::load(self.world, checkpoint, (&mut self.learner, &store))?;
            self.progress = loaded.unwrap_or(self.progress);
        }

        // Slicing draws from the loader's shuffle, so every rank makes all the slices, and each has the
        // same order on whichever rank. So does starting an epoch.
        let (items, count) = (train.num_items(), shards.count());
        let len = items.div_ceil(count);
        let start = |shard: usize| shard * (items - len) / (count - 1).max(1);
        let slices: Vec<_> =
            (0..count).map(|shard| train.slice(start(shard), start(shard) + len)).collect();
        let slices: Vec<_> =
            slices[parallel.shards()].iter().map(|it| it.to_device(&device)).collect();
        (0..self.progress.epoch).for_each(|_| slices.iter().for_each(|slice| drop(slice.iter())));
        let valid = valid.to_device(&device.inner());

        for epoch in self.progress.epoch as usize + 1..=self.components.num_epochs {
            self.train(&mut parallel, &slices, epoch)?;
            if self.has_stopped()? {
                break;
            }
            self.validate(&valid, epoch);
            let events = &mut self.components.event_processor;
            let ended =
                events.process_train(LearnerEvent::EndEpoch(epoch)).and_then(|()| events.flush());
            self.components.interrupter.fail_on_error(ended);
            if self.has_stopped()? {
                break;
            }
            self.progress.epoch = epoch as u64;
            if let Some(checkpoint) = &mut checkpoint {
                records::save(self.world, checkpoint, (&self.learner, &store), self.progress)?;
            }
            let TrainingComponents { checkpointer, early_stopping, .. } = &mut self.components;
            if let Some(checkpointer) = checkpointer {
                checkpointer.checkpoint(&self.learner, epoch, &store);
            }
            if self
                .world
                .any(early_stopping.as_mut().is_some_and(|it| it.should_stop(epoch, &store)))?
            {
                break;
            }
        }
        Ok(())
    }

    fn train(
        &mut self,
        parallel: &mut DataParallel,
        slices: &[TrainLoader<M>],
        epoch: usize,
    ) -> Result<()> {
        let (interrupter, mut iteration) = (self.components.interrupter.clone(), 0);
        let total_items = slices.iter().map(|slice| slice.num_items()).sum();
        let mut iterators: Vec<_> = slices.iter().map(|slice| slice.iter()).collect();
        let report = |run: &mut Self, event| {
            interrupter.fail_on_error(run.components.event_processor.process_train(event))
        };
        report(self, LearnerEvent::StartSplit { epoch_number: epoch, total_items });
        loop {
            let (model, mut outputs) = (self.learner.model(), Vec::new());
            for iterator in &mut iterators {
                // As on one process, accumulated gradients are summed.
                let (mut sum, before) = (GradientsAccumulator::new(), outputs.len());
                for item in
                    iterator.by_ref().take(self.components.grad_accumulation.unwrap_or(1).max(1))
                {
                    let Ok(item) = item.map_err(|error| interrupter.fail(error)) else { break };
                    let output = self.learner.train_step(item);
                    sum.accumulate(&model, output.grads);
                    outputs.push(output.item);
                }
                if outputs.len() > before {
                    parallel.accumulate(&model, sum.grads())?;
                }
            }
            let gradients = if self.has_stopped()? { None } else { parallel.reduce(&model)? };
            let Some(gradients) = gradients else { break };
            self.learner.lr_step();
            self.learner.optimizer_step(gradients);
            self.progress.step += 1;
            for output in outputs {
                let mut progress = iterators[0].progress();
                progress.items_processed =
                    iterators.iter().map(|it| it.progress().items_processed).sum();
                (progress.items_total, iteration) = (total_items, iteration + 1);
                let item = TrainingItem::new(
                    output,
                    progress,
                    Some(iteration),
                    Some(self.learner.lr_current()),
                );
                report(self, LearnerEvent::ProcessedItem(item));
            }
        }
        report(self, LearnerEvent::EndSplit(epoch));
        Ok(())
    }

    fn validate(&mut self, loader: &ValidLoader<M>, epoch: usize) {
        let TrainingComponents { interrupter, event_processor, .. } = &mut self.components;
        let mut report = |event| interrupter.fail_on_error(event_processor.process_valid(event));
        report(LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() });
        let (model, mut iterator) = (self.learner.model().valid(), loader.iter());
        for iteration in (1..).take_while(|_| !interrupter.should_stop()) {
            let Some(Ok(item)) =
                iterator.next().map(|item| item.map_err(|error| interrupter.fail(error)))
            else {
                break;
            };
            let output = InferenceStep::step(&model, item);
            report(LearnerEvent::ProcessedItem(TrainingItem::new(
                output,
                iterator.progress(),
                Some(iteration),
                None,
            )));
        }
        report(LearnerEvent::EndSplit(epoch));
    }

    /// Whether any rank has been interrupted or has failed, which then holds for all. Collective.
    fn has_stopped(&self) -> Result<bool> {
        let interrupter = &self.components.interrupter;
        if !self.world.any(interrupter.should_stop())? {
            return Ok(false);
        }
        let errors =
            self.world.all_gather_value(&interrupter.error().map(|error| error.to_string()))?;
        match errors.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?))) {
            Some((rank, error)) => self.fail(rank, error),
            None if interrupter.should_stop() => {}
            None => interrupter.stop(Some("another rank was interrupted")),
        }
        Ok(true)
    }

    /// burn keeps only the first error.
    fn fail(&self, rank: usize, error: impl std::fmt::Display) {
        let failure = WorkerFailure { device_id: rank, message: format!("rank {rank}: {error}") };
        self.components.interrupter.fail(TrainingError::Workers(vec![failure]));
    }
}
