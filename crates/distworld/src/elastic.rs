//! The elastic loop: runs a program's steps on whichever ranks the job has at the time.

use std::fmt;
use std::ops::{Bound, ControlFlow, RangeBounds};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dist_comm::{Error, ErrorKind, Op, Plain};

use crate::comm::Comm;

/// How often a job with too few ranks looks for newcomers.
const POLL: Duration = Duration::from_millis(20);
/// A loss fails all of a rank's communicators, but not at one instant. So an error counts as the program's
/// own only if the world is still well this long after it.
const FAILURE_GRACE: Duration = Duration::from_millis(500);

/// What the steps of an [`Elastic`] loop change. `E` is the program's error.
///
/// [`Replicated`] is one, for values of which every rank has a copy.
pub trait ElasticState<E> {
    /// How many steps have gone into this rank's state.
    fn completed_steps(&self) -> u64;

    /// Brings every rank of `world` to the same step. Collective. It is called before the first step and
    /// after each change of the world, so it is also the place to rebuild what belongs to one world.
    ///
    /// A further failure may interrupt it. The state must then still be that of its `completed_steps`, so
    /// receive into a copy.
    fn share(&mut self, world: &Comm, change: &WorldChange) -> Result<(), E>;

    /// Called on every rank just before some [leave](Elastic::leave_when), perhaps all. Collective. It is
    /// the place to save a checkpoint.
    fn before_leaving(&mut self, _world: &Comm) -> Result<(), E> {
        Ok(())
    }
}

/// Where the ranks of a new world stand. All but `cause` is the same on all of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorldChange {
    /// The most steps that any rank has completed.
    pub step: u64,
    /// The lowest rank that has completed as many. It is no newcomer.
    pub source: usize,
    /// Whether some rank has completed fewer, or is new.
    pub is_anyone_behind: bool,
    /// How many ranks are new, and have no state yet.
    pub newcomers: usize,
    /// The error that ended this rank's last world, if one did.
    pub cause: Option<Error>,
}

/// A state that is the same on every rank after the same step.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Replicated<T> {
    /// A step must change these only once its last collective has succeeded.
    pub values: Vec<T>,
    /// A step adds one to this, at the same moment.
    pub steps: u64,
}

impl<T> Replicated<T> {
    /// The state before the first step. A newcomer's is replaced, whatever its length.
    pub fn new(values: Vec<T>) -> Self {
        Self { values, steps: 0 }
    }
}

impl<T: Plain, E: From<Error>> ElasticState<E> for Replicated<T> {
    fn completed_steps(&self) -> u64 {
        self.steps
    }

    fn share(&mut self, world: &Comm, change: &WorldChange) -> Result<(), E> {
        if change.is_anyone_behind {
            let mut values =
                if world.rank() == change.source { self.values.clone() } else { Vec::new() };
            world.broadcast_vec(&mut values, change.source)?;
            *self = Self { values, steps: change.step };
        }
        Ok(())
    }
}

/// Runs steps while ranks are lost, leave and join. After a failure it shrinks, and between steps it
/// grows. After either it has the state shared, so every step begins with all ranks at the same one.
///
/// ```
/// use std::ops::ControlFlow;
/// use distworld::{Elastic, Op, Replicated};
///
/// let mut state = Replicated::new(vec![0.0f32; 100]);
/// Elastic::new(1..=64).run(distworld::init()?, &mut state, |world, state| {
///     if state.steps == 10 {
///         return Ok::<_, distworld::Error>(ControlFlow::Break(()));
///     }
///     let mut gradient = vec![1.0; 100];
///     world.all_reduce(&mut gradient, Op::Mean)?;
///     state.values.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= 0.1 * slope);
///     state.steps += 1;
///     Ok(ControlFlow::Continue(()))
/// })?;
/// # Ok::<(), distworld::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Elastic {
    least: usize,
    greatest: usize,
    warning: Arc<AtomicBool>,
    replacement: Option<Arc<dyn Fn() -> Command + Send + Sync>>,
}

/// What the loop keeps from one world to the next.
struct Run {
    world: Comm,
    /// False on a newcomer or a replacement, until the state has been shared.
    has_state: bool,
    is_shared: bool,
    cause: Option<Error>,
    /// Since when there have been too few ranks.
    short_since: Option<Instant>,
}

