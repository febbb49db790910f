//! A communicator's sends, receives and probes. Unlike collectives they take no number and wait in no
//! queue: each checks its rank and is posted to the links, blocking or not.

use std::time::Duration;

use super::CommState;
use crate::link::{
    Claim, Closing, Delivery, Envelope, Failure, Key, Links, MAX_WAITING_SENDS, MessageBuf, Mode,
    Outcome, Post, RequestId, Route, ScopeId, TooManySends,
};
use crate::progress::until;
use crate::types::{Call, ElementType, Error, ErrorKind, Kind, NULL_PEER, RecvSpec, Result, Site};

/// A send, a receive or a probe, as the user made it.
pub(crate) struct MessageCall<'a> {
    pub kind: Kind,
    pub site: Site,
    pub mode: Mode,
    /// `None` is a wildcard.
    pub peer: Option<usize>,
    pub tag: Option<u32>,
    pub element: ElementType,
    pub buffer: MessageBuf,
    pub timeout: Option<Duration>,
    pub scope: Option<&'a ScopeId>,
}

impl MessageCall<'_> {
    #[inline]
    fn call(&self) -> Call {
        Call::unnumbered(self.kind, self.site)
    }
}

impl CommState {
    /// Also fails if the communicator has.
    #[inline]
    pub(crate) fn check_rank(&self, peer: Option<usize>, call: &Call) -> Result<()> {
        let (peer, size) = (peer.unwrap_or(0), self.group.size());
        if (peer < size || peer == NULL_PEER) && self.failure().is_none() {
            return Ok(());
        }
        let reason = format!("there is no rank {peer} in a communicator of {size}");
        Err(self.refusal(ErrorKind::InvalidArgument(reason), *call))
    }

    /// Every message call begins with this. It gives `None` for the null peer.
    #[inline(always)]
    fn begin<'a>(&'a self, message: MessageCall<'a>) -> Result<Option<Post<'a>>> {
        self.process.inject_fault();
        self.check_rank(message.peer, &message.call())?;
        if let Some(ring) = self.process.protocol.bare_messages() {
            return Err(self.refusal(ring.refuse("a message of unknown length"), message.call()));
        }
        let MessageCall { kind, site, mode, peer, tag, element, buffer, timeout, scope } = message;
        let (context, key, element) = (self.group.context, Key::new(peer, tag), element.encode());
        let peer = match peer {
            Some(NULL_PEER) => return Ok(None),
            peer => peer.map(|rank| &self.group.members[rank]),
        };
        Ok(Some(Post { context, mode, peer, key, element, buffer, kind, site, timeout, scope }))
    }

    #[inline(always)]
    fn send_on(
        &self,
        links: &mut Links,
        post: Post<'_>,
        will_wait: bool,
    ) -> Result<Option<RequestId>, TooManySends> {
        let peer = post.peer.unwrap_or(&self.process.me);
        links.send(peer, Route::of(&self.group), post, will_wait)
    }

    /// Posts a send. Gives `None` if it is complete already.
    #[inline(always)]
    pub(crate) fn start_send(
        &self,
        message: MessageCall<'_>,
        will_wait: bool,
    ) -> Result<Option<RequestId>> {
        let (call, dest) = (message.call(), message.peer);
        let Some(post) = self.begin(message)? else { return Ok(None) };
        let posted = self.process.with_links(|links| self.send_on(links, post, will_wait));
        posted.map_err(|TooManySends| self.too_many_sends(dest, call))
    }

    /// Posts a receive, of the claimed message if there is one. Gives `None` for the null peer.
    #[inline(always)]
    pub(crate) fn start_recv(
        &self,
        message: MessageCall<'_>,
        claim: Option<Claim>,
    ) -> Result<Option<RequestId>> {
        Ok(self
            .begin(message)?
            .map(|post| self.process.with_links(|links| links.receive(post, claim))))
    }

    #[inline(always)]
    pub(crate) fn send(&self, message: MessageCall<'_>) -> Result<()> {
        let request = self.start_send(message, true)?;
        self.process.progress.after_poll(false);
        request.map_or(Ok(()), |request| self.wait_for(request).map(drop))
    }

