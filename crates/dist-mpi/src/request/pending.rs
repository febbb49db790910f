//! A call under way, with its types and lifetimes erased.
//!
//! Invariant: distworld has let go of the call's buffers by the time that this is dropped.

use std::time::{Duration, Instant};

use distworld::{AnyRequest, ErrorKind, Request};

use crate::check;
use crate::handle::Handle;
use crate::point_to_point::Status;
use crate::wire::Bytes;

type Buffer = Bytes<'static>;

/// A program that polls a receive for so long after its source has left is warned, once.
const WARN_AFTER: Duration = Duration::from_secs(20);

pub(crate) enum Call {
    Send(Request<Buffer>),
    /// With the rank in distworld's communicator that MPI calls source 0.
    Receive(Request<(Buffer, distworld::Status)>, u32),
    Barrier(Request<()>),
    InPlace(Request<Buffer>),
    OutOfPlace(Request<(Buffer, Buffer)>),
    Over(Status),
    /// A receive whose source has left, and when to warn of that. A correct program may still poll it and
    /// cancel it, so only a wait that nothing else can end fails.
    Unmatched(distworld::Error, Option<Instant>),
}

pub(crate) struct Pending(Call);

impl Pending {
    #[inline]
    pub(crate) fn new(call: Call) -> Self {
        Self(call)
    }

    #[inline]
    fn take(&mut self) -> Call {
        std::mem::replace(&mut self.0, Call::Over(Status::EMPTY))
    }

    #[inline]
    #[track_caller]
    pub(crate) fn test(&mut self) -> bool {
        match &mut self.0 {
            Call::Send(request) | Call::InPlace(request) => request.test(),
            Call::Receive(request, _) => request.test() && self.has_message(),
            Call::Barrier(request) => request.test(),
            Call::OutOfPlace(request) => request.test(),
            Call::Over(_) => true,
            Call::Unmatched(error, warn_at) => {
                if warn_at.take_if(|at| *at < Instant::now()).is_some() {
                    eprintln!("distworld: a receive is still being polled, but {error}");
                }
                false
            }
        }
    }

    /// Ends a receive that distworld is done with.
    #[inline]
    #[track_caller]
    fn has_message(&mut self) -> bool {
        self.0 = match self.finish() {
            Err(error) if matches!(error.kind(), ErrorKind::PeerLeft { .. }) => {
                Call::Unmatched(error, Some(Instant::now() + WARN_AFTER))
            }
            result => Call::Over(check(result)),
        };
        matches!(self.0, Call::Over(_))
    }

    #[inline]
    #[track_caller]
    pub(crate) fn wait(&mut self) -> Status {
        check(self.finish())
    }

    #[inline]
    fn finish(&mut self) -> distworld::Result<Status> {
        match self.take() {
            Call::Over(status) => return Ok(status),
            Call::Unmatched(error, _) => return Err(error),
            Call::Receive(request, first) => return Ok(received(request.wait()?, first)),
            Call::Send(request) => drop(request.wait()?),
            Call::Barrier(request) => request.wait()?,
            Call::InPlace(request) => request.wait()?.deliver_all(),
            Call::OutOfPlace(request) => request.wait()?.1.deliver_all(),
        }
        Ok(Status::EMPTY)
    }

    /// Takes back a receive that has no message yet. Any other call goes on.
    pub(crate) fn cancel(&mut self) -> distworld::Result<()> {
        self.0 = match self.take() {
            Call::Receive(request, first) => {
                Call::Over(request.cancel()?.map_or(Status::EMPTY, |it| received(it, first)))
            }
            Call::Unmatched(..) => Call::Over(Status::EMPTY),
            other => other,
        };
        Ok(())
    }

    /// `None` if distworld is done with it.
    fn request(&self) -> Option<&dyn AnyRequest> {
        match &self.0 {
            Call::Send(request) | Call::InPlace(request) => Some(request),
            Call::Receive(request, _) => Some(request),
            Call::Barrier(request) => Some(request),
            Call::OutOfPlace(request) => Some(request),
            Call::Over(_) | Call::Unmatched(..) => None,
        }
    }

    #[cold]
    fn abandon(&mut self) {
        if !std::thread::panicking() {
            check(self.finish());
        } else if self.cancel().is_ok() {
            // The buffers are about to be freed, and no peer may ever take part.
            if !self.test() {
                Handle::revoke_all("it panicked while it had a request");
            }
            _ = self.finish();
        }
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.0, Call::Over(_)) {
            self.abandon();
        }
    }
}

#[inline]
fn received((buffer, status): (Buffer, distworld::Status), first: u32) -> Status {
    buffer.deliver(status.bytes);
    Status::new(status, first as usize)
}

/// The indices of the calls that are over. If it `may_wait`, there is one unless there are no calls.
#[track_caller]
pub(super) fn over<'a>(
    calls: impl Iterator<Item = Option<&'a mut Pending>>,
    may_wait: bool,
) -> Vec<usize> {
    let mut calls = Vec::from_iter(calls);
    let (mut found, mut unmatched) = (Vec::new(), None);
    loop {
        let requests = Vec::from_iter(calls.iter_mut().enumerate().map(|(index, call)| {
            let call = call.as_mut()?;
            match call.request().is_none().then(|| call.test()) {
                Some(true) => found.push(index),
                Some(false) => unmatched = Some(index),
                None => {}
            }
            call.request()
        }));
        if !found.is_empty() {
            return found;
        }
        let ended = distworld::wait_some(&requests, 1, (!may_wait).then_some(Duration::ZERO));
        if ended.is_empty() {
            // Waiting for that one reports its error.
            return Vec::from_iter(unmatched.filter(|_| may_wait));
        }
        for index in ended {
            if let Some(call) = &mut calls[index]
                && call.test()
            {
                found.push(index);
            }
        }
        if !found.is_empty() || !may_wait {
            return found;
        }
    }
}
