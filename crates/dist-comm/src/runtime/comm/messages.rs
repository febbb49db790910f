//! A communicator's sends, receives and probes. Unlike collectives they take no number and wait in no
//! queue: each checks its rank and is posted to the links, blocking or not.
//!
//! A call is passed by reference, and what it receives is written to the caller's [`Delivery`]. Moving
//! either would cost as much as matching the message does.

use super::CommState;
use crate::link::{
    Claim, Closing, Delivery, Envelope, Failure, Links, MAX_WAITING_SENDS, Outcome, Post,
    RequestId, Route, TooManySends,
};
use crate::runtime::Awaited;
use crate::types::{Call, Error, ErrorKind, NULL_PEER, Result, Status};

impl CommState {
    /// Also fails if the communicator has.
    pub(crate) fn check_rank(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        let (peer, size) = (peer.unwrap_or(0), self.group.size());
        if (peer < size || peer == NULL_PEER) && self.failure().is_none() {
            return Ok(());
        }
        let reason = format!("there is no rank {peer} in a communicator of {size}");
        Err(self.refusal(ErrorKind::InvalidArgument(reason), *call))
    }

    /// Every message call begins with this. It gives false for the null peer.
    #[inline(always)]
    fn begin(&self, post: &Post<'_>) -> Result<bool> {
        self.process.inject_fault();
        let is_plain = (post.peer.is_some() || post.rank.is_none())
            && self.failure().is_none()
            && self.process.protocol.bare_messages().is_none();
        if is_plain { Ok(true) } else { self.begin_unusual(post) }
    }

    #[cold]
    fn begin_unusual(&self, post: &Post<'_>) -> Result<bool> {
        self.check_rank(post.rank, &post.call())?;
        match self.process.protocol.bare_messages() {
            Some(ring) => {
                Err(self.refusal(ring.refuse("a message of unknown length"), post.call()))
            }
            None => Ok(false),
        }
    }

    #[inline(always)]
    fn send_on(
        &self,
        links: &mut Links,
        post: &Post<'_>,
        will_wait: bool,
    ) -> Result<Option<RequestId>, TooManySends> {
        links.remember(post, self.process.history.stamp());
        links.send(post.peer.unwrap_or(&self.process.me), Route::of(&self.group), post, will_wait)
    }

    #[inline(always)]
    fn receive_on(&self, links: &mut Links, post: &Post<'_>, claim: Option<&Claim>) -> RequestId {
        links.remember(post, self.process.history.stamp());
        links.receive(post, claim)
    }

    /// Posts a send. Gives `None` if it is complete already.
    pub(crate) fn start_send(&self, post: &Post<'_>, will_wait: bool) -> Result<Option<RequestId>> {
        if !self.begin(post)? {
            return Ok(None);
        }
        let posted = self.process.with_links(|links| self.send_on(links, post, will_wait));
        posted.map_err(|TooManySends| self.too_many_sends(post))
    }

    /// Posts a receive, of the claimed message if there is one, and releases the `dropped` request. Gives
    /// `None` for the null peer, and does neither.
    pub(crate) fn start_recv(
        &self,
        post: &Post<'_>,
        claim: Option<&Claim>,
        dropped: Option<RequestId>,
    ) -> Result<Option<RequestId>> {
        if !self.begin(post)? {
            return Ok(None);
        }
        Ok(Some(self.process.with_links(|links| {
            dropped.inspect(|&dropped| links.release(dropped, false, || None));
            self.receive_on(links, post, claim)
        })))
    }

    #[inline]
    pub(crate) fn send(&self, post: &Post<'_>) -> Result<()> {
        let request = self.start_send(post, true)?;
        self.process.progress.after_poll(false);
        request.map_or(Ok(()), |request| self.wait_for(request, None, &mut Delivery::none(None)))
    }

    /// Receives or probes. The null peer delivers nothing.
    pub(crate) fn recv(
        &self,
        post: &Post<'_>,
        claim: Option<&Claim>,
        into: &mut Delivery,
    ) -> Result<()> {
        if !self.begin(post)? {
            return Ok(());
        }
        let (request, outcome) = self.process.with_links(|links| {
            let request = self.receive_on(links, post, claim);
            (request, links.poll(request, into))
        });
        self.finish(request, outcome, into)
    }

