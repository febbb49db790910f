//! The mean of a model's gradients over all ranks.
//!
//! A *pass* is one backward pass, and a *step* has any number of them on each rank. In every step all ranks
//! make the same collectives: the buckets that the last step used, which may go while the last pass still
//! runs; a count of the passes and of each parameter's users; and then any other bucket that has a user.

pub(crate) mod bucket;
mod tree;

use std::fmt;
use std::ops::Range;

use dist_comm::{Communicator, Op, Order, Request, Shards};

use self::bucket::Bucket;
use self::tree::Tree;
use crate::error::{Result, require};
use crate::model::{Parameter, check_same};
use crate::values::Values;

/// Gives every rank the mean of the gradients of all backward passes that any rank made in a step.
///
/// A list of gradients has an entry for each parameter, with `None` for one that was not used. Those of
/// 128 KiB or more are reduced in the `Vec` that they came in, and the rest go through reused buckets.
/// Parameters that no rank uses take no memory or traffic, unless they share a bucket with one that is used.
///
/// It belongs to one communicator, so make another after a shrink.
#[doc(alias = "DDP")]
pub struct GradientReducer {
    pub(crate) world: Communicator,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) buckets: Vec<Bucket>,
    shards: Option<Shards>,
    /// One for each bucket, unless the tree over the shards is that over the ranks.
    trees: Vec<Tree>,
    /// For each parameter, whether any rank used it in the last step.
    was_used: Vec<bool>,
    step: Step,
}

struct Step {
    /// This rank's, the one under way aside.
    passes: usize,
    /// Each parameter's sum over those, where it has not gone into a bucket yet.
    sums: Vec<Option<Values>>,
    is_used: Vec<bool>,
    /// The parameters that `start` has given for the pass under way.
    is_started: Vec<bool>,
    /// The all-reduce of each bucket so far, or `None` for one that was passed over.
    requests: Vec<Option<Request<Values>>>,
}

/// What the ranks did in a step.
pub(crate) struct Usage {
    pub is_used: Vec<bool>,
    /// Turns the mean over the ranks or shards into that over the passes.
    factor: f64,
}

impl Step {
    fn new(parameters: usize) -> Self {
        let [is_used, is_started] = [(); 2].map(|()| vec![false; parameters]);
        Self { passes: 0, sums: vec![None; parameters], is_used, is_started, requests: Vec::new() }
    }
}

impl GradientReducer {
    /// Collective.
    ///
    /// # Errors
    /// [`ModelsDiffer`](crate::Error::ModelsDiffer) unless all ranks have the same parameters.
    #[track_caller]
    pub fn new(world: &Communicator, parameters: &[Parameter]) -> Result<Self> {
        check_same(world, parameters)?;
        Ok(Self {
            world: world.clone(),
            parameters: parameters.to_vec(),
            buckets: bucket::plan(world, parameters),
            shards: None,
            trees: Vec::new(),
            was_used: vec![false; parameters.len()],
            step: Step::new(parameters.len()),
        })
    }

    /// Makes each pass a logical shard, so that the mean has the same bits on any number of ranks. In
    /// every step a rank then makes one pass for each of its [`shards`](Self::shards), in order. Passes
    /// that were made before are forgotten.
    #[must_use]
    pub fn with_shards(mut self, shards: Shards) -> Self {
        self.buckets = bucket::plan(&self.world.with_order(Order::Tree), &self.parameters);
        self.shards = Some(shards);
        self.reset();
        self
    }

    /// The logical shards of this rank. Without [`with_shards`](Self::with_shards) that is only the
    /// one with this rank's number.
    pub fn shards(&self) -> Range<usize> {
        let (rank, size) = (self.world.rank(), self.world.size());
        self.shards.map_or(rank..rank + 1, |shards| shards.of_rank(rank, size))
    }

    /// Takes the gradients of one whole pass. It involves no other rank.
    pub fn accumulate(&mut self, gradients: Vec<Option<Values>>) -> Result<()> {
        let (given, count) = (gradients.len(), self.parameters.len());
        require!(given == count, "{given} gradients were given for {count} parameters");
        require!(!self.is_in_pass(), "`start` has begun the last pass of this step");
        self.check_room()?;
        for (index, gradient) in gradients.iter().enumerate() {
            gradient.iter().try_for_each(|gradient| self.check(index, gradient))?;
        }
        for (index, gradient) in gradients.into_iter().enumerate() {
            gradient.into_iter().for_each(|gradient| self.add(index, gradient));
        }
        self.end_pass()
    }

