//! Values that a program attaches to a communicator, one of each type.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use crate::lock;

/// This module's traits.
pub mod traits {
    pub use super::CommAttribute;
}

/// A type that can be attached to a communicator. A value is dropped with its communicator, even one that
/// has been replaced, and only the thread that set it may get it.
pub trait CommAttribute: 'static + Sized + Clone {
    /// Whether a duplicate of the communicator gets a clone.
    const CLONE_ON_DUP: bool = false;
}

/// It only grows, since `get` lends values for as long as it lives.
#[derive(Default)]
pub(crate) struct Attributes(Mutex<Vec<Entry>>);

struct Entry {
    value: ManuallyDrop<Box<dyn Any>>,
    /// The value's type need not be `Send` or `Sync`.
    owner: ThreadId,
    is_current: bool,
    copy: fn(&Attributes, &Attributes),
}

// SAFETY: only the owner's thread borrows or drops the value. Others only ask for its type.
unsafe impl Send for Entry {}

impl Attributes {
    pub(crate) fn set<A: CommAttribute>(&self, value: A) {
        let copy = |from: &Self, to: &Self| {
            if A::CLONE_ON_DUP {
                from.get::<A>().cloned().into_iter().for_each(|clone| to.set(clone));
            }
        };
        let mut entries = lock(&self.0);
        entries.iter_mut().for_each(|entry| entry.is_current &= !entry.value.is::<A>());
        let (value, owner) = (ManuallyDrop::new(Box::new(value) as _), thread::current().id());
        entries.push(Entry { value, owner, is_current: true, copy });
    }

    #[track_caller]
    pub(crate) fn get<A: CommAttribute>(&self) -> Option<&A> {
        let entries = lock(&self.0);
        let entry = entries.iter().rfind(|entry| entry.value.is::<A>())?;
        assert!(entry.owner == thread::current().id(), "another thread set this attribute");
        // SAFETY: the value is boxed, and is neither changed nor dropped while `self` lives.
        Some(unsafe { &*std::ptr::from_ref(entry.value.downcast_ref::<A>()?) })
    }

    pub(crate) fn copy_to(&self, duplicate: &Self) {
        // A `clone` is the program's code, so it must not run under the lock.
        let copies =
            Vec::from_iter(lock(&self.0).iter().filter(|it| it.is_current).map(|it| it.copy));
        copies.into_iter().for_each(|copy| copy(self, duplicate));
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.owner == thread::current().id() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
