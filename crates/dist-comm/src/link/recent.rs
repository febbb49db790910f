//! The last sends, receives and probes of a process, for a post-mortem. They are kept here because every
//! one of them takes the links' lock anyway.

use super::{Key, Links, Mode, Post};
use crate::types::{RECENT, Site};

/// One call. It has only what costs a plain store.
#[derive(Clone, Copy)]
pub(crate) struct RecentMessage {
    /// Its place among all the calls of the process.
    pub stamp: u64,
    pub mode: Mode,
    pub key: Key,
    /// The peer's rank in its world, if the key has a rank.
    pub peer: u32,
    pub site: Site,
}

pub(super) type RecentMessages = [Option<RecentMessage>; RECENT];

impl Links {
    #[inline(always)]
    pub(crate) fn remember(&mut self, &Post { mode, key, peer, site, .. }: &Post<'_>, stamp: u64) {
        let peer = peer.map_or(0, |peer| peer.world_rank as u32);
        self.recent[stamp as usize % RECENT] = Some(RecentMessage { stamp, mode, key, peer, site });
    }

    /// In no order. All that are among the process's last [`RECENT`] calls are there, and maybe older ones.
    pub(crate) fn recent(&self) -> impl Iterator<Item = RecentMessage> {
        self.recent.into_iter().flatten()
    }
}