    /// Receives or probes. Gives `None` for the null peer.
    #[inline(always)]
    pub(crate) fn recv(
        &self,
        message: MessageCall<'_>,
        claim: Option<Claim>,
    ) -> Result<Option<Delivery>> {
        let Some(post) = self.begin(message)? else { return Ok(None) };
        let polled = self.process.with_links(|links| {
            let request = links.receive(post, claim);
            links.poll(request).ok_or(request)
        });
        self.finish(polled).map(Some)
    }

    /// Gives `None` if the source is the null peer.
    #[inline(always)]
    pub(crate) fn send_recv(
        &self,
        send: MessageCall<'_>,
        receive: MessageCall<'_>,
    ) -> Result<Option<Delivery>> {
        // Both are checked first, so that a bad source does not leave the message sent.
        let (call, dest) = (send.call(), send.peer);
        let (send, receive) = (self.begin(send)?, self.begin(receive)?);
        let (send, receive) = self
            .process
            .with_links(|links| {
                let send = send.map_or(Ok(None), |post| self.send_on(links, post, true))?;
                let receive = receive.map(|post| links.receive(post, None));
                let poll =
                    |request| send.is_none().then(|| links.poll(request)).flatten().ok_or(request);
                Ok((send, receive.map(poll)))
            })
            .map_err(|TooManySends| self.too_many_sends(dest, call))?;
        if let Some(send) = send {
            let guard =
                receive.as_ref().and_then(|it| it.as_ref().err()).map(|&id| Blocked(self, id));
            // If the send fails, dropping the guard takes the receive back.
            self.wait_for(send)?;
            std::mem::forget(guard);
        }
        receive.map(|polled| self.finish(polled)).transpose()
    }

    /// Describes a message that has arrived, if there is one. `source` is not the null peer.
    #[inline]
    pub(crate) fn try_probe(
        &self,
        RecvSpec { source, tag }: RecvSpec,
        call: Call,
    ) -> Result<Option<Envelope>> {
        self.process.inject_fault();
        self.check_rank(source, &call)?;
        if let Some(ring) = self.process.protocol.bare_messages() {
            return Err(self.refusal(ring.refuse("a message of unknown length"), call));
        }
        let (peer, key) = (source.map(|rank| &self.group.members[rank]), Key::new(source, tag));
        let found = self.process.with_links(|links| links.try_probe(self.group.context, peer, key));
        self.process.progress.after_poll(found.is_none());
        Ok(found)
    }

    /// Claims a message that has arrived, if there is one.
    pub(crate) fn try_claim(&self, message: MessageCall<'_>) -> Result<Option<Delivery>> {
        let Some(post) = self.begin(message)? else { return Ok(None) };
        let outcome = self.process.with_links(|links| {
            links.try_probe(post.context, post.peer, post.key)?;
            let request = links.receive(post, None);
            Some(links.poll(request).ok_or(request))
        });
        self.process.progress.after_poll(outcome.is_none());
        outcome.map(|polled| self.finish(polled)).transpose()
    }

    /// Ends a blocking call, whose first poll gave an outcome or left a request.
    #[inline(always)]
    fn finish(&self, polled: Result<Outcome, RequestId>) -> Result<Delivery> {
        match polled {
            Ok(outcome) => {
                self.process.progress.after_poll(false);
                outcome.map_err(|failure| self.request_error(*failure))
            }
            Err(request) => self.wait_for(request),
        }
    }

    /// Waits for a request that has no handle, and removes it.
    #[inline(never)]
    pub(crate) fn wait_for(&self, request: RequestId) -> Result<Delivery> {
        let (guard, mut has_logged) = (Blocked(self, request), false);
        let outcome = self.block_on(until(|| {
            let polled = self
                .process
                .with_links(|it| it.poll(request).ok_or_else(|| it.has_stalled(request)));
            if matches!(polled, Err(true)) && !std::mem::replace(&mut has_logged, true) {
                tracing::trace!(rank = self.group.rank, "waiting for a message");
            }
            polled.ok()
        }));
        std::mem::forget(guard);
        outcome.map_err(|failure| self.request_error(*failure))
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
    fn too_many_sends(&self, dest: Option<usize>, call: Call) -> Error {
        let reason = format!(
            "{MAX_WAITING_SENDS} sends to {} are waiting for their receives, which is the limit on one \
             communicator; wait for some of them first",
            self.group.peer(dest.unwrap_or(0))
        );
        self.refusal(ErrorKind::InvalidArgument(reason), call)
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
