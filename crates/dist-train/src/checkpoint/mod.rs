//! Checkpoints: a model's weights, an optimizer's state and the [`Progress`], in one folder that all
//! ranks can reach. Any number of ranks can load what any other number saved.
//!
//! Each rank writes its share as safetensors files with new names. Rank 0 then renames a *manifest*,
//! which lists them with their hashes, over the old one, and only then removes the old files. So the
//! folder always holds one whole checkpoint. The manual has the format.
//!
//! ```
//! use dist_train::checkpoint::Checkpoint;
//! # use dist_train::{HostModel, Parameter};
//! # let (world, folder) = (dist_comm::Communicator::alone(), tempfile::tempdir().unwrap());
//! # let mut model = HostModel::default();
//! # model.push(Parameter::new("bias", dist_comm::Dtype::F32, [1]), &[0; 4])?;
//!
//! let mut checkpoint = Checkpoint::new(&folder);
//! let mut progress = checkpoint.load(&world, &mut model, &mut ())?.unwrap_or_default();
//! progress.step += 1;
//! checkpoint.save(&world, &mut model, &(), progress)?;
//! # Ok::<(), dist_train::Error>(())
//! ```

mod fault;
mod folder;
mod manifest;
mod read;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dist_comm::Communicator;

use self::fault::{Fault, agree, on_rank_0};
use self::manifest::{Contents, Manifest};
pub use self::read::Saved;
use crate::batches::Progress;
use crate::error::Result;
use crate::model::{Model, Parameter, check_same};

/// An optimizer's state, or whatever else a checkpoint should hold beside the weights. `()` has none.
pub trait State {
    /// What this rank saves: at most one piece of each tensor. All ranks' pieces together must cover each
    /// tensor once.
    fn pieces(&self) -> Vec<Piece<'_>>;

    /// Reads what this rank needs. It must make no collective call.
    fn restore(&mut self, saved: &Saved) -> Result<()>;
}

impl State for () {
    fn pieces(&self) -> Vec<Piece<'_>> {
        Vec::new()
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        // Ignoring it would lose it at the next save.
        match saved.tensors().next() {
            Some(tensor) => Err(saved.refuse(format!("nothing takes its `{}`", tensor.name))),
            None => Ok(()),
        }
    }
}

/// Consecutive elements of a tensor, in row-major order.
#[derive(Clone, Debug)]
pub struct Piece<'a> {
    tensor: Parameter,
    start: usize,
    bytes: &'a [u8],
}

impl<'a> Piece<'a> {
    /// The elements of `tensor` from number `start` on.
    pub fn new(tensor: Parameter, start: usize, bytes: &'a [u8]) -> Self {
        Self { tensor, start, bytes }
    }
}

/// A folder that holds one checkpoint, or none yet.
///
/// It replaces only a checkpoint that it has loaded or saved. So keep it when a world shrinks, and have
/// a run that starts anew use an empty folder.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    labels: BTreeMap<String, String>,
    /// The checksums of the manifests that a save may replace. A save that failed leaves two, since the
    /// failure may have come after its manifest was in place.
    known: Vec<String>,
}

