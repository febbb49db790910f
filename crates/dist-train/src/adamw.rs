//! AdamW with its state divided among the ranks (ZeRO stage 1).
//!
//! Every bucket of gradients is cut into a part for each rank. A step reduces each part onto its rank,
//! which updates those weights, and all ranks then gather the new ones.

use std::fmt;
use std::ops::Range;

use dist_comm::{Communicator, Dtype, Shards};
use num_traits::{AsPrimitive, Float as _};

use crate::checkpoint::{Piece, Saved, State};
use crate::error::{Result, require};
use crate::gradients::GradientReducer;
use crate::gradients::bucket::Bucket;
use crate::model::{Model, Parameter, access};
use crate::norm::{SquareSum, clip_by};
use crate::values::{Float, Values, each_type, wide};

/// The names in a checkpoint: of the number of steps, and the prefixes of each parameter's [`Moments`].
const STEPS: &str = "adamw.steps";
const MOMENTS: [&str; 3] = ["adamw.first.", "adamw.second.", "adamw.master."];

/// The settings of [`ShardedAdamW`]. They must be the same on all ranks, and may change between steps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamWSettings {
    /// 0.001 by default.
    pub learning_rate: f64,
    /// The decay of the mean gradient; 0.9 by default.
    pub beta1: f64,
    /// The decay of the mean square; 0.999 by default.
    pub beta2: f64,
    /// Added to the root of the mean square; 1e-8 by default.
    pub epsilon: f64,
    /// 0.01 by default.
    pub weight_decay: f64,
    /// Gradients are scaled down until their joint norm is at most this. Unset by default.
    pub max_norm: Option<f64>,
}

impl Default for AdamWSettings {
    fn default() -> Self {
        let (beta1, beta2, epsilon) = (0.9, 0.999, 1e-8);
        Self { learning_rate: 0.001, beta1, beta2, epsilon, weight_decay: 0.01, max_norm: None }
    }
}

impl AdamWSettings {
    /// Settings outside these ranges would make every weight NaN, or climb the loss.
    fn check(&self) -> Result<()> {
        for (name, value, limit) in [
            ("the learning rate", self.learning_rate, f64::INFINITY),
            ("beta1", self.beta1, 1.0),
            ("beta2", self.beta2, 1.0),
            ("epsilon", self.epsilon, f64::INFINITY),
            ("the weight decay", self.weight_decay, f64::INFINITY),
        ] {
            require!(
                (0.0..limit).contains(&value),
                "{name} must be from 0 to under {limit}, not {value}"
            );
        }
        Ok(())
    }
}

/// AdamW of which each rank holds an equal share of the state. The weights get the bits that they would
/// if every rank held it all.
///
/// The state of f16 and bf16 parameters is in f32, and has an unrounded copy of the weights, so that small
/// updates add up. A parameter that has never had a gradient has no state.
///
/// A step that fails may have changed some weights, and a lost rank takes its share of the state with it.
/// So after a shrink, make another optimizer and load a checkpoint, or start again. After a grow, the new
/// one can [take over](Self::take_over) the state.
#[doc(alias = "ZeRO")]
pub struct ShardedAdamW {
    /// They take effect at the next step.
    pub settings: AdamWSettings,
    reducer: GradientReducer,
    steps: u64,
    /// Set while a step has updated only some of the weights and the state.
    is_torn: bool,
    /// For each parameter, the elements that this rank updates.
    own: Vec<Range<usize>>,
    moments: Vec<Option<Moments>>,
}

/// The first and second moments of a rank's elements of a parameter, and for a half type the master copy
/// of its weights. All are in the wide type.
struct Moments([Values; 3]);

impl Moments {
    fn new(dtype: Dtype, len: usize) -> Self {
        let wide = wide(dtype).expect("only floats have gradients");
        Self([len, len, if wide == dtype { 0 } else { len }].map(|len| Values::zeros(wide, len)))
    }

