//! Going on after a failure, with the ranks that are left.

use super::Communicator;
use crate::runtime::CommState;
use crate::types::{Call, ErrorKind, Fingerprint, Kind, Result};
use crate::util::lock;

/// How far the ranks have come, from [`Communicator::agree_on_step`]. It is the same on all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct StepAgreement {
    /// The last step that every rank has completed.
    pub earliest: u64,
    /// The last step that any rank has completed.
    pub latest: u64,
    /// The lowest rank that has completed `latest`, and so can broadcast its state to the rest.
    pub ahead: usize,
}

/// Recovery.
impl Communicator {
    /// Agrees with the other survivors on who is left, and returns their communicator, in their old
    /// order. Every rank that is left must call it, and this communicator is of no use afterwards.
    ///
    /// All ranks that get `Ok` get the same communicator. A rank that dies in the midst of the
    /// agreement may be in it; its first call then fails, and the survivors shrink it in turn. A rank
    /// that is alive but does not call is waited for, or left out after the operation timeout.
    ///
    /// ```
    /// # use dist_comm::{Communicator, Op};
    /// let mut world = Communicator::alone();
    /// let mut ranks = [1u32];
    /// while let Err(error) = world.all_reduce(&mut ranks, Op::Sum) {
    ///     let survivors = world.shrink()?;
    ///     if survivors.size() == world.size() {
    ///         return Err(error); // Nobody was lost, so it would only happen again.
    ///     }
    ///     (world, ranks) = (survivors, [1]);
    /// }
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the others have given this rank up, or if the ranks that it still hears from are outnumbered
    /// by silent ones, which may be going on by themselves. Then this rank should exit.
    #[track_caller]
    pub fn shrink(&self) -> Result<Self> {
        let (comm, call) = (self.comm(), self.caller().call(Kind::Shrink));
        comm.process.protocol.admit(&call).map_err(|kind| comm.refusal(kind, call))?;
        let agreed = lock(&self.handle().survivors).take();
        let survivors =
            agreed.map_or_else(|| self.agree_on_successor(call, false), |it| Ok(Some(it)))?;
        let survivors = survivors.expect("no rank that calls shrink is part of a decision to grow");
        Ok(survivors.with_order(self.settings.order))
    }

    /// For a `grow` whose newcomers have passed their trial: agrees with the others to go on with them.
    /// If a rank is lost or has called `shrink`, they agree on survivors instead, and this is an error.
    pub(super) fn agree_to_grow(&self, call: Call) -> Result<()> {
        let Some(survivors) = self.agree_on_successor(call, true)? else { return Ok(()) };
        *lock(&self.handle().survivors) = Some(survivors);
        let cause = self.comm().failure().cloned().unwrap_or(ErrorKind::Closed);
        Err(self.comm().error(cause, Some(call)))
    }

    /// The survivors, or `None` if the decision is to grow.
    fn agree_on_successor(&self, call: Call, admits: bool) -> Result<Option<Self>> {
        let (comm, membership, limit) = (self.comm(), self.membership()?, self.limit());
        let group = comm.agree_on_survivors(&call, limit, admits);
        let group = group.map_err(|kind| comm.error(kind, Some(call)))?;
        // Forming may have succeeded on other survivors, so the communicator is returned even if it has
        // failed. They can then all shrink it in turn.
        Ok(group.map(|it| Self::new(CommState::form(&comm.process, it, call, limit).0, membership)))
    }

    /// Compares the last step that each rank has completed.
    ///
    /// A call that a failure interrupts may succeed on some ranks and fail on others, so after a
    /// [`shrink`](Self::shrink) some survivors can be a step ahead. Either go back to the
    /// [`earliest`](StepAgreement::earliest) step, or fetch the state of the rank that is
    /// [`ahead`](StepAgreement::ahead).
    #[track_caller]
    pub fn agree_on_step(&self, completed: u64) -> Result<StepAgreement> {
        let (fingerprint, mut steps) = (Fingerprint::new(Kind::AgreeOnStep), vec![0; self.size()]);
        self.block_on(self.caller().all_gather_as(fingerprint, &[completed], &mut steps, None))?;
        let ahead = (0..steps.len()).rev().max_by_key(|&rank| steps[rank]).unwrap_or(0);
        Ok(StepAgreement {
            earliest: steps.iter().fold(completed, |a, &b| a.min(b)),
            latest: steps[ahead],
            ahead,
        })
    }
}
