//! How a receive selects its message, and what it learns about the message.

use std::sync::atomic::{AtomicBool, Ordering};

/// Describes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// Its number of elements.
    pub count: usize,
}

/// Which message a receive or probe waits for. `None` is a wildcard.
#[derive(Clone, Copy)]
pub(crate) struct RecvSpec<'a> {
    pub source: Option<usize>,
    pub tag: Option<u32>,
    /// Once this is set, the receive gives up unless a message has matched it already.
    pub cancel: Option<&'a AtomicBool>,
}

impl RecvSpec<'_> {
    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancel.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}