    /// Gives each rank the moments of the elements that are to be its `own`, from the ranks that have
    /// `held` them so far. `None` if no rank has any. Collective.
    fn redistribute(
        world: &Communicator,
        parameter: &Parameter,
        held: Option<(&Range<usize>, &Self)>,
        own: &Range<usize>,
    ) -> Result<Option<Self>> {
        let had = held.map_or(0..0, |(elements, _)| elements.clone());
        let mut all = vec![[0; 4]; world.size()];
        world.all_gather(&[[had.start, had.end, own.start, own.end]], &mut all)?;
        let Some(wide) = wide(parameter.dtype).filter(|_| all.iter().any(|it| it[0] < it[1]))
        else {
            return Ok(None);
        };
        let bytes = |ours: &Range<usize>, start: usize, end: usize| {
            ours.end.min(end).saturating_sub(ours.start.max(start)) * wide.size()
        };
        let sent = Vec::from_iter(all.iter().map(|it| bytes(&had, it[2], it[3])));
        let received = Vec::from_iter(all.iter().map(|it| bytes(own, it[0], it[1])));
        let mut moments = Self::new(parameter.dtype, own.len());
        for (which, into) in moments.0.iter_mut().enumerate().take(tensors(parameter).count()) {
            let from = held.map_or(&[][..], |(_, held)| held.0[which].as_ref());
            world.all_to_all_v(from, &sent, into.as_mut(), &received)?;
        }
        Ok(Some(moments))
    }
}

impl ShardedAdamW {
    /// Collective. All ranks must [have the same weights](crate::broadcast_weights).
    #[track_caller]
    pub fn new(
        world: &Communicator,
        parameters: &[Parameter],
        settings: AdamWSettings,
    ) -> Result<Self> {
        let reducer = GradientReducer::new(world, parameters)?;
        let mut own = vec![0..0; parameters.len()];
        for bucket in &reducer.buckets {
            let part = bucket.part(world.rank());
            for (index, place) in &bucket.members {
                let within = |at: usize| at.clamp(place.start, place.end) - place.start;
                own[*index] = within(part.start)..within(part.end);
            }
        }
        let moments = parameters.iter().map(|_| None).collect();
        Ok(Self { settings, reducer, steps: 0, is_torn: false, own, moments })
    }

    /// See [`GradientReducer::with_shards`].
    #[must_use]
    pub fn with_shards(self, shards: Shards) -> Self {
        Self { reducer: self.reducer.with_shards(shards), ..self }
    }

    /// See [`GradientReducer::shards`].
    pub fn shards(&self) -> Range<usize> {
        self.reducer.shards()
    }

    /// See [`GradientReducer::accumulate`].
    pub fn accumulate(&mut self, gradients: Vec<Option<Values>>) -> Result<()> {
        self.reducer.accumulate(gradients)
    }

    /// Updates the weights by the mean of all ranks' accumulated gradients, and returns that mean's norm
    /// before any clipping. Collective.
    ///
    /// A rank whose data has ended calls this until it gives `None`, which means that no rank had any.
    ///
    /// # Errors
    /// [`NotFinite`](crate::Error::NotFinite) on all ranks, in place of a step that would ruin the weights.
    #[track_caller]
    pub fn step(&mut self, model: &mut dyn Model) -> Result<Option<f64>> {
        let is_ours = model.parameters() == self.reducer.parameters;
        require!(is_ours, "the model has other parameters than the optimizer was made for");
        self.settings.check()?;
        let Some((usage, mut parts)) = self.reducer.reduce_scatter()? else { return Ok(None) };
        let mut squares = SquareSum::default();
        parts.iter().flatten().for_each(|part| squares.add(part));
        squares.all_reduce(&self.reducer.world)?;
        let norm = clip_by(&squares, &mut parts, self.settings.max_norm.unwrap_or(f64::INFINITY))?;

        (self.steps, self.is_torn) = (self.steps + 1, true);
        let rule = Rule { settings: self.settings, steps: self.steps };
        for (bucket, part) in self.reducer.buckets.iter_mut().zip(parts) {
            let Some(part) = part else { continue };
            with_weights(model, bucket, &usage.is_used, |bucket, weights| {
                let first = bucket.part(bucket.world.rank()).start;
                for (index, place) in bucket.members.iter().filter(|it| usage.is_used[it.0]) {
                    let own = &self.own[*index];
                    let new = || Moments::new(bucket.dtype, own.len());
                    let moments = self.moments[*index].get_or_insert_with(new);
                    if !own.is_empty() {
                        let own = place.start + own.start..place.start + own.end;
                        let weights = &mut weights[bucket.bytes(&own)];
                        let gradient = own.start - first..own.end - first;
                        each_type!(&part, part => rule.apply(&part[gradient], moments, weights));
                    }
                }
                Ok(bucket.world.all_gather_in_place(weights, &bucket.counts())?)
            })?;
        }
        self.is_torn = false;
        Ok(Some(norm))
    }

