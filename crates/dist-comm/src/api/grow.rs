//! How a running communicator takes in newcomers, on both sides. Each world of newcomers in turn goes
//! through these steps:
//!
//! 1. The member that has its request gives it a ticket, and tells the other members who it is.
//! 2. Both sides form one communicator, on trial. If that fails, the members forget the newcomers.
//! 3. The members agree on it, by the consensus in which they would agree on a shrink. So a member that a
//!    failure has thrown out of `grow`, and that calls `shrink`, cannot go on apart from the others.
//! 4. They make a barrier on the new communicator. Only that tells the newcomers that they are in.

use std::time::{Duration, Instant};

use dist_env::{Endpoint, MAX_WORLD, Settings};
use dist_rdzv::Exchange;

use super::Communicator;
use super::caller::Caller;
use crate::backend::Collective;
use crate::reduce::Op;
use crate::runtime::CommState;
use crate::runtime::join::newcomers::{self, Dialler, Listener, Ticket, Trial, not_admitted};
use crate::runtime::join::{self, Origin};
use crate::types::{Call, ErrorKind, Fingerprint, Kind, LONGEST_TIMEOUT, Options, Result, Site};
use crate::util::notify;

/// The longest that the members wait for a newcomer to confirm its ticket, and then to connect.
const CONFIRMATION: Duration = Duration::from_secs(1);
const TRIAL: Duration = Duration::from_secs(10);
/// After so many trials a newcomer gives up, since each has held the job up.
const MAX_TRIALS: usize = 3;

/// Growing.
impl Communicator {
    /// Admits the processes that wait to join, and returns the communicator of this one's ranks and
    /// then theirs. Collective. When nobody waits it returns this same communicator, at about the cost of a
    /// barrier.
    ///
    /// A process waits if it was started with `DIST_JOIN`, and one of these ranks [listens](Options::listen).
    /// The call returns to it as its `init`. One that dies, stalls or cannot be reached before that is passed
    /// over, which may take 10 s. This communicator stays usable, but from now on shrink and grow only the
    /// new one.
    ///
    /// ```
    /// # let (mut world, mut weights) = (dist_comm::Communicator::alone(), [0f32; 4]);
    /// let grown = world.grow()?;
    /// if grown.size() > world.size() {
    ///     grown.broadcast(&mut weights, 0)?; // The newcomers begin with this call.
    /// }
    /// world = grown;
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of any collective, after which [`shrink`](Self::shrink) gives the survivors and no newcomer. If
    /// any rank gets a larger communicator, no rank goes on without it. That one may have failed already,
    /// and its newcomers count towards a majority like any rank.
    #[track_caller]
    pub fn grow(&self) -> Result<Self> {
        self.grow_to(MAX_WORLD)
    }

    /// [`grow`](Self::grow), but those who would make it larger than `max_size` go on waiting.
    #[doc(hidden)]
    #[track_caller]
    pub fn grow_to(&self, max_size: usize) -> Result<Self> {
        let (caller, max_size) = (self.caller(), max_size.min(MAX_WORLD));
        let mut waiting = [self.count_waiting(max_size) as u64];
        self.block_on(caller.reduce(Kind::Grow, None, &mut waiting, &Op::Sum, None))?;
        for remaining in (0..waiting[0]).rev() {
            if let Some(grown) = self.admit_next(caller.site, remaining, max_size)? {
                let grown = grown.admit_the_rest(caller.site, remaining, max_size);
                return Ok(grown.with(self.settings));
            }
        }
        Ok(self.clone())
    }

    /// Whether this rank takes requests to join, or would if no other rank of its host did.
    #[doc(hidden)]
    pub fn is_listening(&self) -> bool {
        self.comm().process.listener.get().is_some()
    }

    fn count_waiting(&self, max_size: usize) -> usize {
        let listener = self.comm().process.listener.get();
        listener.map_or(0, |it| it.count(max_size.saturating_sub(self.size())))
    }

    /// Takes `count` further requests. The caller has no earlier communicator to go back to, so after a
    /// failure it gets the last one, whose next call reports that.
    fn admit_the_rest(mut self, site: Site, count: u64, max_size: usize) -> Self {
        for remaining in (0..count).rev() {
            match self.admit_next(site, remaining, max_size) {
                Ok(grown) => self = grown.unwrap_or(self),
                Err(_) => break,
            }
        }
        self
    }

