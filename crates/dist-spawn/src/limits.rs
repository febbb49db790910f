//! Limits that the supervisor and `spawn` share.

/// The most ranks that one supervisor, or one spawn, starts.
#[doc(hidden)]
pub const MAX_LOCAL_RANKS: usize = 16_384;
