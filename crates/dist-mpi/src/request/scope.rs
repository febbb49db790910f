//! Scopes, which see to it that no request outlives the buffers that it borrows.

use std::cell::Cell;
use std::marker::PhantomData;

use super::RequestCollection;

/// Where a request whose buffers live for `'a` may be started.
///
/// # Safety
/// `'a` does not end while a request is registered. Only this crate is meant to implement it.
pub unsafe trait Scope<'a> {
    /// Counts a request.
    fn register(&self);

    /// # Safety
    /// One of the registered requests is over, or has passed to another scope.
    unsafe fn unregister(&self);
}

/// The scope of buffers that live for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StaticScope;

// SAFETY: `'static` never ends.
unsafe impl Scope<'static> for StaticScope {
    fn register(&self) {}

    unsafe fn unregister(&self) {}
}

/// The scope that [`scope`] makes.
#[derive(Debug)]
pub struct LocalScope<'a> {
    requests: Cell<usize>,
    invariant: PhantomData<Cell<&'a ()>>,
}

// SAFETY: it is dropped within `'a`, and ends the process if a request is left then.
unsafe impl<'a> Scope<'a> for &LocalScope<'a> {
    #[inline]
    fn register(&self) {
        self.requests.set(self.requests.get() + 1);
    }

    #[inline]
    unsafe fn unregister(&self) {
        self.requests.set(self.requests.get() - 1);
    }
}

impl Drop for LocalScope<'_> {
    #[inline]
    fn drop(&mut self) {
        // Unwinding would free the buffers too.
        if self.requests.get() > 0 {
            eprintln!("a request was leaked in its scope, and would go on using freed memory");
            std::process::abort();
        }
    }
}

/// Runs `f` with a scope for requests on buffers that live longer than this call.
#[inline]
pub fn scope<'a, F: FnOnce(&LocalScope<'a>) -> R, R>(f: F) -> R {
    f(&LocalScope { requests: Cell::new(0), invariant: PhantomData })
}

/// [`scope`], with a collection that has room for `reserve` requests.
#[inline]
pub fn multiple_scope<'a, F, R, D: 'a + ?Sized>(reserve: usize, f: F) -> R
where
    F: FnOnce(&LocalScope<'a>, &mut RequestCollection<'a, D>) -> R,
{
    scope(|scope| f(scope, &mut RequestCollection::new(reserve)))
}
