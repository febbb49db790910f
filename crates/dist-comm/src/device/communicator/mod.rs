//! [`DeviceComm`], the handle that users hold on a device communicator, and all that is behind it.
//!
//! NCCL moves the data. Each device communicator also has a private *host communicator*, an
//! ordinary [`Communicator`] of the same ranks, for three things that NCCL does not do:
//!
//! - `consistency` checks that the ranks made matching calls.
//! - `completion` confirms that no rank aborted a call that this rank's result depends on.
//! - A failure on one rank fails the host communicator, which tells all the others.
//!
//! A call checks its arguments in `collectives` or `transfers`, and `session` queues it and tracks
//! it to its end. `plan` gives the steps of the reductions that NCCL cannot do with the right bits.

mod cache;
mod collectives;
mod completion;
mod consistency;
mod form;
mod host_messages;
mod plan;
mod session;
mod transfers;

use std::fmt;
use std::sync::Arc;

pub use cache::DeviceCommCache;
pub use form::DeviceOptions;
pub use plan::all_reduce_traffic;
pub use transfers::Transfers;

use super::Gpu;
use crate::api::Communicator;
use crate::reduce::Order;
use crate::types::{Call, Fingerprint, Kind, Result, Site};
use form::form;
use session::SessionGuard;

/// A group of ranks, each with a GPU. Clones are cheap, and are the same communicator.
///
/// A call queues its work on the stream that it is given, and returns. Later work on that stream
/// sees the result. **Trust a result only once [`wait`](Self::wait) has returned `Ok`**: after a
/// failure streams run on, over unspecified values.
///
/// ```no_run
/// use dist_comm::Op;
/// use dist_comm::device::{DeviceComm, DeviceOptions};
///
/// # let world = dist_comm::Communicator::alone();
/// let gpus = DeviceComm::new(&world, DeviceOptions::default())?;
/// let stream = gpus.gpu().context().default_stream();
/// let mut grads = stream.clone_htod(&[world.rank() as f32; 1024])?;
/// gpus.all_reduce(&mut grads, Op::Mean, &stream)?;
/// gpus.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Every rank must make the same collective calls in the same order, across device communicators
/// too. One communicator's calls run in that order even on different streams.
///
/// Dropping the last clone, or exiting, gives unfinished calls the peer timeout and then aborts them.
///
/// # Errors
/// If a rank dies or is silent, makes a different call, gets an error from NCCL or its GPU, or
/// outlasts the host communicator's operation timeout, NCCL is aborted on every rank. The next wait
/// and every later call return an error that names that rank. The host communicator is not failed by
/// this. A call with bad arguments is refused with
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) and queues nothing. A refused collective
/// still counts, so unless all ranks refuse it, it is a mismatch.
///
/// A call that fails waits up to 10 s for NCCL's abort. If the abort hangs, NCCL may still use the
/// call's buffers after the call has returned, so keep them allocated or exit. See [what the safe
/// calls rely on](crate::device#what-the-safe-calls-rely-on).
#[derive(Clone)]
pub struct DeviceComm {
    session: Arc<SessionGuard>,
    order: Order,
    options: DeviceOptions,
}

impl DeviceComm {
    /// Forms a communicator of the ranks of `host`, in their order. It is collective on `host`, and
    /// takes its reduction order and timeouts.
    ///
    /// # Errors
    /// If a rank has no driver, GPU or NCCL that will do, shares its GPU, has another version of NCCL,
    /// or is not ready in time. Unless a rank is lost or never calls this, `host` still works.
    #[track_caller]
    pub fn new(host: &Communicator, mut options: DeviceOptions) -> Result<Self> {
        let session = form(host, &options, Call::unnumbered(Kind::DeviceInit, Site::caller()))?;
        options.deadline = None;
        Ok(Self { session, order: host.settings.order, options })
    }

    /// This process's number, from 0 to `size() - 1`.
    pub fn rank(&self) -> usize {
        self.session.planner.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.session.planner.size
    }

    /// This rank's GPU.
    pub fn gpu(&self) -> &Gpu {
        &self.session.gpu
    }

    /// The same communicator, with reductions that combine in `order`. All ranks must use the same.
    #[must_use]
    pub fn with_order(&self, order: Order) -> Self {
        Self { order, ..self.clone() }
    }

    /// Waits until every call made so far has run, on this GPU and on those that its result depends
    /// on, and is known to match the other ranks'. They need not wait too.
    ///
    /// # Errors
    /// The communicator's [failure](Self#errors), if it has one.
    pub fn wait(&self) -> Result<()> {
        self.session.wait()
    }

    /// Whether [`wait`](Self::wait) would return `Ok` at once. It never blocks.
    ///
    /// # Errors
    /// Those of `wait`.
    pub fn test(&self) -> Result<bool> {
        self.session.test()
    }

    /// Groups the ranks that pass the same `colour`, ordered by `key` and then by rank. A rank that
    /// passes `None` gets none. It is collective, and first waits for the calls made so far.
    ///
    /// What it makes has its own scratch memory, and fails only for its own ranks.
    ///
    /// # Errors
    /// Those of [`wait`](Self::wait) and of [`new`](Self::new).
    #[track_caller]
    pub fn split(&self, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        let (mut issuer, call) =
            self.session.number(Fingerprint::new(Kind::Split), Site::caller())?;
        issuer.register_empty(call);
        // The split below is a collective on the host communicator, so it must not interleave with
        // a consistency check. After this wait no check is running, and holding `issuer` keeps
        // other threads from making a call that would start one.
        self.wait()?;
        let Some(host) = self.session.host.split(colour, key)? else { return Ok(None) };
        drop(issuer);
        let options = self.options.clone().device(self.gpu().index());
        Ok(Some(Self::new(&host, options)?.with_order(self.order)))
    }
}

impl fmt::Debug for DeviceComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceComm")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("gpu", &self.gpu().index())
            .field("order", &self.order)
            .finish()
    }
}