    pub(crate) fn send_recv(
        &self,
        send: &Post<'_>,
        receive: &Post<'_>,
        into: &mut Delivery,
    ) -> Result<()> {
        // Both are checked first, so that a bad source does not leave the message sent.
        let (has_dest, has_source) = (self.begin(send)?, self.begin(receive)?);
        let mut outcome = None;
        let posted = self.process.with_links(|links| {
            let sending = if has_dest { self.send_on(links, send, true)? } else { None };
            let receiving = has_source.then(|| self.receive_on(links, receive, None));
            outcome = receiving.filter(|_| sending.is_none()).and_then(|it| links.poll(it, into));
            Ok((sending, receiving))
        });
        let (sending, receiving) = posted.map_err(|TooManySends| self.too_many_sends(send))?;
        if let Some(sending) = sending {
            // If the send fails, dropping the guard takes the receive back.
            let guard = receiving.map(|request| Blocked(self, request));
            self.wait_for(sending, receiving, &mut Delivery::none(None))?;
            std::mem::forget(guard);
        }
        receiving.map_or(Ok(()), |request| self.finish(request, outcome, into))
    }

    /// Describes a message that has arrived, if there is one.
    pub(crate) fn try_probe(&self, post: &Post<'_>) -> Result<Option<Status>> {
        if !self.begin(post)? {
            return Ok(Some(Status::of_null_peer(post.key.tag())));
        }
        let found = self.process.with_links(|links| links.try_probe(post));
        self.process.progress.after_poll(found.is_none());
        Ok(found.as_ref().map(Envelope::status))
    }

    /// Claims a message that has arrived. Returns whether there was one, as there is from the null peer.
    pub(crate) fn try_claim(&self, post: &Post<'_>, into: &mut Delivery) -> Result<bool> {
        if !self.begin(post)? {
            return Ok(true);
        }
        let polled = self.process.with_links(|links| {
            let request = links.try_probe(post).map(|_| self.receive_on(links, post, None))?;
            Some((request, links.poll(request, into)))
        });
        self.process.progress.after_poll(polled.is_none());
        polled.map_or(Ok(false), |(request, outcome)| {
            self.finish(request, outcome, into).map(|()| true)
        })
    }

    /// Ends a blocking call, whose first poll may have given its outcome.
    #[inline(always)]
    fn finish(
        &self,
        request: RequestId,
        outcome: Option<Outcome>,
        into: &mut Delivery,
    ) -> Result<()> {
        let Some(outcome) = outcome else { return self.wait_for(request, None, into) };
        self.process.progress.after_poll(false);
        outcome.map_err(|failure| self.request_error(*failure))
    }

    /// Waits for a request that has no handle, and removes it. The request `beside` it advances too.
    #[inline(never)]
    fn wait_for(
        &self,
        request: RequestId,
        beside: Option<RequestId>,
        into: &mut Delivery,
    ) -> Result<()> {
        let guard = Blocked(self, request);
        let outcome = self.process.wait_for(
            || Awaited::request(request),
            || {
                self.process.with_links(|links| {
                    beside.map(|other| links.advance(other));
                    links.poll(request, into)
                })
            },
        );
        std::mem::forget(guard);
        outcome.map_err(|failure| self.request_error(*failure))
    }

    /// Waits for a request that has a handle, and removes it. If this unwinds, the request is still there.
    pub(crate) fn wait_for_posted(&self, request: RequestId, into: &mut Delivery) -> Outcome {
        let mut poll = || self.process.with_links(|links| links.poll(request, into));
        let outcome =
            poll().unwrap_or_else(|| self.process.wait_for(|| Awaited::request(request), poll));
        self.process.progress.after_poll(false);
        outcome
    }

    #[cold]
    pub(crate) fn request_error(&self, Failure { kind, request }: Failure) -> Error {
        match kind {
            // A receive that ran out of its own time says nothing against its peer.
            Some(kind @ ErrorKind::Timeout { .. }) => self.describe(kind, Some(request.call)),
            kind => {
                let kind = kind.or_else(|| self.failure().cloned());
                self.error(kind.unwrap_or(ErrorKind::Closed), Some(request.call))
            }
        }
    }

    #[cold]
    fn too_many_sends(&self, post: &Post<'_>) -> Error {
        let reason = format!(
            "{MAX_WAITING_SENDS} sends to {} are waiting for their receives, which is the limit on one \
             communicator; wait for some of them first",
            self.group.peer(post.rank.unwrap_or(0))
        );
        self.refusal(ErrorKind::InvalidArgument(reason), post.call())
    }
}

/// Takes a blocking call's buffer back from the links, if the call ends before its request has.
struct Blocked<'a>(&'a CommState, RequestId);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        let Self(comm, request) = *self;
        // A receive can be withdrawn, but only closing the communicator ends a send.
        if std::thread::panicking() {
            comm.fail_by_panic();
            comm.process.with_links(|links| links.close(comm.group.context, Closing::AfterFailure));
        }
        comm.process.with_links(|links| links.release(request, false, || None));
    }
}