enum Turn {
    GoOn,
    Finished,
    Left,
    /// All ranks have found that the job cannot go on.
    Impossible(String),
}

impl Elastic {
    /// Takes steps only with so many `ranks`. With fewer it waits for newcomers, for `DIST_INIT_TIMEOUT`.
    /// Newcomers for whom there is no room go on waiting, as spares. All ranks must give the same.
    pub fn new(ranks: impl RangeBounds<usize>) -> Self {
        let least = match ranks.start_bound() {
            Bound::Included(&least) => least,
            Bound::Excluded(&below) => below.saturating_add(1),
            Bound::Unbounded => 1,
        };
        let greatest = match ranks.end_bound() {
            Bound::Included(&greatest) => greatest,
            Bound::Excluded(&above) => above.saturating_sub(1),
            Bound::Unbounded => usize::MAX,
        };
        Self { least, greatest, warning: Arc::default(), replacement: None }
    }

    /// Has this rank leave at the end of a step once `warning` is true, so that the others go on at once and
    /// lose no step. Set it from the handler of a scheduler's signal, or a thread that polls a cloud's notice.
    pub fn leave_when(self, warning: Arc<AtomicBool>) -> Self {
        Self { warning, ..self }
    }

    /// [Spawns](Comm::spawn) `command` on rank 0's host for each rank that is lost or leaves. It must run this
    /// loop too. If it cannot be started, the survivors go on alone.
    pub fn replace_with(self, command: impl Fn() -> Command + Send + Sync + 'static) -> Self {
        Self { replacement: Some(Arc::new(command)), ..self }
    }

    /// Calls `step` until it breaks, which it must do on all ranks alike, and returns the last world. A rank
    /// that has [left](Self::leave_when) gets `None`, and should exit.
    ///
    /// `world` is what `init` gave. A step that a failure interrupts is taken again, unless some rank has
    /// completed it.
    ///
    /// # Errors
    /// One of `step` or `state` that no lost rank or broken link explains; that of a [`shrink`](Comm::shrink)
    /// which leaves this rank out; and if there are too few ranks for too long, or none with a state.
    pub fn run<S: ElasticState<E>, E: From<Error>>(
        &self,
        world: Comm,
        state: &mut S,
        mut step: impl FnMut(&Comm, &mut S) -> Result<ControlFlow<()>, E>,
    ) -> Result<Option<Comm>, E> {
        let Self { least, greatest, .. } = *self;
        if least.max(1) > greatest {
            let reason = format!("no world has at least {least} ranks and at most {greatest}");
            return Err(Error::from(ErrorKind::InvalidArgument(reason)).into());
        }
        let parents = world.parent().filter(|_| self.replacement.is_some());
        let has_state = !world.is_newcomer() && parents.is_none();
        let world = parents.map_or(Ok(world), |parents| parents.merge(true))?;
        let mut run = Run { world, has_state, is_shared: false, cause: None, short_since: None };
        loop {
            match self.take_turn(&mut run, state, &mut step) {
                Ok(Turn::GoOn) => {}
                Ok(Turn::Finished) => return Ok(Some(run.world)),
                Ok(Turn::Left) => return Ok(None),
                Ok(Turn::Impossible(reason)) => return Err(Error::launch(reason).into()),
                Err(error) => self.recover(&mut run)?.then_some(()).ok_or(error)?,
            }
        }
    }