    /// Takes one gradient of the step's last pass, while that pass is still running. Each bucket whose
    /// gradients are all in starts to travel in the background, if those before it have.
    ///
    /// Gradients may come in any order, but the last parameter's is wanted first, and a bucket that lacks
    /// one waits for [`all_reduce`](Self::all_reduce). Until then the rank must make no other collective on
    /// this communicator. Nothing overlaps in the first step, or with logical shards unless each rank has one.
    #[track_caller]
    pub fn start(&mut self, index: usize, gradient: Values) -> Result<()> {
        self.check(index, &gradient)?;
        self.check_room()?;
        let name = &self.parameters[index].name;
        require!(!self.step.is_started[index], "`{name}` has a gradient for this pass already");
        self.step.is_started[index] = true;
        self.add(index, gradient);
        self.start_early_buckets();
        Ok(())
    }

    /// Ends the step, and gives its mean. Collective.
    ///
    /// A rank whose data has ended makes no pass, and calls this until it gives `None`. That happens on
    /// all ranks at once, when none of them has made a pass.
    #[doc(alias = "join")]
    #[track_caller]
    pub fn all_reduce(&mut self) -> Result<Option<Vec<Option<Values>>>> {
        let result = self.try_all_reduce();
        self.end_step(result)
    }

    #[track_caller]
    fn try_all_reduce(&mut self) -> Result<Option<Vec<Option<Values>>>> {
        if self.is_in_pass() {
            self.end_pass()?;
        }
        let requests = std::mem::take(&mut self.step.requests);
        let early = requests.into_iter().map(|request| request.map(Request::wait).transpose());
        let mut early = early.collect::<Result<Vec<_>, _>>()?;
        // With nothing left to overlap, a blocking call costs less than a request.
        for bucket in self.buckets[early.len()..].iter_mut().filter(|_| self.trees.is_empty()) {
            let is_early = bucket.has_any(&self.was_used);
            early.push(is_early.then(|| bucket.all_reduce(&mut self.step.sums)).transpose()?);
        }
        let mut early = early.into_iter();
        let Some(usage) = self.count_usage()? else { return Ok(None) };

        let (own, sums) = (self.shards().len(), &mut self.step.sums);
        for (at, bucket) in self.buckets.iter_mut().enumerate() {
            let mut mean = match (early.next().flatten(), self.trees.get_mut(at)) {
                (Some(mean), _) => mean,
                _ if !bucket.has_any(&usage.is_used) => continue,
                (None, Some(tree)) => {
                    let mut mean = bucket.buffer();
                    tree.fill(bucket, own)?;
                    tree.reducer.all_reduce(mean.as_mut())?;
                    mean
                }
                (None, None) => bucket.all_reduce(sums)?,
            };
            usage.rescale(&mut mean);
            bucket.unpack(mean, &usage.is_used, sums);
        }
        self.was_used = usage.is_used;
        Ok(Some(std::mem::take(sums)))
    }

    /// Like `all_reduce`, but gives only this rank's part of each bucket that is used.
    #[track_caller]
    pub(crate) fn reduce_scatter(&mut self) -> Result<Option<(Usage, Vec<Option<Values>>)>> {
        let result = self.try_reduce_scatter();
        self.end_step(result)
    }

    #[track_caller]
    fn try_reduce_scatter(&mut self) -> Result<Option<(Usage, Vec<Option<Values>>)>> {
        let Some(usage) = self.count_usage()? else { return Ok(None) };
        let (own, mut parts) = (self.shards().len(), vec![None; self.buckets.len()]);
        for (at, bucket) in self.buckets.iter_mut().enumerate() {
            if !bucket.has_any(&usage.is_used) {
                continue;
            }
            let counts = bucket.counts();
            let part = parts[at].insert(Values::zeros(bucket.dtype, counts[self.world.rank()]));
            if let Some(tree) = self.trees.get_mut(at) {
                tree.fill(bucket, own)?;
                tree.reducer.reduce_scatter(&counts, part.as_mut())?;
                bucket.spare.take().into_iter().for_each(|spare| bucket.recycle(spare));
            } else {
                let sum = bucket.pack(&mut self.step.sums);
                bucket.world.reduce_scatter_v(sum.as_ref(), &counts, part.as_mut(), Op::Mean)?;
                bucket.recycle(sum);
            }
            usage.rescale(part);
        }
        Ok(Some((usage, parts)))
    }

