//! Saves and loads a `Learner`, which shows its optimizer and scheduler only to burn's checkpointers.

use std::sync::{Arc, Mutex};

use burn::lr_scheduler::LrSchedulerRecord;
use burn::optim::OptimizerRecord;
use burn::tensor::Bytes;
use burn::train::checkpoint::{
    self as theirs, AsyncCheckpointer, Checkpointer, CheckpointerError, CheckpointingAction,
    CheckpointingStrategy,
};
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel, LearningCheckpointer};
use dist_train::checkpoint::Checkpoint;
use dist_train::{Progress, Result};
use distworld::Comm;

use crate::module::{Weights, framework};
use crate::optimizer::{Loader, Share};

pub(super) fn save<M: LearnerModel>(
    world: &Comm,
    checkpoint: &mut Checkpoint,
    (learner, store): (&Learner<M>, &EventStoreClient),
    progress: Progress,
) -> Result<()> {
    let (mut weights, (optimizer, scheduler)) =
        (Weights::of(&learner.model())?, records(learner, store));
    let scheduler = scheduler.into_bytes().map_err(framework)?.to_vec();
    let state = Share::new(world, &weights, optimizer, Some(scheduler))?;
    checkpoint.save(world, &mut weights.model, &state, progress)
}

pub(super) fn load<M: LearnerModel>(
    world: &Comm,
    checkpoint: &mut Checkpoint,
    (learner, store): (&mut Learner<M>, &EventStoreClient),
) -> Result<Option<Progress>> {
    let mut model = learner.model();
    let mut weights = Weights::of(&model)?;
    let mut state = Loader::new(&weights, |optimizer, scheduler| {
        let scheduler = scheduler.ok_or_else(|| framework("it was not saved by a `Learner`"))?;
        let scheduler = LrSchedulerRecord::from_bytes(Bytes::from_bytes_vec(scheduler));
        learner.load_scheduler(scheduler.map_err(framework)?);
        learner.load_optim(optimizer);
        Ok(records(learner, store).0.len())
    });
    let progress = checkpoint.load(world, &mut weights.model, &mut state)?;
    weights.write_to(&mut model);
    learner.load_model(model.into_record());
    Ok(progress)
}

fn records<M: LearnerModel>(
    learner: &Learner<M>,
    store: &EventStoreClient,
) -> (OptimizerRecord, LrSchedulerRecord) {
    let (optimizer, scheduler) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(None)));
    // Dropping the checkpointer waits for its threads.
    LearningCheckpointer::new(
        AsyncCheckpointer::new(Keeper(Arc::default())),
        AsyncCheckpointer::new(Keeper(optimizer.clone())),
        AsyncCheckpointer::new(Keeper(scheduler.clone())),
        Box::new(Always),
    )
    .checkpoint(learner, 0, store);
    (Keeper(optimizer).take(), Keeper(scheduler).take())
}

/// A checkpointer that keeps its record in memory.
struct Keeper<R>(Arc<Mutex<Option<R>>>);

impl<R> Keeper<R> {
    fn take(&self) -> R {
        self.0.lock().ok().and_then(|mut kept| kept.take()).expect("burn has saved the record")
    }
}

impl<R: theirs::Checkpoint> Checkpointer<R> for Keeper<R> {
    fn save(&self, _: usize, record: R) -> Result<(), CheckpointerError> {
        *self.0.lock().expect("nothing panics with the lock") = Some(record);
        Ok(())
    }

    fn delete(&self, _: usize) -> Result<(), CheckpointerError> {
        Ok(())
    }

    fn restore(&self, _: usize) -> Result<R, CheckpointerError> {
        Ok(self.take())
    }
}

struct Always;

impl CheckpointingStrategy for Always {
    fn checkpointing(&mut self, _: usize, _: &EventStoreClient) -> Vec<CheckpointingAction> {
        vec![CheckpointingAction::Save]
    }
}
