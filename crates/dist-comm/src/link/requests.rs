//! The table of sends and receives that are under way, or whose outcome nobody has taken yet.
//!
//! A request is a slot here, and nothing polls it: the frame that completes it finds it by its id. What
//! must follow but cannot be done under the links' lock, such as running the user's code, is left as a
//! [`Notice`] for the runtime.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::request::{Request, State};
use super::scopes::Scopes;
use super::{
    Claim, Delivery, Envelope, Failure, Interruption, MessageBuf, Mode, Outcome, Post, RequestId,
    Summary,
};
use crate::progress::activity;
use crate::types::{ContextId, ErrorKind, Member, Site};
use crate::util::{IdMap, SmallMap};

/// Work that the links leave to the runtime.
pub(crate) enum Notice {
    Wake(Waker),
    /// Call `Links::fail` once the error is known. `since` is for the runtime's use.
    Interrupted {
        request: Summary,
        why: Interruption,
        since: Option<Duration>,
    },
    /// A request has outlasted a limit that fails its communicator: the job's, or a send's own.
    TimedOut(Summary, Duration),
    /// A detached request has failed. Call `Links::on_reported` afterwards.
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

pub(super) struct Requests {
    /// A request is written in its slot and read there, and never moved.
    slots: Vec<Request>,
    vacant: Vec<RequestId>,
    /// How many are not over.
    pub pending: usize,
    /// How many of those are sends, for each communicator that has any.
    pub sends: SmallMap<ContextId, usize>,
    pub scopes: Scopes,
    pub notices: Vec<Notice>,
    /// What owned the buffers of detached requests that have ended, each with its scope.
    pub released: Vec<(Box<dyn Send>, u32)>,
    /// How many [`Notice::Unclaimed`] the runtime has yet to finish with.
    pub unreported: usize,
    /// How many have a waker.
    pub awaited: usize,
    // What few requests have is kept beside the slots, so that the rest stay small.
    errors: IdMap<RequestId, ErrorKind>,
    owners: IdMap<RequestId, Box<dyn Send>>,
    /// Each deadline, with the timeout that it came from.
    deadlines: BTreeMap<(u64, RequestId), Duration>,
    epoch: Instant,
}

impl Requests {
    pub(super) fn new() -> Self {
        let (slots, vacant, pending, sends, scopes, notices, released, unreported) =
            Default::default();
        let ((errors, owners, deadlines), epoch) = (Default::default(), Instant::now());
        Self {
            slots,
            vacant,
            pending,
            sends,
            scopes,
            notices,
            released,
            unreported,
            awaited: 0,
            errors,
            owners,
            deadlines,
            epoch,
        }
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, post: &Post<'_>, state: State, order: u64) -> RequestId {
        let id = self.vacant.pop().unwrap_or_else(|| self.grow(post.site));
        let deadline = post.timeout.map_or(0, |timeout| self.add_deadline(id, timeout));
        let peer = post.peer.map(|peer| peer.id);
        let scope = post.scope.map_or(0, |scope| self.scopes.enter(scope, peer));
        // A vacant slot has no waker, and its buffer owns nothing.
        let slot = &mut self.slots[id.0 as usize];
        (slot.context, slot.state, slot.mode) = (post.context, state, post.mode);
        (slot.peer, slot.key, slot.element) = (peer.unwrap_or_default(), post.key, post.element);
        (slot.order, slot.kind, slot.site) = (order, post.kind, post.site);
        (slot.scope, slot.deadline, slot.first_seen, slot.wait) = (scope, deadline, 0, 0);
        (slot.is_detached, slot.is_abandoned) = (false, false);
        slot.buffer.point_to(&post.buffer);
        self.pending += 1;
        if post.mode.is_send() {
            *self.sends.get_or_insert(post.context, || 0) += 1;
        }
        id
    }

    #[cold]
    fn grow(&mut self, site: Site) -> RequestId {
        self.slots.push(Request::vacant(site));
        RequestId(self.slots.len() as u32 - 1)
    }

    /// For an id that a peer gave.
    pub(super) fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots.get_mut(id.0 as usize)
    }

