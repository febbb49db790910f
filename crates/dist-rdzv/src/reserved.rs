//! The keys that mean something to our own server. All start with `/distworld/`, which keeps them
//! clear of PyTorch's in a store that torchrun owns.

use crate::error::Error;

/// Ranks that are joining keep their keys below this.
pub(crate) const JOIN: &str = "/distworld/join/";
/// Reading this key asks a server that checks its clients for a challenge.
pub(crate) const CHALLENGE: &str = "/distworld/challenge";
/// Set when a rank is declared to have exited. From then on, a wait for a missing key below
/// [`JOIN`] fails rather than blocks.
pub(crate) const EXITED: &str = "/distworld/exited";

/// An exchange's keys end in `/round/NUMBER/RANK`.
pub(crate) const ROUND: &str = "round";

/// A process claims its rank under a key that ends in `/claim/RANK`.
pub(crate) const CLAIM: &str = "claim";
/// The notice that two processes have claimed one rank is under a key that ends in `/duplicate`.
pub(crate) const DUPLICATE: &str = "duplicate";

/// The parts of a joining rank's key, from the last.
fn join_parts(key: &[u8]) -> Option<impl Iterator<Item = &str>> {
    Some(str::from_utf8(key).ok()?.strip_prefix(JOIN)?.rsplit('/'))
}

/// The rank that `key` is the claim on, if it is a claim.
pub(crate) fn claimed_rank(key: &[u8]) -> Option<usize> {
    let mut parts = join_parts(key)?;
    parts.next()?.parse().ok().filter(|_| parts.next() == Some(CLAIM))
}

pub(crate) fn is_duplicate_notice(key: &[u8]) -> bool {
    join_parts(key).is_some_and(|mut parts| parts.next() == Some(DUPLICATE))
}

/// The rank that alone can set `key`, if it is a key of a joining exchange.
pub(crate) fn round_owner(key: &[u8]) -> Option<usize> {
    let mut parts = join_parts(key)?;
    parts.next()?.parse().ok().filter(|_| parts.nth(1) == Some(ROUND))
}

/// The server sets this when it turns away `rank` of its own job for a wrong key.
pub(crate) fn refused(rank: usize) -> String {
    format!("/distworld/refused/{rank}")
}

/// The value of [`EXITED`] that says which rank ended, and how.
pub(crate) fn exited_notice(rank: usize, how: &str) -> String {
    format!("{rank} {how}")
}

/// The error that the value of [`EXITED`] stands for.
pub(crate) fn exited_error(notice: &[u8]) -> Error {
    let notice = String::from_utf8_lossy(notice);
    match notice.split_once(' ').and_then(|(rank, how)| Some((rank.parse().ok()?, how))) {
        Some((rank, how)) => Error::Exited { rank, how: format!("{how:.500}") },
        None => Error::Protocol("the store says that a rank has exited, but not which".into()),
    }
}
