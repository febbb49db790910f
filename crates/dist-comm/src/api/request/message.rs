//! The handle of a send or a receive that is posted to the links.
//!
//! The handle keeps the user's buffer, and the links point into that buffer's elements. Handles move, so
//! a buffer that has its elements inside itself, as an array does, is boxed first. If the handle is
//! dropped while the links still need the elements, the buffer passes to the links. If it is leaked, so
//! is the buffer.

use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::task::Waker;

use super::{Request, State, dropped};
use crate::api::communicator::Handle;
use crate::api::nonblocking::Nonblocking;
use crate::link::{Delivery, Links, MessageBuf, RequestId};
use crate::types::Result;

pub(super) struct PostedMessage<T> {
    pub handle: ManuallyDrop<Arc<Handle>>,
    pub id: RequestId,
    /// For `dropped`: the number of a receive's scope, or 0.
    scope: u16,
    is_boxed: bool,
    place: Place<T>,
    /// Adds what was delivered to the request's value.
    finish: fn(&mut T, &mut Delivery),
}

/// Moving a `Box` or a `&mut` asserts that nothing else points to its target. Moving this does not.
union Place<T> {
    inline: ManuallyDrop<MaybeUninit<T>>,
    boxed: *mut T,
}

/// The value of a request, with the buffer in it.
pub(super) struct Held<T> {
    is_boxed: bool,
    place: Place<T>,
}

// SAFETY: it owns a `T`, inline or boxed.
unsafe impl<T: Send> Send for Place<T> {}

impl<T> Held<T> {
    #[inline]
    fn new(value: T) -> Self {
        Self {
            is_boxed: false,
            place: Place { inline: ManuallyDrop::new(MaybeUninit::new(value)) },
        }
    }

    /// # Safety
    /// The links must not be using the buffer.
    #[inline]
    unsafe fn get(&mut self) -> &mut T {
        // SAFETY: `is_boxed` says which field holds the value.
        unsafe {
            if self.is_boxed {
                &mut *self.place.boxed
            } else {
                (*self.place.inline).assume_init_mut()
            }
        }
    }

    /// # Safety
    /// The links must not be using the buffer, and `self` must not be used or dropped afterwards.
    #[inline]
    unsafe fn take(&mut self) -> T {
        // SAFETY: as in `get`, and the pointer came from a `Box`.
        unsafe {
            if self.is_boxed {
                *Box::from_raw(self.place.boxed)
            } else {
                self.place.inline.assume_init_read()
            }
        }
    }

    /// # Safety
    /// The links must not be using the buffer.
    #[inline]
    unsafe fn into_inner(self) -> T {
        // SAFETY: the caller's promise, and `self` is never dropped.
        unsafe { ManuallyDrop::new(self).take() }
    }

    /// Calls `lend` on the value, in such a way that moving `self` does not move what it has lent.
    #[inline(always)]
    fn lend(&mut self, lend: impl Fn(&mut T) -> MessageBuf) -> MessageBuf {
        let start = std::ptr::from_ref(&self.place).addr();
        // SAFETY: nothing has been posted yet.
        let buffer = lend(unsafe { self.get() });
        if !buffer.overlaps(start..start + size_of::<T>()) {
            return buffer;
        }
        // SAFETY: nothing has been posted, and the next line replaces the value with no panic between.
        let boxed = Box::into_raw(Box::new(unsafe { self.take() }));
        (self.is_boxed, self.place) = (true, Place { boxed });
        // SAFETY: nothing has been posted yet.
        lend(unsafe { self.get() })
    }
}

impl<T> Drop for Held<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: whoever posts the buffer keeps this from being dropped until the links let go of it.
        drop(unsafe { self.take() });
    }
}

/// A held value that passes to the links, to be dropped on any thread.
struct Owner<T>(Held<T>);

// SAFETY: `Request::post`, which makes every `PostedMessage`, requires that `T` is `Send`.
unsafe impl<T> Send for Owner<T> {}