    /// Every slot, vacant ones too.
    pub(super) fn iter(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        (0..).map(RequestId).zip(&self.slots)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (RequestId, &mut Request)> {
        let all = (0..).map(RequestId).zip(&mut self.slots);
        all.filter(|(_, request)| request.state != State::Vacant)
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
        self.slots.len()
    }

    /// Gives back the memory of a burst that is over.
    pub(super) fn trim(&mut self) {
        if self.vacant.len() == self.slots.len() && self.slots.len() > 1 << 14 {
            (self.slots, self.vacant) = Default::default();
        }
    }

    #[inline(always)]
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
        self[id].buffer.validate();
        self.notices.push(Notice::Interrupted { request: self[id].summary(id), why, since: None });
        activity::mark_wakeup();
    }

    #[inline(always)]
    fn end(&mut self, id: RequestId, state: State) {
        let request = &mut self.slots[id.0 as usize];
        // An interrupted request has let go of its buffer, which may have been freed since.
        if std::mem::replace(&mut request.state, state) != State::Interrupted {
            request.buffer.validate();
        }
        self.pending -= 1;
        activity::mark_wakeup();
        let (scope, is_detached) = (request.scope, request.is_detached);
        if request.waker.is_some() || request.has_deadline() || request.mode.is_send() {
            self.end_extras(id);
        }
        if is_detached {
            self.forget(id);
            if !self.owners.is_empty()
                && let Some(owner) = self.owners.remove(&id)
            {
                return self.released.push((owner, scope));
            }
        }
        self.scopes.leave(scope);
    }

    #[inline(never)]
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
        self.awaited -= usize::from(request.waker.is_some());
        self.notices.extend(request.waker.take().map(Notice::Wake));
        if request.has_deadline() {
            self.deadlines.remove(&(request.deadline, id));
        }
    }

    /// Removes a request that is over.
    #[inline(always)]
    pub(super) fn take(&mut self, id: RequestId, into: &mut Delivery) -> Outcome {
        let request = &mut self.slots[id.0 as usize];
        if request.state != State::Succeeded {
            return Err(self.take_failure(id));
        }
        into.status = request.envelope().status();
        if request.buffer.is_allocated() {
            into.buffer = Some(std::mem::replace(&mut request.buffer, MessageBuf::NONE));
        } else if request.mode == Mode::MatchedProbe {
            into.claim = Some(Claim { message: request.message, order: request.order });
        }
        self.vacate(id);
        Ok(())
    }

    #[cold]
    fn take_failure(&mut self, id: RequestId) -> Box<Failure> {
        self.scopes.on_failure_taken(self[id].scope);
        let failure = Failure { kind: self.errors.remove(&id), request: self[id].summary(id) };
        self.vacate(id);
        Box::new(failure)
    }

    #[inline(always)]
    fn vacate(&mut self, id: RequestId) {
        let request = &mut self.slots[id.0 as usize];
        request.state = State::Vacant;
        if request.buffer.is_allocated() {
            request.buffer = MessageBuf::NONE;
        }
        self.vacant.push(id);
    }

    /// Removes a request that is over, and whose outcome nobody will take.
    #[inline(always)]
    pub(super) fn forget(&mut self, id: RequestId) {
        if self[id].state == State::Succeeded { self.vacate(id) } else { self.forget_failure(id) }
    }

    #[cold]
    fn forget_failure(&mut self, id: RequestId) {
        let Request { scope, is_abandoned, .. } = self[id];
        let failure = *self.take_failure(id);
        let is_scoped = !is_abandoned && self.scopes.report(scope, &failure);
        // A request that failed as its communicator had brings no news.
        if !is_abandoned && failure.kind.is_some() {
            self.unreported += 1;
            self.notices.push(Notice::Unclaimed { failure, is_scoped });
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

    /// Whether any receive or probe is under way.
    pub(super) fn has_receives(&self) -> bool {
        self.pending > self.sends.values().sum()
    }

    pub(super) fn has_deadlines(&self) -> bool {
        !self.deadlines.is_empty()
    }

    pub(super) fn remove_deadline(&mut self, id: RequestId) {
        let deadline = std::mem::take(&mut self[id].deadline);
        self.deadlines.remove(&(deadline, id));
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
