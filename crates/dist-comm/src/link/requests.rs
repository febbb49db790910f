//! The table of sends and receives that are under way, or whose outcome nobody has taken yet.
//!
//! A request is a slot here, and nothing polls it: the frame that completes it finds it by its id. What
//! must follow but cannot be done under the links' lock, such as running the user's code, is left as a
//! [`Notice`] for the runtime.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;

use super::scopes::{ScopeId, Scopes};
use super::{Envelope, Key, LinkError, MessageBuf};
use crate::progress::activity;
use crate::types::{Call, ContextId, ErrorKind, Kind, Member, ProcessId, Site};
use crate::util::{IdMap, lock};

/// Names a request until its outcome is taken, or it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(pub(super) u32);

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Send,
    /// A send that completes only once a receive has matched it.
    SynchronousSend,
    /// A receive whose message must fill its buffer, unless that is yet to be allocated.
    Receive,
    /// A receive whose message may be shorter than its buffer.
    PartialReceive,
    /// Learns a message's envelope, and leaves the message to a receive.
    Probe,
    /// Learns a message's envelope, and keeps the message from all other receives.
    MatchedProbe,
}

/// A send, a receive or a probe, as its caller describes it.
pub(crate) struct Post<'a> {
    pub context: ContextId,
    pub mode: Mode,
    /// `None` for a receive from any rank.
    pub peer: Option<&'a Arc<Member>>,
    /// The peer's rank, and the tag.
    pub key: Key,
    /// An encoded `ElementType`.
    pub element: u64,
    pub buffer: MessageBuf,
    pub kind: Kind,
    pub site: Site,
    pub timeout: Option<Duration>,
    pub scope: Option<&'a ScopeId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// A receive in the posted queue.
    Posted,
    /// A receive whose message is on its way.
    Matched,
    /// A send that waits for its turn on the link, or is being written.
    Sending,
    AwaitingCts,
    /// It has let go of its buffer, and a [`Notice::Interrupted`] asks the runtime for its error.
    Interrupted,
    Succeeded,
    Failed,
}

pub(super) struct Request {
    pub context: ContextId,
    pub state: State,
    pub mode: Mode,
    /// Meaningless while the key has no rank.
    pub peer: ProcessId,
    /// A receive's key, element and order are its own until it matches, and then its message's.
    pub key: Key,
    pub element: u64,
    pub order: u64,
    pub buffer: MessageBuf,
    /// What a receive has matched, and the site in that message's envelope.
    pub message: u32,
    pub message_site: u16,
    pub kind: Kind,
    pub site: Site,
    /// 0 outside a scope.
    pub scope: u32,
    /// In nanoseconds since the table was made; 0 for none.
    deadline: u64,
    /// The tick of the process's clock at which a sweep first saw it; 0 before that.
    pub first_seen: u32,
    pub waker: Option<Waker>,
    /// Its handle is gone, so nobody will take its outcome.
    pub is_detached: bool,
    /// Its caller has given up on it, so its error is of no interest.
    pub is_abandoned: bool,
    pub is_listed_as_stalled: bool,
}

/// Why a request cannot complete.
pub(crate) enum Interruption {
    /// The first matching message has another type or length. It stays in the queue.
    Mismatch(ProcessId, Envelope),
    /// Nothing more will come from this rank.
    PeerGone(usize, LinkError),
    /// A receive or a probe has outlasted this timeout of its own.
    TimedOut(Duration),
    OutOfMemory,
}

/// What errors say of a request.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub id: RequestId,
    pub context: ContextId,
    pub mode: Mode,
    pub key: Key,
    pub element: u64,
    /// The length of its buffer, unless any length will do.
    pub bytes: Option<usize>,
    pub call: Call,
}

/// How a request failed.
#[derive(Clone)]
pub(crate) struct Failure {
    /// `None` stands for the failure of its communicator.
    pub kind: Option<ErrorKind>,
    pub request: Summary,
}

/// Work that the links leave to the runtime.
pub(crate) enum Notice {
    Wake(Waker),
    /// A detached request has ended. Drop what owned its buffer, and then call `Links::leave_scope`.
    Release {
        owner: Box<dyn Send>,
        scope: u32,
    },
    /// Call `Links::fail` once the error is known. `since` is for the runtime's use.
    Interrupted {
        request: Summary,
        why: Interruption,
        since: Option<Duration>,
    },
    /// A request has outlasted a limit that fails its communicator: the job's, or a send's own.
    TimedOut(Summary, Duration),
    /// A detached request has failed.
    Unclaimed {
        failure: Failure,
        is_scoped: bool,
    },
    /// A message will never be received, because its communicator was closed here.
    Unreceived {
        sender: Arc<Member>,
        envelope: Envelope,
        location: Option<String>,
    },
}

