//! Lets a receiver name the line that sent a message. A sender announces each of its lines once on a
//! link, in a `Site` frame, and its envelopes then carry that announcement's number.

use super::{LinkError, require};
use crate::types::Site;
use crate::util::SmallMap;

/// Messages from lines beyond this many carry [`UNKNOWN`].
const MAX_SITES: usize = 4096;
/// How much of the end of a file's path is announced.
pub(super) const MAX_PATH: usize = 256;
pub(super) const UNKNOWN: u16 = u16::MAX;

#[derive(Default)]
pub(super) struct Sites {
    /// By [`Site::id`].
    announced: SmallMap<usize, u16>,
    heard: Vec<String>,
}

impl Sites {
    /// `None` if the site must be announced first.
    #[inline]
    pub(super) fn number(&self, site: Site) -> Option<u16> {
        let number = self.announced.get(&site.id()).copied();
        number.or((self.announced.len() == MAX_SITES).then_some(UNKNOWN))
    }

    /// Numbers a site, and returns the payload of the frame that must announce it next.
    pub(super) fn announce(&mut self, site: Site) -> &'static [u8] {
        let number = self.announced.len() as u16;
        self.announced.get_or_insert(site.id(), || number);
        let path = site.file_and_line().0.as_bytes();
        &path[path.len().saturating_sub(MAX_PATH)..]
    }

    pub(super) fn on_announced(&mut self, path: &[u8], line: u32) -> Result<(), LinkError> {
        self.heard.push(format!("{}:{line}", String::from_utf8_lossy(path)));
        require(self.heard.len() <= MAX_SITES, "too many lines of code")
    }

    /// The file and line that the peer announced under this number.
    pub(super) fn location(&self, number: u16) -> Option<String> {
        self.heard.get(usize::from(number)).cloned()
    }

    /// The number of a site that sends to this process itself, where no frame is needed.
    #[inline]
    pub(super) fn number_locally(&mut self, site: Site) -> u16 {
        self.number(site).unwrap_or_else(|| {
            let path = self.announce(site);
            self.on_announced(path, site.file_and_line().1)
                .map_or(UNKNOWN, |()| self.heard.len() as u16 - 1)
        })
    }
}
