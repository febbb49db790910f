//! The handle that users hold, and its life from joining to closing.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use dist_env::Endpoint;
use dist_rdzv::Exchange;
use dist_rdzv::guest::{LeakOnFork, get_or_race, spawn_thread};

use super::caller::Caller;
use super::settings::Settings;
use crate::progress::{activity, is_in_callback};
use crate::runtime::join::{self, Joined, Origin};
use crate::runtime::{CommState, Membership};
use crate::sys;
use crate::transport::TransportKind as Transport;
use crate::types::{Call, Cause, Error, ErrorKind, Group, Kind, Options, Result, Site};
use crate::util::lock;

/// A group of ranks that compute together. Clones are cheap, and are the same communicator.
///
/// Every rank must make the same collective calls in the same order. Threads may use different
/// communicators at once, and may send and receive on one. Dropping the last clone closes it.
///
/// # Errors
/// Any call fails if a rank dies, is silent for too long or makes a different call; the error names
/// that rank. The communicator then stays failed, and output buffers hold unspecified values. A call
/// with bad arguments is refused with [`ErrorKind::InvalidArgument`] and changes nothing. In a forked
/// child every call fails with [`ErrorKind::Forked`], and dropping or closing a handle does nothing.
#[derive(Clone)]
pub struct Communicator {
    /// It may be inherited, so calls reach it through [`Self::handle`].
    handle: Arc<Handle>,
    pub(crate) settings: Settings,
}

pub(super) struct Handle {
    /// A forked child may read its group, and must touch nothing else in it.
    pub comm: LeakOnFork<Arc<CommState>>,
    /// Gone once the communicator is closed.
    membership: Mutex<Option<Arc<Membership>>>,
    /// The survivors that a failed `grow` has agreed on, for the `shrink` that follows.
    pub survivors: Mutex<Option<Communicator>>,
    /// What a forked child calls instead.
    stand_in: OnceLock<Arc<Handle>>,
}

impl Communicator {
    /// Joins the world whose ranks meet through `exchange`. Once this returns, no rank needs it any more.
    ///
    /// # Errors
    /// If a rank does not join by the deadline, cannot be reached, or has another key, job id, backend
    /// or setting of encryption.
    #[track_caller]
    pub fn join(exchange: &mut dyn Exchange, options: Options) -> Result<Self> {
        let deadline = options.join_deadline();
        let joined = match (exchange.rank(), exchange.size()) {
            (0, 1) if options.listen.is_none() => join::alone(options),
            _ => join::join(exchange, options, deadline, Origin::NewJob)?,
        };
        let call = Call::unnumbered(Kind::Join, Site::caller());
        Self::form(joined, call, Some(deadline.saturating_duration_since(Instant::now())))
    }

    /// Joins a ring whose other ranks may run MLX, as `rank`. `hosts` has each rank's addresses, as
    /// MLX's host file does.
    ///
    /// The ring has `all_reduce` (sum, max and min), `all_gather`, and messages between neighbours
    /// with tag 0. Any other call returns [`ErrorKind::Unsupported`]. It cannot notice ranks that make
    /// different calls, its float sums follow MLX's order, and a rank that keeps a call waiting for
    /// the peer timeout counts as lost. With a key, neighbours must prove it, which MLX cannot.
    ///
    /// # Errors
    /// If a neighbour does not connect, and prove any key, by the deadline.
    #[track_caller]
    pub fn join_mlx_ring(hosts: &[Vec<Endpoint>], rank: usize, options: Options) -> Result<Self> {
        let deadline = options.join_deadline();
        let joined = join::join_mlx_ring(hosts, rank, options, deadline)?;
        Self::form(joined, Call::unnumbered(Kind::Join, Site::caller()), None)
    }

    /// A world of one. It starts no thread and opens no socket.
    #[doc(alias = "singleton")]
    #[track_caller]
    pub fn alone() -> Self {
        let call = Call::unnumbered(Kind::Join, Site::caller());
        Self::form(join::alone(Options::default()), call, None)
            .expect("a world of one needs nothing that can fail")
    }