    fn check(&self, index: usize, gradient: &Values) -> Result<()> {
        require!(index < self.parameters.len(), "there is no parameter number {index}");
        let (parameter, dtype, len) = (&self.parameters[index], gradient.dtype(), gradient.len());
        require!(
            (parameter.dtype, parameter.count()) == (dtype, len),
            "`{}` is {}, but its gradient has {len} elements of {dtype}",
            parameter.name,
            parameter.layout()
        );
        require!(
            parameter.tied_to.is_none(),
            "`{}` is tied, so it has no gradient",
            parameter.name
        );
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        let own = self.shards();
        let has_room = self.shards.is_none() || self.step.passes < own.len();
        require!(has_room, "this rank's shards, {own:?}, have each had their pass in this step");
        Ok(())
    }

    fn is_in_pass(&self) -> bool {
        self.step.is_started.contains(&true)
    }

    fn add(&mut self, index: usize, gradient: Values) {
        self.step.is_used[index] = true;
        match &mut self.step.sums[index] {
            Some(sum) => sum.add(&gradient),
            none => *none = Some(gradient),
        }
    }

    fn end_pass(&mut self) -> Result<()> {
        let (pass, own, sums) = (self.step.passes, self.shards().len(), &mut self.step.sums);
        for (bucket, tree) in self.buckets.iter_mut().zip(&mut self.trees) {
            if bucket.members.iter().any(|(index, _)| sums[*index].is_some()) {
                let value = bucket.pack(sums);
                tree.add(bucket, pass, &value)?;
                bucket.members.iter().for_each(|(index, _)| sums[*index] = None);
                // The last pass's own buffer will take the result.
                if pass + 1 == own { bucket.spare = Some(value) } else { bucket.recycle(value) }
            }
        }
        self.step.passes += 1;
        Ok(())
    }

    /// Starts the next buckets that the last step used, as far as their gradients are final.
    #[track_caller]
    fn start_early_buckets(&mut self) {
        let Step { sums, is_started, requests, .. } = &mut self.step;
        if !self.trees.is_empty() {
            return;
        }
        for bucket in &mut self.buckets[requests.len()..] {
            let is_early = bucket.has_any(&self.was_used);
            let is_final = bucket.members.iter().all(|it| is_started[it.0]);
            if is_early && !is_final {
                return;
            }
            let sum = is_early.then(|| bucket.pack(sums));
            requests.push(match sum {
                Some(sum) => Some(bucket.world.nonblocking().all_reduce(sum, Op::Mean)),
                None => None,
            });
        }
    }

    /// `None` if no rank has made a pass. Collective.
    #[track_caller]
    fn count_usage(&mut self) -> Result<Option<Usage>> {
        let (size, own) = (self.world.size(), self.step.passes);
        let mut counts: Vec<_> = self.step.is_used.iter().map(|&is| u64::from(is)).collect();
        counts.push(own as u64);
        self.world.all_reduce(&mut counts, Op::Sum)?;
        let passes = counts.pop().unwrap_or(0) as usize;
        if passes == 0 {
            return Ok(None);
        }
        let divisor = self.shards.map_or(size, Shards::count);
        if self.shards.is_some() && passes != divisor {
            let mut all = vec![[0; 2]; size];
            self.world.all_gather(&[[own, self.shards().len()]], &mut all)?;
            for (rank, [made, due]) in all.into_iter().enumerate() {
                require!(
                    made == due,
                    "rank {rank} made {made} backward passes for its {due} shards"
                );
            }
        }
        let is_used = counts.into_iter().map(|users| users > 0).collect();
        Ok(Some(Usage { is_used, factor: divisor as f64 / passes as f64 }))
    }

    /// Whatever the outcome, the next pass begins a new step.
    fn end_step<T>(&mut self, result: Result<T>) -> Result<T> {
        if result.is_err() {
            self.reset();
        }
        self.trees.iter_mut().for_each(|tree| tree.added = 0);
        self.step = Step::new(self.parameters.len());
        result
    }

    fn reset(&mut self) {
        let shards = self.shards.filter(|shards| shards.count() != self.world.size());
        let trees = |shards| self.buckets.iter().map(move |bucket| Tree::new(bucket, shards));
        self.trees = shards.into_iter().flat_map(trees).collect();
        self.step = Step::new(self.parameters.len());
    }
}

impl Usage {
    fn rescale(&self, mean: &mut Values) {
        if self.factor != 1.0 {
            mean.scale(self.factor);
        }
    }
}

impl fmt::Debug for GradientReducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradientReducer")
            .field("world", &self.world)
            .field("shards", &self.shards)
            .finish_non_exhaustive()
    }
}