    /// Takes its state from the optimizer that some ranks had in an earlier world, which must be the first
    /// ranks of this one, as after a grow. The others pass `None`. Collective.
    ///
    /// Returns false on all ranks, having changed nothing, if a share of that state is missing or a failure
    /// has interrupted its last step. After an error this optimizer is of no use, but `old` still is.
    #[track_caller]
    pub fn take_over(&mut self, old: Option<&Self>) -> Result<bool> {
        let (world, parameters) = (&self.reducer.world, &self.reducer.parameters);
        let is_usable = |old: &&Self| {
            !old.is_torn
                && old.reducer.world.rank() == world.rank()
                && old.reducer.parameters == *parameters
        };
        let old = old.filter(is_usable);
        let standing = old.map_or([0; 2], |old| [old.reducer.world.size() as u64, old.steps]);
        let mut all = vec![[0; 2]; world.size()];
        world.all_gather(&[standing], &mut all)?;
        let [holders, steps] = all[0];
        if holders == 0
            || !all
                .get(..holders as usize)
                .is_some_and(|first| first.iter().all(|it| *it == all[0]))
        {
            return Ok(false);
        }
        let old = old.filter(|_| (world.rank() as u64) < holders);
        for (index, parameter) in parameters.iter().enumerate() {
            let held = old.and_then(|old| Some((&old.own[index], old.moments[index].as_ref()?)));
            self.moments[index] = Moments::redistribute(world, parameter, held, &self.own[index])?;
        }
        self.steps = steps;
        Ok(true)
    }

    /// The bytes of state that this rank holds.
    pub fn state_bytes(&self) -> usize {
        self.moments.iter().flatten().flat_map(|all| &all.0).map(|it| it.as_ref().len()).sum()
    }
}

/// Calls `work` on the weights of a bucket's members, laid out as their gradients are. Those that
/// `is_used` does not flag hold anything, and are not written back.
fn with_weights(
    model: &mut dyn Model,
    bucket: &mut Bucket,
    is_used: &[bool],
    mut work: impl FnMut(&Bucket, &mut [u8]) -> Result<()>,
) -> Result<()> {
    if let [(index, _)] = bucket.members[..] {
        return access(model, index, |weights| work(bucket, weights));
    }
    let mut buffer = bucket.buffer();
    let used = || bucket.members.iter().filter(|(index, _)| is_used[*index]);
    for (index, place) in used() {
        let place = &mut buffer.as_mut()[bucket.bytes(place)];
        access(model, *index, |weights| {
            place.copy_from_slice(weights);
            Ok(())
        })?;
    }
    work(bucket, buffer.as_mut())?;
    for (index, place) in used() {
        let place = &buffer.as_ref()[bucket.bytes(place)];
        access(model, *index, |weights| {
            weights.copy_from_slice(place);
            Ok(())
        })?;
    }
    bucket.spare = Some(buffer);
    Ok(())
}

/// The update of one step. Each element's depends on that element alone.
struct Rule {
    settings: AdamWSettings,
    steps: u64,
}