    pub(super) fn form(
        (group, membership): Joined,
        call: Call,
        limit: Option<Duration>,
    ) -> Result<Self> {
        let (comm, formed) = CommState::form(&membership.0, group, call, limit);
        // If forming failed, dropping the new handle closes the communicator.
        let this = Self::new(comm, membership);
        formed.map_err(|kind| this.comm().error(kind, Some(call)))?;
        Ok(this)
    }

    pub(super) fn new(comm: Arc<CommState>, membership: Arc<Membership>) -> Self {
        Self { handle: Handle::new(comm, Some(membership)), settings: Settings::default() }
    }

    /// This process's number, from 0 to `size() - 1`.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group().rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.group().size()
    }

    /// This rank's number among the communicator's ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.local_ranks().take_while(|&rank| rank < self.rank()).count()
    }

    /// How many of the communicator's ranks are on this host.
    pub fn local_size(&self) -> usize {
        self.local_ranks().count()
    }

    pub(super) fn local_ranks(&self) -> impl Iterator<Item = usize> {
        let Group { members, rank: own, .. } = self.group();
        (0..members.len()).filter(|&rank| members[rank].host == members[*own].host)
    }

    /// The name of the host of `rank`, if there is such a rank.
    pub fn host_name(&self, rank: usize) -> Option<&str> {
        self.group().members.get(rank).map(|member| &*member.host_name)
    }

    /// The rank that this communicator's `rank` has in `other`, if it is in both. Communicators of
    /// separate joins have only this process in common.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let survivors = world.shrink()?;
    /// let lost = (0..world.size()).filter(|&rank| world.translate_rank(rank, &survivors).is_none());
    /// # assert_eq!(lost.count(), 0);
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    pub fn translate_rank(&self, rank: usize, other: &Self) -> Option<usize> {
        // A world of one joins again under a new id when it spawns, so its own id may differ in `other`.
        if rank == self.rank() {
            return Some(other.rank());
        }
        other.group().rank_of(self.group().members.get(rank)?.id)
    }

    /// What carries this communicator's data.
    pub fn transport(&self) -> Transport {
        self.handle.comm.process.protocol.transport(self.group())
    }

    pub(super) fn with(&self, settings: Settings) -> Self {
        Self { handle: Arc::clone(&self.handle), settings }
    }

    /// Whether the communicator still works, as far as this rank knows. It never blocks.
    ///
    /// # Errors
    /// The first cause, if it has failed or been closed.
    pub fn health(&self) -> Result<()> {
        activity::run_deferred();
        self.comm().failure().map_or(Ok(()), |kind| Err(self.comm().error(kind.clone(), None)))
    }

    /// Who waits for whom, if this process is waiting in what is likely a deadlock: one that only another
    /// thread or a timeout could end. That is known about two seconds after the last rank has begun to
    /// wait, and forgotten when this process makes another call. It never blocks.
    ///
    /// The text of a [`Timeout`](ErrorKind::Timeout) includes it. This is for callers that keep time by
    /// themselves. A request counts as waited for once it has been polled as a future.
    pub fn likely_deadlock(&self) -> Option<String> {
        self.comm().process.likely_deadlock().map(|waits| waits.to_string())
    }

    /// Closes the communicator on this rank, for every clone, without waiting for the other ranks.
    ///
    /// Pending sends and collectives get up to the peer timeout to finish. When a process has closed or
    /// dropped its last communicator, or exits, it leaves the job gracefully.
    pub fn close(&self) {
        self.handle.close(true);
    }

    /// Fails the communicator on every rank, which ends all waits on it. Any thread may call this, and it
    /// never blocks. The errors name this rank and give `reason`, unless it had failed before. Other
    /// communicators are not affected, and [`shrink`](Self::shrink) gives a fresh one.
    #[doc(alias("fail", "MPIX_Comm_revoke"))]
    pub fn revoke(&self, reason: &str) {
        // Its start is enough to explain, and a control message has a bounded length.
        let reason = &reason[..reason.floor_char_boundary(1024)];
        let reason = format!("it revoked the communicator: {reason}");
        self.comm().fail(Cause::Failed(self.rank(), reason));
    }

    /// Ends every process of the job with exit status `code`. No destructor runs. In a forked child, it
    /// ends only that child.
    pub fn abort(&self, code: i32) -> ! {
        if self.is_inherited() {
            sys::exit_immediately(code);
        }
        self.comm().process.abort(code)
    }

    /// Whether this process is a fork of the one that formed it.
    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    #[inline(always)]
    pub(super) fn handle(&self) -> &Arc<Handle> {
        if self.is_inherited() { self.handle.stand_in() } else { &self.handle }
    }

    #[inline(always)]
    pub(crate) fn comm(&self) -> &Arc<CommState> {
        &self.handle().comm
    }

    #[inline]
    pub(crate) fn group(&self) -> &Group {
        &self.handle.comm.group
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.handle().membership).is_none()
    }

    pub(super) fn membership(&self) -> Result<Arc<Membership>> {
        let kind = if self.is_inherited() { ErrorKind::Forked } else { ErrorKind::Closed };
        lock(&self.handle().membership).clone().ok_or_else(|| self.comm().error(kind, None))
    }

    #[inline]
    #[track_caller]
    pub(super) fn caller(&self) -> Caller<'_> {
        Caller {
            comm: self.comm(),
            settings: &self.settings,
            site: self.settings.site(),
            turn: None,
        }
    }

    /// How long a step that is no collective may wait, by the process's clock.
    pub(super) fn limit(&self) -> Option<Duration> {
        self.settings.timeout().or(self.comm().process.options.op_timeout)
    }

    #[inline]
    pub(super) fn block_on<T>(&self, operation: impl Future<Output = T>) -> T {
        self.comm().block_on(operation)
    }
}

