//! A model as a list of named tensors, and the calls that keep all ranks' models equal.

use std::collections::{HashMap, HashSet};

use dist_comm::{Communicator, Dtype};

use crate::error::{Error, Result, require};

/// Describes one tensor of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// Unique in its model.
    pub name: String,
    /// The type of its elements. Only a floating-point parameter can have a gradient.
    pub dtype: Dtype,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The earlier parameter that this is another name for. Only that one gets a gradient.
    pub tied_to: Option<String>,
}

impl Parameter {
    /// A parameter that is tied to no other.
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: impl Into<Vec<usize>>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), tied_to: None }
    }

    /// The number of its elements. It saturates.
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, len| count.saturating_mul(*len))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count().saturating_mul(self.dtype.size())
    }

    pub(crate) fn layout(&self) -> String {
        format!("{} {:?}", self.dtype, self.shape)
    }
}

/// A framework's weights.
pub trait Model {
    /// The same list on every rank and at every call.
    fn parameters(&self) -> &[Parameter];

    /// Calls `work` once on the elements of parameter number `index`, in row-major order and aligned
    /// for their type, and keeps what it writes.
    fn access(&mut self, index: usize, work: &mut dyn FnMut(&mut [u8]) -> Result<()>)
    -> Result<()>;
}

/// [`Model::access`], with a check that the model keeps its side of the contract.
pub(crate) fn access(
    model: &mut dyn Model,
    index: usize,
    mut work: impl FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let parameter = model.parameters()[index].clone();
    if parameter.count() == 0 {
        return Ok(());
    }
    model.access(index, &mut |bytes| {
        let is_aligned = bytes.as_ptr().addr().is_multiple_of(parameter.dtype.size().min(8));
        let (name, len, layout) = (&parameter.name, bytes.len(), parameter.layout());
        require!(len == parameter.bytes(), "`{name}` is {layout}, but the model has {len} bytes");
        require!(is_aligned, "the model's bytes of `{name}` are not aligned for {layout}");
        work(bytes)
    })
}

/// A model that owns a copy of its weights, for a framework whose tensors cannot be written in place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostModel {
    parameters: Vec<Parameter>,
    /// In words, so that they are aligned for any type.
    weights: Vec<Vec<u64>>,
}

impl HostModel {
    /// Adds a parameter, with a copy of its elements.
    ///
    /// # Errors
    /// Unless `bytes` has as many as it takes.
    pub fn push(&mut self, parameter: Parameter, bytes: &[u8]) -> Result<()> {
        let (name, len, layout) = (&parameter.name, bytes.len(), parameter.layout());
        require!(len == parameter.bytes(), "`{name}` is {layout}, but was given {len} bytes");
        self.weights.push(bytemuck::pod_collect_to_vec(bytes));
        self.parameters.push(parameter);
        Ok(())
    }

    /// Each parameter's elements, in order.
    pub fn weights(&self) -> impl Iterator<Item = &[u8]> {
        let all = self.weights.iter().zip(&self.parameters);
        all.map(|(words, parameter)| &bytemuck::cast_slice(words)[..parameter.bytes()])
    }
}

impl Model for HostModel {
    fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    fn access(
        &mut self,
        index: usize,
        work: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        require!(index < self.weights.len(), "the model has no parameter number {index}");
        let len = self.parameters[index].bytes();
        work(&mut bytemuck::cast_slice_mut(&mut self.weights[index])[..len])
    }
}

/// Gives every rank the weights of `root`. Collective.
///
/// # Errors
/// [`Error::ModelsDiffer`] unless all ranks have the same parameters.
#[track_caller]
pub fn broadcast_weights(world: &Communicator, model: &mut dyn Model, root: usize) -> Result<()> {
    check_same(world, model.parameters())?;
    (0..model.parameters().len())
        .try_for_each(|index| access(model, index, |bytes| Ok(world.broadcast(bytes, root)?)))
}

/// The BLAKE3 hash of all weights in their order, as 64 hexadecimal digits. Collective.
///
/// # Errors
/// [`Error::ModelsDiffer`] unless all ranks have the same bits.
#[track_caller]
pub fn weights_hash(world: &Communicator, model: &mut dyn Model) -> Result<String> {
    let (mut all, mut entries) = (blake3::Hasher::new(), Vec::new());
    for index in 0..model.parameters().len() {
        access(model, index, |bytes| Ok(_ = all.update(bytes)))?;
        // The first of these running hashes that differs belongs to the first tensor that does.
        let hash = format!("a tensor with the checksum {:.8}", all.finalize().to_hex());
        entries.push((model.parameters()[index].name.clone(), hash));
    }
    check_entries(world, entries)?;
    Ok(all.finalize().to_string())
}

/// Checks that all ranks have these parameters. Collective.
#[track_caller]
pub(crate) fn check_same(world: &Communicator, parameters: &[Parameter]) -> Result<()> {
    let describe = |parameter: &Parameter| match &parameter.tied_to {
        Some(other) => (parameter.name.clone(), format!("tied to `{other}`")),
        None => (parameter.name.clone(), parameter.layout()),
    };
    check_entries(world, parameters.iter().map(describe).collect())?;
    let mut names = HashSet::new();
    for Parameter { name, .. } in parameters {
        require!(names.insert(name), "two parameters are named `{name}`");
    }
    Ok(())
}

/// Names, each with a description.
type Entries = Vec<(String, String)>;

#[track_caller]
fn check_entries(world: &Communicator, own: Entries) -> Result<()> {
    let mut first = own.clone();
    world.broadcast_value(&mut first, 0)?;
    let differences = world.all_gather_value(&difference(&own, &first))?;
    match differences.into_iter().enumerate().find_map(|(rank, found)| Some((rank, found?))) {
        Some((rank, [name, theirs, first])) => {
            Err(Error::ModelsDiffer { name, rank, theirs, first })
        }
        None => Ok(()),
    }
}

/// The first name in which two lists differ, and what it is in each.
pub(crate) fn difference(ours: &Entries, theirs: &Entries) -> Option<[String; 3]> {
    let maps = [ours, theirs].map(|entries| -> HashMap<_, _> {
        entries.iter().enumerate().map(|(at, (name, what))| (name, (at, what))).collect()
    });
    let names = || ours.iter().chain(theirs).map(|(name, _)| name);
    let what = |name, side: usize| maps[side].get(name).map_or("missing", |(_, what)| what);
    if let Some(name) = names().find(|name| what(*name, 0) != what(*name, 1)) {
        return Some([name, what(name, 0), what(name, 1)].map(str::to_owned));
    }
    let name = names().find(|name| maps[0][name].0 != maps[1][name].0)?;
    let place = |side: usize| format!("parameter number {}", maps[side][name].0);
    Some([name.clone(), place(0), place(1)])
}