impl Rule {
    fn apply<T: Float>(&self, gradient: &[T], moments: &mut Moments, weights: &mut [u8]) {
        let AdamWSettings { learning_rate, beta1, beta2, epsilon, weight_decay, .. } =
            self.settings;
        // Not `powi`, whose bits may differ between machines.
        let correction = |beta| 1.0 / (1.0 - num_traits::pow(beta, self.steps as usize));
        let [rate, epsilon, kept] =
            [learning_rate, epsilon, 1.0 - learning_rate * weight_decay].map(T::constant);
        let [[old1, new1, scale1], [old2, new2, scale2]] =
            [beta1, beta2].map(|beta| [beta, 1.0 - beta, correction(beta)].map(T::constant));
        let updated =
            |weight: T::Wide, gradient: T::Wide, first: &mut T::Wide, second: &mut T::Wide| {
                *first = *first * old1 + gradient * new1;
                *second = *second * old2 + gradient * gradient * new2;
                weight * kept - *first * scale1 / ((*second * scale2).sqrt() + epsilon) * rate
            };

        let [first, second, master] =
            moments.0.each_mut().map(|it| bytemuck::cast_slice_mut::<_, T::Wide>(it.as_mut()));
        let weights = bytemuck::cast_slice_mut::<_, T>(weights);
        let elements = weights.iter_mut().zip(gradient).zip(first.iter_mut().zip(second));
        if master.is_empty() {
            for ((weight, gradient), (first, second)) in elements {
                *weight = updated(weight.widen(), gradient.widen(), first, second).as_();
            }
            return;
        }
        for (((weight, gradient), (first, second)), master) in elements.zip(master) {
            // A master copy that does not round to its weight is new, or the program has set the weight.
            let is_current = AsPrimitive::<T>::as_(*master).widen() == weight.widen();
            let old = if is_current { *master } else { weight.widen() };
            *master = updated(old, gradient.widen(), first, second);
            *weight = master.as_();
        }
    }
}

/// The tensors in a checkpoint for a parameter's [`Moments`].
fn tensors(parameter: &Parameter) -> impl Iterator<Item = Parameter> {
    let wide = wide(parameter.dtype);
    let count = wide.map_or(0, |wide| if wide == parameter.dtype { 2 } else { 3 });
    MOMENTS[..count].iter().filter_map(move |prefix| {
        Some(Parameter::new(format!("{prefix}{}", parameter.name), wide?, &parameter.shape[..]))
    })
}

impl State for ShardedAdamW {
    fn pieces(&self) -> Vec<Piece<'_>> {
        let mut pieces = Vec::new();
        if self.reducer.world.rank() == 0 {
            let steps = Parameter::new(STEPS, Dtype::U64, []);
            pieces.push(Piece::new(steps, 0, bytemuck::bytes_of(&self.steps)));
        }
        for (index, parameter) in self.reducer.parameters.iter().enumerate() {
            let held = self.moments[index].iter().flat_map(|all| &all.0);
            let piece =
                |(tensor, held)| Piece::new(tensor, self.own[index].start, Values::as_ref(held));
            pieces.extend(tensors(parameter).zip(held).map(piece));
        }
        pieces
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        let mut steps = 0;
        saved.read(
            &Parameter::new(STEPS, Dtype::U64, []),
            0,
            bytemuck::bytes_of_mut(&mut steps),
        )?;
        for (index, parameter) in self.reducer.parameters.iter().enumerate() {
            let (own, moments) = (&self.own[index], &mut self.moments[index]);
            let has_state = tensors(parameter).any(|tensor| saved.tensor(&tensor.name).is_some());
            *moments = has_state.then(|| Moments::new(parameter.dtype, own.len()));
            for (tensor, held) in
                tensors(parameter).zip(moments.iter_mut().flat_map(|it| &mut it.0))
            {
                saved.read(&tensor, own.start, held.as_mut())?;
            }
        }
        (self.steps, self.is_torn) = (steps, false);
        Ok(())
    }
}

impl fmt::Debug for ShardedAdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedAdamW")
            .field("settings", &self.settings)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