impl Handle {
    fn new(comm: Arc<CommState>, membership: Option<Arc<Membership>>) -> Arc<Self> {
        let (comm, membership) = (LeakOnFork::new(comm), Mutex::new(membership));
        Arc::new(Self { comm, membership, survivors: Mutex::default(), stand_in: OnceLock::new() })
    }

    /// Whether this process is a fork of the one that formed the communicator. A process that can have no
    /// peers shares nothing, so its fork has a world of its own, as a daemon needs.
    #[inline(always)]
    pub(super) fn is_inherited(&self) -> bool {
        self.comm.is_inherited() && !self.comm.process.is_alone
    }

    /// The handle that takes the place of an inherited one, and fails every call.
    #[cold]
    #[inline(never)]
    fn stand_in(&self) -> &Arc<Self> {
        let stand_in = get_or_race(&self.stand_in, || Self::new(self.comm.stand_in(), None));
        if stand_in.is_inherited() { stand_in.stand_in() } else { stand_in }
    }

    /// The error of a call that was under way when this process was forked.
    #[cold]
    pub(super) fn forked_error(&self) -> Error {
        self.stand_in().comm.error(ErrorKind::Forked, None)
    }

    fn close(&self, is_in_use: bool) {
        if self.is_inherited() {
            return;
        }
        let Some(membership) = lock(&self.membership).take() else { return };
        let (comm, survivors) = (Arc::clone(&self.comm), lock(&self.survivors).take());
        let close = move || {
            comm.close(is_in_use);
            drop((survivors, membership));
        };
        if is_in_callback() {
            // An operator or a buffer owned the last handle. Closing waits for pending tasks, and would
            // wait for the one that is running this, so another thread does it.
            let _ = spawn_thread("dist-close", close);
        } else {
            close();
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // A blocking call borrows the handle, so only a request can still be using the communicator.
        self.close(Arc::strong_count(&self.comm) > 1);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("transport", &self.transport())
            .field("order", &self.settings.order)
            .finish()
    }
}