impl<T: Send> Request<T> {
    /// Posts the buffer that `lend` finds in `value`. `post` gives `None` if the call is complete at once.
    /// If it `is_receive`, it may be given a dropped request, which it releases if it gives a new one.
    ///
    /// # Safety
    /// `post` must post it in the scope of `calls`, if they have one. What `lend` gives must be borrowed
    /// from `value`, or be no memory of the caller's.
    #[inline(always)]
    #[track_caller]
    pub(in crate::api) unsafe fn post<'env>(
        calls: &Nonblocking<'env>,
        is_receive: bool,
        value: T,
        lend: impl Fn(&mut T) -> MessageBuf,
        post: impl FnOnce(MessageBuf, Option<RequestId>) -> Result<Option<RequestId>>,
        finish: fn(&mut T, &mut Delivery),
    ) -> Self
    where
        T: 'env,
    {
        let mut held = Held::new(value);
        // As with an operator, a panic of the buffer's goes on in whoever waits for the request.
        let buffer = match panic::catch_unwind(AssertUnwindSafe(|| held.lend(lend))) {
            Ok(buffer) => buffer,
            Err(payload) => {
                return calls.start_unordered(None, |_| async { panic::resume_unwind(payload) });
            }
        };
        // Should `post` unwind, the links may have the buffer, so it is leaked.
        let held = ManuallyDrop::new(held);
        let scope = calls.scope_id().filter(|_| is_receive);
        let mut earlier = scope.and_then(dropped::take);
        let posted = post(buffer, earlier.as_ref().map(|(_, id)| *id));
        if let Some((handle, id)) = earlier.take_if(|_| !matches!(posted, Ok(Some(_)))) {
            release::<()>(&handle, id, None, false);
        }
        match posted {
            Ok(Some(id)) => {
                let own = calls.handle();
                let handle = earlier.map_or_else(|| Arc::clone(own), |(handle, _)| handle);
                let scope = scope.map_or(0, |scope| dropped::on_posted(scope, &handle));
                let handle = ManuallyDrop::new(handle);
                // SAFETY: `held` is never dropped or used again.
                let (is_boxed, place) = (held.is_boxed, unsafe { std::ptr::read(&held.place) });
                let request = Self(State::Message(PostedMessage {
                    handle,
                    id,
                    scope,
                    is_boxed,
                    place,
                    finish,
                }));
                own.comm.check_background(own.comm.process.progress.watch());
                request
            }
            Ok(None) => {
                // SAFETY: nothing is posted.
                let value = unsafe { ManuallyDrop::into_inner(held).into_inner() };
                Self(State::Ready(Some(value)))
            }
            Err(error) => {
                drop(ManuallyDrop::into_inner(held));
                calls.start_unordered(None, |_| async { Err(error) })
            }
        }
    }
}

impl<T> PostedMessage<T> {
    #[inline(always)]
    fn with_links<R>(&self, work: impl FnOnce(&mut Links) -> R) -> R {
        self.handle.comm.process.with_links(work)
    }

    /// Moves its traffic, and returns whether it is over.
    #[inline]
    pub(super) fn advance(&self) -> bool {
        self.with_links(|links| links.advance(self.id))
    }

    #[inline]
    pub(super) fn test(&self) -> bool {
        let is_over = self.advance();
        self.handle.comm.process.progress.after_poll(!is_over);
        is_over
    }

    #[inline]
    pub(super) fn wait(self) -> Result<T> {
        let mut delivery = Delivery::none(None);
        // If this unwinds, dropping `self` releases the request.
        let outcome = self.handle.comm.wait_for_posted(self.id, &mut delivery);
        let finish = self.finish;
        let (handle, held) = self.into_parts();
        // SAFETY: the request is over.
        let mut value = unsafe { held.into_inner() };
        outcome.map_err(|failure| handle.comm.request_error(*failure))?;
        finish(&mut value, &mut delivery);
        Ok(value)
    }

    pub(super) fn is_over_or_wake(&self, waker: &Waker) -> bool {
        // A waker's `clone` and destructor are the user's code, so they must not run under the lock.
        let waker = waker.clone();
        let (is_over, unused) = self.with_links(|links| match links.advance(self.id) {
            true => (true, Some(waker)),
            false => (false, links.set_waker(self.id, waker)),
        });
        drop(unused);
        is_over
    }

    /// Returns whether it is a receive.
    pub(super) fn cancel(&self) -> bool {
        self.with_links(|links| links.cancel(self.id))
    }

    pub(super) fn discard(self) {
        let id = self.id;
        let (handle, held) = self.into_parts();
        release(&handle, id, Some(held), true);
    }

    /// The caller must keep the value from being dropped while the links use its buffer.
    #[inline]
    fn into_parts(self) -> (Arc<Handle>, Held<T>) {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again.
        let (handle, place) =
            unsafe { (std::ptr::read(&*this.handle), std::ptr::read(&this.place)) };
        (handle, Held { is_boxed: this.is_boxed, place })
    }
}

impl<T> Drop for PostedMessage<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: neither field has a destructor, or is used again.
        let (handle, place) =
            unsafe { (ManuallyDrop::take(&mut self.handle), std::ptr::read(&self.place)) };
        if self.is_boxed || mem::needs_drop::<T>() {
            release(&handle, self.id, Some(Held { is_boxed: self.is_boxed, place }), false);
        } else if let Some((handle, id)) = dropped::keep(self.scope, (handle, self.id)) {
            release::<()>(&handle, id, None, false);
        }
    }
}

/// Tells the links that a request has no handle any more, and drops its value unless they need it. A
/// forked child does neither.
#[inline(never)]
pub(super) fn release<T>(
    handle: &Handle,
    id: RequestId,
    held: Option<Held<T>>,
    is_discarded: bool,
) {
    let mut held = ManuallyDrop::new(held);
    if handle.is_inherited() {
        return;
    }
    let owner = || {
        let held = held.take()?;
        let owner: Box<dyn Send + '_> = Box::new(Owner(held));
        // SAFETY: only the lifetime changes. Either `T` is `'static`, or the request is in a scope that
        // `T` outlives, which does not end before the links have dropped this.
        Some(unsafe { mem::transmute::<Box<dyn Send + '_>, Box<dyn Send>>(owner) })
    };
    handle.comm.process.with_links(|links| links.release(id, is_discarded, owner));
    drop(ManuallyDrop::into_inner(held));
}