    /// Tries one world of newcomers. `None` if it has gone, or failed its trial.
    fn admit_next(&self, site: Site, remaining: u64, max_size: usize) -> Result<Option<Self>> {
        let (caller, membership) = (Caller { site, ..self.caller() }, self.membership()?);
        let (call, process) = (caller.call(Kind::Grow), &membership.0);
        let mut sponsor =
            [if self.count_waiting(max_size) > 0 { self.rank() } else { self.size() }];
        self.block_on(caller.reduce(Kind::Grow, None, &mut sponsor, &Op::Min, None))?;
        let [sponsor] = sponsor;
        if sponsor == self.size() {
            return Ok(None);
        }
        // The other members are in a call meanwhile, which must not time out.
        let patience = |most: Duration| self.limit().map_or(most, |limit| most.min(limit / 2));
        let answered =
            process.listener.get().filter(|_| sponsor == self.rank()).and_then(|listener| {
                let ticket = Ticket { members: self.group().members.clone(), remaining, max_size };
                listener.answer(max_size - self.size(), &ticket, patience(CONFIRMATION))
            });
        let mut bytes = newcomers::encode(answered.as_ref());
        self.block_on(caller.broadcast_vec(Kind::Grow, &mut bytes, sponsor))?;
        let Some(newcomers) = newcomers::decode_newcomers(&bytes) else { return Ok(None) };

        let (trial, group) = Trial::begin(process, self.group(), &newcomers, false);
        let (comm, formed) = CommState::form(process, group, call, Some(patience(TRIAL)));
        let grown = Self::new(comm, membership.clone());
        let mut is_formed = [formed.is_ok()];
        // A bad newcomer may hold one member up for the whole trial, and another not at all.
        let patient = self
            .limit()
            .map_or(self.clone(), |limit| self.with_timeout(limit.saturating_add(TRIAL)));
        let caller = Caller { site, ..patient.caller() };
        let agreed = self.block_on(caller.reduce(Kind::Grow, None, &mut is_formed, &Op::Min, None));
        let agreed =
            agreed.and_then(|()| is_formed[0].then(|| self.agree_to_grow(call)).transpose());
        if !matches!(agreed, Ok(Some(()))) {
            grown.revoke("the members have not admitted the newcomers");
            if let Some(cause) =
                grown.comm().failure().filter(|_| agreed.is_ok() && self.rank() == sponsor)
            {
                notify(format_args!(
                    "the newcomers on {} were passed over: {cause}",
                    newcomers[0].host_name
                ));
            }
            drop(grown);
            return agreed.map(|_| None);
        }
        trial.pass();
        // If this fails, so does the caller's next call.
        let _ = grown.confirm_admission(site);
        Ok(Some(grown))
    }

    /// It has no deadline of its own, since newcomers enter it while the members are still agreeing.
    fn confirm_admission(&self, site: Site) -> Result<()> {
        let patient = self.with_timeout(LONGEST_TIMEOUT);
        let caller = Caller { site, ..patient.caller() };
        self.block_on(caller.run(Fingerprint::new(Kind::Grow), Ok(Collective::Barrier)))
    }
}

/// Joins the running job that has a listener at one of `listeners`, together with the other processes
/// that meet through `exchange`. Returns the communicator that admitted them.
///
/// `settings` are this process's own. Those that it takes over from the job are written to them.
#[track_caller]
pub fn join(
    exchange: &mut dyn Exchange,
    options: Options,
    listeners: &[Endpoint],
    settings: &mut Settings,
) -> Result<Communicator> {
    let (site, deadline) = (Site::caller(), options.join_deadline());
    let (Some(key), [_, ..]) = (options.key.clone(), listeners) else {
        return Err(not_admitted("DIST_JOIN needs an address, and the job's DIST_KEY"));
    };
    let (mut dialler, mut trials) = (Dialler::new(listeners, key, deadline), 0);
    loop {
        let answer = dialler.inquire()?;
        let refusal =
            |why| not_admitted(format!("{} is not for this process: {why}", answer.address));
        let options = answer.terms.adopt(options.clone(), settings.encrypt).map_err(refusal)?;
        // Each attempt is made by processes with new ids, since the job may have given the last ones up.
        let origin = Origin::Newcomers(&answer.terms, answer.local_ip);
        let joined = join::join(exchange, options.clone(), deadline, origin)?;
        let left = deadline.saturating_duration_since(Instant::now());
        let own = Communicator::form(joined, Call::unnumbered(Kind::Join, site), Some(left))?;
        // Only the first rank keeps the deadline from here on.
        let own = own.with_timeout(LONGEST_TIMEOUT);
        let wait = || dialler.wait(&own.group().members, &answer.terms, &|| own.health());
        let Some(ticket) = share_ticket(&own, site, wait)? else { continue };
        match pass_trial(&own, &ticket, site) {
            Ok(world) => {
                let started = Listener::start(&world.comm().process, None);
                started.map_err(|cause| ErrorKind::system("listen at DIST_LISTEN", cause))?;
                options.describe(settings);
                return Ok(world.admit_the_rest(site, ticket.remaining, ticket.max_size));
            }
            Err(error) => {
                trials += 1;
                // Its own ranks can try again only if none of them is lost.
                if trials == MAX_TRIALS || own.size() > 1 && own.health().is_err() {
                    return Err(error);
                }
                tracing::info!(%error, "was not admitted, and asks again");
            }
        }
    }
}

/// Gives all newcomers what the first of them gets from `wait`.
fn share_ticket(
    own: &Communicator,
    site: Site,
    wait: impl FnOnce() -> Result<Option<Ticket>>,
) -> Result<Option<Ticket>> {
    let ticket = if own.rank() == 0 { wait() } else { Ok(None) };
    let ticket = ticket.inspect_err(|error| drop(own.comm().fail_with(error.kind().clone())))?;
    let (mut bytes, caller) = (newcomers::encode(ticket.as_ref()), Caller { site, ..own.caller() });
    own.block_on(caller.broadcast_vec(Kind::Join, &mut bytes, 0))?;
    Ok(Ticket::decode(&bytes))
}

fn pass_trial(own: &Communicator, ticket: &Ticket, site: Site) -> Result<Communicator> {
    let (membership, call) = (own.membership()?, Call::unnumbered(Kind::Grow, site));
    let (trial, group) = Trial::begin(&membership.0, own.group(), &ticket.members, true);
    let world = Communicator::form((group, membership.clone()), call, Some(TRIAL));
    let world = world.and_then(|world| world.confirm_admission(site).map(|()| world));
    if world.is_ok() {
        trial.pass();
    }
    // A failure may have reached only some of them. The others leave too, so that all can ask again.
    match own.with_timeout(TRIAL).all(world.is_ok()) {
        Ok(false) if world.is_ok() => {
            Err(not_admitted("another newcomer lost its connection to the job"))
        }
        _ => world,
    }
}
