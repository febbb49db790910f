//! The handles of immediate calls, which borrow their buffers until they are over.
//!
//! A call progresses by itself. Dropping its [`Request`] waits for it, and during a panic ends it.

mod collection;
pub(crate) mod pending;
mod scope;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

pub use self::collection::RequestCollection;
use self::pending::{Call, Pending};
pub use self::scope::{LocalScope, Scope, StaticScope, multiple_scope, scope};
use crate::check;
use crate::point_to_point::Status;

/// A request's buffer, which the program gets back when the call is over.
pub(crate) struct Data<'a, D: ?Sized>(NonNull<D>, PhantomData<&'a D>);

impl<'a, D: ?Sized> Data<'a, D> {
    #[inline]
    pub(crate) fn of(buffer: &'a D) -> Self {
        Self(buffer.into(), PhantomData)
    }

    /// # Safety
    /// The reference that this returns is given only to the call of the same request.
    #[inline]
    pub(crate) unsafe fn lend(buffer: &'a mut D) -> (Self, &'a mut D) {
        let mut pointer = NonNull::from(buffer);
        // SAFETY: it is the same borrow, and the pointer is next used when the call is over.
        (Self(pointer, PhantomData), unsafe { pointer.as_mut() })
    }

    #[inline]
    #[track_caller]
    fn after(self, mut pending: Pending) -> (Status, &'a D) {
        let status = pending.wait();
        // SAFETY: the buffer is borrowed for `'a`, and its call is over.
        (status, unsafe { self.0.as_ref() })
    }
}

/// Counts a request in its scope, until this is dropped.
struct Registration<'a, S: Scope<'a>>(S, PhantomData<Cell<&'a ()>>);

impl<'a, S: Scope<'a>> Drop for Registration<'a, S> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: a request drops this only once its call is over, or has passed to another owner.
        unsafe { self.0.unregister() }
    }
}

/// An immediate call that is under way, on a buffer of type `D`.
#[must_use = "dropping a request waits for it"]
pub struct Request<'a, D: ?Sized, S: Scope<'a> = StaticScope> {
    /// Fields drop in order, so the call is over before its scope is told.
    pending: RefCell<Pending>,
    data: Data<'a, D>,
    registration: Registration<'a, S>,
}

impl<'a, D: ?Sized, S: Scope<'a>> Request<'a, D, S> {
    /// What `call` borrows lives for `'a`.
    #[inline]
    pub(crate) fn new(scope: S, data: Data<'a, D>, call: Call) -> Self {
        Self::in_scope(scope, data, Pending::new(call))
    }

    #[inline]
    fn in_scope(scope: S, data: Data<'a, D>, pending: Pending) -> Self {
        scope.register();
        Self { pending: pending.into(), data, registration: Registration(scope, PhantomData) }
    }

    /// The caller must drop the call within `'a`.
    #[inline]
    fn leave_scope(self) -> (Pending, Data<'a, D>) {
        let Self { pending, data, registration } = self;
        drop(registration);
        (pending.into_inner(), data)
    }

    #[inline]
    #[track_caller]
    fn finish(self) -> (Status, &'a D) {
        let (pending, data) = self.leave_scope();
        data.after(pending)
    }

    /// Waits until the call is over. Only a receive's status says anything.
    #[inline]
    #[track_caller]
    pub fn wait(self) -> Status {
        self.finish().0
    }

    /// Waits until the call is over.
    #[inline]
    #[track_caller]
    pub fn wait_without_status(self) {
        self.finish();
    }

    /// Waits until the call is over, and gives its buffer.
    #[inline]
    #[track_caller]
    pub fn wait_for_data(self) -> &'a D {
        self.finish().1
    }

    /// The status if the call is over, and otherwise the request.
    #[inline]
    #[track_caller]
    pub fn test(self) -> Result<Status, Self> {
        self.test_with_data().map(|(status, _)| status)
    }

    /// The status and the buffer if the call is over, and otherwise the request.
    #[inline]
    #[track_caller]
    pub fn test_with_data(mut self) -> Result<(Status, &'a D), Self> {
        if self.pending.get_mut().test() { Ok(self.finish()) } else { Err(self) }
    }

    /// Takes back a receive that has no message yet. A send goes on, so a wait
    /// for one that is long or synchronous still needs its receiver.
    #[track_caller]
    pub fn cancel(&self) {
        check(self.pending.borrow_mut().cancel());
    }

    /// Moves it to a scope that ends no later.
    pub fn shrink_scope_to<'b, S2: Scope<'b>>(self, scope: S2) -> Request<'b, D, S2>
    where
        'a: 'b,
    {
        let (pending, data) = self.leave_scope();
        Request::in_scope(scope, data, pending)
    }
}

impl<'a, D: ?Sized, S: Scope<'a>> fmt::Debug for Request<'a, D, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

/// Waits for one of `requests`, removes it, and gives the index that it had and its status. Gives `None` if
/// there are none.
#[track_caller]
pub fn wait_any<'a, D: ?Sized, S: Scope<'a>>(
    requests: &mut Vec<Request<'a, D, S>>,
) -> Option<(usize, Status)> {
    let calls = requests.iter_mut().map(|request| Some(request.pending.get_mut()));
    let index = *pending::over(calls, true).first()?;
    Some((index, requests.remove(index).wait()))
}

/// A request that is waited for when this is dropped.
#[derive(Debug)]
pub struct WaitGuard<'a, D: ?Sized, S: Scope<'a> = StaticScope>(Request<'a, D, S>);

/// A request that is cancelled, and then waited for, when this is dropped.
#[derive(Debug)]
pub struct CancelGuard<'a, D: ?Sized, S: Scope<'a> = StaticScope>(Option<Request<'a, D, S>>);

impl<'a, D: ?Sized, S: Scope<'a>> Drop for CancelGuard<'a, D, S> {
    fn drop(&mut self) {
        // During a panic the request cancels itself, and must not panic again.
        self.0.iter().filter(|_| !std::thread::panicking()).for_each(Request::cancel);
    }
}

impl<'a, D: ?Sized, S: Scope<'a>> From<Request<'a, D, S>> for WaitGuard<'a, D, S> {
    fn from(request: Request<'a, D, S>) -> Self {
        Self(request)
    }
}

impl<'a, D: ?Sized, S: Scope<'a>> From<WaitGuard<'a, D, S>> for Request<'a, D, S> {
    fn from(guard: WaitGuard<'a, D, S>) -> Self {
        guard.0
    }
}

impl<'a, D: ?Sized, S: Scope<'a>> From<Request<'a, D, S>> for CancelGuard<'a, D, S> {
    fn from(request: Request<'a, D, S>) -> Self {
        Self(Some(request))
    }
}

impl<'a, D: ?Sized, S: Scope<'a>> From<WaitGuard<'a, D, S>> for CancelGuard<'a, D, S> {
    fn from(guard: WaitGuard<'a, D, S>) -> Self {
        guard.0.into()
    }
}

impl<'a, D: ?Sized, S: Scope<'a>> From<CancelGuard<'a, D, S>> for WaitGuard<'a, D, S> {
    fn from(mut guard: CancelGuard<'a, D, S>) -> Self {
        Self(guard.0.take().expect("only this takes the request out"))
    }
}