impl Checkpoint {
    /// It touches no file. The first save makes the folder.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self { folder: folder.as_ref().to_owned(), labels: BTreeMap::new(), known: Vec::new() }
    }

    /// Saves a fact about the run, such as the name of its data, and refuses to load a checkpoint that
    /// has another value for it.
    #[must_use]
    pub fn label(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.labels.insert(name.into(), value.to_string());
        self
    }

    /// Loads the weights and the state, and returns the progress that was saved with them. `None` means
    /// that no save has ever finished there. Collective.
    ///
    /// # Errors
    /// [`Error::Checkpoint`](crate::Error::Checkpoint) on all ranks if a file is missing, damaged, of a later
    /// format or of another model, or if the folder has files but no checkpoint. The weights are then as
    /// they were, unless reading failed halfway; `state` may not be.
    #[track_caller]
    pub fn load(
        &mut self,
        world: &Communicator,
        model: &mut dyn Model,
        state: &mut dyn State,
    ) -> Result<Option<Progress>> {
        check_same(world, model.parameters())?;
        let Some(manifest) = on_rank_0(world, || folder::current(&self.folder))? else {
            return Ok(None);
        };
        let Some(contents) = &manifest.contents else { return Ok(None) };
        let own = contents.files().skip(world.rank()).step_by(world.size());
        agree(world, own.into_iter().try_for_each(|file| file.verify(&self.folder)))?;

        let mut prepare = || {
            self.check_labels(contents)?;
            let weights = Saved::open(&self.folder, &contents.weights)?;
            weights.check_holds(model.parameters())?;
            let saved = Saved::open(&self.folder, &contents.state)?;
            state.restore(&saved).map_err(|error| Fault::of(error, &self.folder))?;
            Ok(weights)
        };
        let weights = agree(world, prepare())?;
        agree(world, weights.read_into(model).map_err(|error| Fault::of(error, &self.folder)))?;
        self.known = vec![manifest.blake3.clone()];
        Ok(Some(Progress {
            step: contents.step,
            epoch: contents.epoch,
            position: contents.position,
        }))
    }

    /// Replaces the checkpoint. All ranks must have the same weights. Collective.
    ///
    /// The folder needs room for two checkpoints meanwhile. A rank that dies, a full disk or a power cut
    /// leaves the old one or the new one, whole.
    ///
    /// # Errors
    /// [`Error::Checkpoint`](crate::Error::Checkpoint) on all ranks if a file cannot be written, or if the
    /// folder holds anything else than a checkpoint that this has loaded or saved.
    #[track_caller]
    pub fn save(
        &mut self,
        world: &Communicator,
        model: &mut dyn Model,
        state: &dyn State,
        progress: Progress,
    ) -> Result<()> {
        check_same(world, model.parameters())?;
        let generation = on_rank_0(world, || folder::prepare(&self.folder, &self.known))?;
        let result = self.save_as(generation, world, model, state, progress);
        // After a collective has failed, this may no longer be a rank of the job that owns the folder.
        if world.rank() == 0 && world.health().is_ok() {
            folder::remove_unlisted(&self.folder, generation);
        }
        result
    }

    #[track_caller]
    fn save_as(
        &mut self,
        generation: u64,
        world: &Communicator,
        model: &mut dyn Model,
        state: &dyn State,
        Progress { step, epoch, position }: Progress,
    ) -> Result<()> {
        let name = |kind| folder::file_name(kind, generation, world.rank(), world.size());
        let mut write = || {
            let weights = write::weights(&self.folder, name("weights"), model, world)?;
            Ok([weights, write::state(&self.folder, name("state"), &state.pieces())?])
        };
        let files = world.all_gather_value(&agree(world, write())?)?;
        let [weights, state] =
            [0, 1].map(|at| files.iter().flat_map(|it| it[at].clone()).collect());
        let labels = self.labels.clone();
        let mut manifest =
            Manifest::new(Some(Contents { step, epoch, position, labels, weights, state }));
        world.broadcast_value(&mut manifest, 0)?;

        self.known.push(manifest.blake3.clone());
        on_rank_0(world, || {
            // What would not load must not replace what does. This also finds out that the ranks wrote
            // to different disks.
            let contents = manifest.contents.as_ref().expect("it was just made");
            Saved::open(&self.folder, &contents.weights)?.check_holds(model.parameters())?;
            Saved::open(&self.folder, &contents.state)?;
            folder::commit(&self.folder, generation, &manifest, &self.known)
        })?;
        self.known = vec![manifest.blake3];
        Ok(())
    }

    fn check_labels(&self, contents: &Contents) -> Result<(), Fault> {
        for (name, ours) in &self.labels {
            let theirs = contents.labels.get(name).map_or("not given", String::as_str);
            if theirs != ours {
                let reason =
                    format!("it is of another run, whose {name} is {theirs} and not {ours}");
                return Err(Fault::new(self.folder.join(manifest::NAME), reason));
            }
        }
        Ok(())
    }
}