    /// Takes a step, or else changes the world. A new rank begins here too, and so is in step with the rest.
    fn take_turn<S: ElasticState<E>, E: From<Error>>(
        &self,
        run: &mut Run,
        state: &mut S,
        step: impl FnOnce(&Comm, &mut S) -> Result<ControlFlow<()>, E>,
    ) -> Result<Turn, E> {
        let world = &run.world;
        if !run.is_shared {
            // Counting from 1 puts a rank with no state behind all that have one.
            let own = if run.has_state { state.completed_steps() + 1 } else { 0 };
            let (progress, mut newcomers) = (world.agree_on_step(own)?, [usize::from(own == 0)]);
            let Some(step) = progress.latest.checked_sub(1) else {
                return Ok(Turn::Impossible("every rank that had the job's state is lost".into()));
            };
            world.all_reduce(&mut newcomers, Op::Sum)?;
            let change = WorldChange {
                step,
                source: progress.ahead,
                is_anyone_behind: progress.earliest < progress.latest,
                newcomers: newcomers[0],
                cause: run.cause.clone(),
            };
            state.share(world, &change)?;
            (run.has_state, run.is_shared, run.cause) = (true, true, None);
        }

        let (is_leaving, patience) =
            (self.warning.load(Ordering::Relaxed), world.member().init_timeout());
        let is_late = run.short_since.is_some_and(|since| since.elapsed() >= patience);
        let mut anywhere = [is_leaving, is_late, world.is_listening()];
        world.all_reduce(&mut anywhere, Op::Max)?;
        let [is_anyone_leaving, is_late, can_grow] = anywhere;
        if is_anyone_leaving {
            state.before_leaving(world)?;
            if is_leaving {
                world.close();
                return Ok(Turn::Left);
            }
            // A shrink does not wait for a rank that has closed the communicator.
            self.go_on(run, world.shrink()?);
            return Ok(Turn::GoOn);
        }
        let grown = if can_grow { world.grow_to(self.greatest)? } else { world.clone() };
        let (size, least) = (grown.size(), self.least);
        if size > world.size() {
            (run.world, run.is_shared) = (grown, false);
        } else if size >= least {
            run.short_since = None;
            return Ok(if step(world, state)?.is_break() { Turn::Finished } else { Turn::GoOn });
        } else if can_grow && !is_late {
            run.short_since.get_or_insert_with(Instant::now);
            std::thread::sleep(POLL);
        } else {
            let why = match can_grow {
                true => format!("too few have joined in {patience:.1?}; see DIST_INIT_TIMEOUT"),
                false => "none can join without DIST_LISTEN".to_owned(),
            };
            return Ok(Turn::Impossible(format!(
                "the job has {size} rank(s) and needs {least}, and {why}"
            )));
        }
        Ok(Turn::GoOn)
    }

    /// Follows an error. Returns false if going on would only bring it about again.
    fn recover(&self, run: &mut Run) -> Result<bool, Error> {
        let (world, start) = (&run.world, Instant::now());
        while world.health().is_ok() && start.elapsed() < FAILURE_GRACE {
            std::thread::sleep(POLL);
        }
        let Err(cause) = world.health() else { return Ok(false) };
        let survivors = world.shrink()?;
        let is_whole = survivors.size() == world.size();
        if is_whole && !matches!(cause.kind(), ErrorKind::PeerUnreachable { .. }) {
            return Ok(false);
        }
        run.cause = Some(cause);
        self.go_on(run, survivors);
        Ok(true)
    }

    /// Follows every shrink, since ranks may have come to the same one by a failure and by a warning.
    fn go_on(&self, run: &mut Run, survivors: Comm) {
        let gone = run.world.size() - survivors.size();
        let command = self.replacement.as_ref().filter(|_| gone > 0);
        let replaced = command.and_then(|command| replace(&survivors, command(), gone));
        (run.world, run.is_shared) = (replaced.unwrap_or(survivors), false);
    }
}

/// The survivors and `count` children, or `None` if the survivors are to go on alone.
fn replace(survivors: &Comm, command: Command, count: usize) -> Option<Comm> {
    let children = survivors.spawn(0, command, count).inspect_err(|error| {
        if survivors.rank() == 0 {
            dist_spawn::warn(format_args!("no replacement: {}", error.kind()));
        }
    });
    let children = children.ok()?;
    // A merge that a death interrupts may succeed on some ranks only, so the survivors agree on whether
    // to use it.
    let merged = children.merge(false);
    if let Ok(false) = survivors.all(merged.is_ok()) {
        children.children().inspect(|processes| processes.kill());
        return None;
    }
    merged.ok()
}

impl fmt::Debug for Elastic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = self.least..=self.greatest;
        f.debug_struct("Elastic").field("ranks", &ranks).finish_non_exhaustive()
    }
}