/// The requests that have waited a while, in words. It has a lock of its own, since the control thread
/// reads it and must not wait for the links.
pub(crate) type Stalled = Arc<Mutex<Vec<(RequestId, ContextId, String)>>>;

pub(super) struct Requests {
    slots: Slab<Request>,
    /// How many are not over.
    pub pending: usize,
    /// How many of those are sends, for each communicator that has any.
    pub sends: IdMap<ContextId, usize>,
    pub scopes: Scopes,
    pub notices: Vec<Notice>,
    pub stalled: Stalled,
    // What few requests have is kept beside the slots, so that the rest stay small.
    errors: IdMap<RequestId, ErrorKind>,
    owners: IdMap<RequestId, Box<dyn Send>>,
    /// Each deadline, with the timeout that it came from.
    deadlines: BTreeMap<(u64, RequestId), Duration>,
    epoch: Instant,
}

impl Mode {
    #[inline]
    pub(crate) fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SynchronousSend)
    }
}

impl Request {
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        matches!(self.state, State::Succeeded | State::Failed)
    }

    /// Whether it holds its buffer, and waits for a peer.
    pub(super) fn is_waiting(&self) -> bool {
        !self.is_over() && self.state != State::Interrupted
    }

    /// The message of a receive that has matched one.
    #[inline]
    pub(super) fn envelope(&self) -> Envelope {
        let (key, element, site) = (self.key, self.element, self.message_site);
        Envelope { key, element, bytes: self.buffer.len(), site }
    }

    pub(super) fn has_deadline(&self) -> bool {
        self.deadline != 0
    }

    pub(super) fn summary(&self, id: RequestId) -> Summary {
        let Self { context, mode, key, element, .. } = *self;
        let bytes = (!self.buffer.is_allocated()).then_some(self.buffer.len());
        Summary {
            id,
            context,
            mode,
            key,
            element,
            bytes,
            call: Call::unnumbered(self.kind, self.site),
        }
    }
}

impl Requests {
    pub(super) fn new(stalled: Stalled) -> Self {
        let (slots, pending, sends, scopes, notices, errors, owners, deadlines) =
            Default::default();
        let epoch = Instant::now();
        Self { slots, pending, sends, scopes, notices, stalled, errors, owners, deadlines, epoch }
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, post: Post<'_>, state: State, order: u64) -> RequestId {
        let Post { context, mode, peer, key, element, buffer, kind, site, timeout, scope } = post;
        let (id, peer) = (RequestId(self.slots.vacant_key() as u32), peer.map(|peer| peer.id));
        let deadline = timeout.map_or(0, |timeout| self.add_deadline(id, timeout));
        self.slots.insert(Request {
            context,
            state,
            mode,
            peer: peer.unwrap_or_default(),
            key,
            element,
            order,
            buffer,
            message: 0,
            message_site: 0,
            kind,
            site,
            scope: scope.map_or(0, |scope| self.scopes.enter(scope, peer)),
            deadline,
            first_seen: 0,
            waker: None,
            is_detached: false,
            is_abandoned: false,
            is_listed_as_stalled: false,
        });
        self.pending += 1;
        if mode.is_send() {
            *self.sends.entry(context).or_default() += 1;
        }
        id
    }

    /// For an id that a peer gave.
    pub(super) fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots.get_mut(id.0 as usize)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (RequestId, &mut Request)> {
        self.slots.iter_mut().map(|(index, request)| (RequestId(index as u32), request))
    }

    /// The waiting requests that `is_wanted` accepts. It takes time for every slot.
    pub(super) fn select(&mut self, is_wanted: impl Fn(&Request) -> bool) -> Vec<RequestId> {
        if self.pending == 0 {
            return Vec::new();
        }
        let wanted =
            self.iter_mut().filter(|(_, request)| request.is_waiting() && is_wanted(request));
        wanted.map(|(id, _)| id).collect()
    }

    /// How many slots a pass over the table visits, at most.
    pub(super) fn capacity(&self) -> usize {
        self.slots.capacity()
    }

    /// Gives back the memory of a burst that is over.
    pub(super) fn trim(&mut self) {
        if self.slots.is_empty() && self.slots.capacity() > 1 << 14 {
            self.slots = Slab::new();
        }
    }

    #[inline]
    pub(super) fn succeed(&mut self, id: RequestId) {
        self.end(id, State::Succeeded);
    }

    /// With no `kind`, the request fails as its communicator has.
    pub(super) fn fail(&mut self, id: RequestId, kind: Option<ErrorKind>) {
        self.errors.extend(kind.map(|kind| (id, kind)));
        self.scopes.on_failed(self[id].scope);
        self.end(id, State::Failed);
    }

    /// The caller has removed the request from every queue.
    pub(super) fn interrupt(&mut self, id: RequestId, why: Interruption) {
        self[id].state = State::Interrupted;
        self.notices.push(Notice::Interrupted { request: self[id].summary(id), why, since: None });
        activity::mark_wakeup();
    }

    #[inline]
    fn end(&mut self, id: RequestId, state: State) {
        let request = &mut self.slots[id.0 as usize];
        request.state = state;
        request.buffer.validate();
        self.pending -= 1;
        activity::mark_wakeup();
        let (scope, is_detached) = (request.scope, request.is_detached);
        let has_extras =
            request.waker.is_some() || request.has_deadline() || request.is_listed_as_stalled;
        if has_extras || request.mode.is_send() {
            self.end_extras(id);
        }
        if is_detached {
            self.forget(id);
            if !self.owners.is_empty()
                && let Some(owner) = self.owners.remove(&id)
            {
                return self.notices.push(Notice::Release { owner, scope });
            }
        }
        self.scopes.leave(scope);
    }

    fn end_extras(&mut self, id: RequestId) {
        let request = &mut self.slots[id.0 as usize];
        if request.mode.is_send()
            && let Some(sends) = self.sends.get_mut(&request.context)
        {
            *sends -= 1;
            if *sends == 0 {
                self.sends.remove(&request.context);
            }
        }
        self.notices.extend(request.waker.take().map(Notice::Wake));
        if request.has_deadline() {
            self.deadlines.remove(&(request.deadline, id));
        }
        if request.is_listed_as_stalled {
            lock(&self.stalled).retain(|(other, ..)| *other != id);
        }
    }

    /// Removes a request that is over.
    #[inline(always)]
    pub(super) fn take(&mut self, id: RequestId) -> Result<Request, Box<Failure>> {
        let request = self.slots.remove(id.0 as usize);
        if request.state == State::Succeeded {
            return Ok(request);
        }
        Err(Box::new(Failure { kind: self.errors.remove(&id), request: request.summary(id) }))
    }

    /// Removes a request that is over, and whose outcome nobody will take.
    #[inline]
    pub(super) fn forget(&mut self, id: RequestId) {
        let Request { scope, is_abandoned, .. } = self[id];
        if let Err(failure) = self.take(id)
            && !is_abandoned
        {
            let is_scoped = self.scopes.report(scope, &failure);
            self.notices.push(Notice::Unclaimed { failure: *failure, is_scoped });
        }
    }

    /// Lets a request that is not over go on without its handle. `owner` keeps its buffer alive.
    #[inline]
    pub(super) fn detach(&mut self, id: RequestId, owner: Option<Box<dyn Send>>) {
        self[id].is_detached = true;
        if let Some(owner) = owner {
            self.owners.insert(id, owner);
        }
    }

    #[cold]
    fn add_deadline(&mut self, id: RequestId, timeout: Duration) -> u64 {
        let deadline = (self.epoch.elapsed() + timeout).as_nanos() as u64 + 1;
        if self.deadlines.first_key_value().is_none_or(|((earliest, _), _)| deadline < *earliest) {
            // A thread that is asleep has set its alarm for a later time.
            activity::mark_wakeup();
        }
        self.deadlines.insert((deadline, id), timeout);
        deadline
    }

    /// A waiting request whose deadline has passed, with its timeout. Each is given once. If there is
    /// none, this thread will not sleep past the next deadline.
    pub(super) fn next_expired(&mut self, now: Instant) -> Option<(RequestId, Duration)> {
        loop {
            let entry = self.deadlines.first_entry()?;
            let (deadline, id) = (self.epoch + Duration::from_nanos(entry.key().0), entry.key().1);
            if deadline > now {
                activity::wake_by(deadline);
                return None;
            }
            let timeout = entry.remove();
            if self[id].is_waiting() {
                return Some((id, timeout));
            }
        }
    }
}

impl std::ops::Index<RequestId> for Requests {
    type Output = Request;

    #[inline]
    fn index(&self, id: RequestId) -> &Request {
        &self.slots[id.0 as usize]
    }
}

impl std::ops::IndexMut<RequestId> for Requests {
    #[inline]
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.slots[id.0 as usize]
    }
}
