//! The context of one call by the user: its communicator, its handle's settings and its line.

use super::arguments::Checked;
use super::settings::Settings;
use crate::backend::Collective;
use crate::reduce::Plain;
use crate::runtime::{CommState, Terms, Turn};
use crate::types::{Call, Error, ErrorKind, Fingerprint, Kind, Result, Site, zeroed_vec};

/// The context of one call by the user. It is `pub` only because the sealed part of `Operator` names it.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub(super) comm: &'a CommState,
    pub(super) settings: &'a Settings,
    pub(super) site: Site,
    /// Set for a nonblocking collective, which has its place in the queue already.
    pub(super) turn: Option<Turn>,
}

impl Caller<'_> {
    pub(super) fn rank(&self) -> usize {
        self.comm.group.rank
    }

    pub(super) fn size(&self) -> usize {
        self.comm.group.size()
    }

    /// A call that is no collective, or that is made of several.
    #[inline]
    pub(super) fn call(&self, kind: Kind) -> Call {
        Call::unnumbered(kind, self.site)
    }

    #[inline]
    pub(super) fn terms(&self) -> Terms {
        Terms { site: self.site, timeout: self.settings.timeout(), turn: self.turn }
    }

    #[inline]
    pub(super) fn run(
        self,
        fingerprint: Fingerprint,
        work: Checked<Collective<'_>>,
    ) -> impl Future<Output = Result<()>> {
        self.comm.run(fingerprint, self.terms(), work)
    }

    pub(super) fn refuse(&self, fingerprint: Fingerprint, reason: String) -> Error {
        self.comm.refuse(fingerprint, self.terms(), reason)
    }

    /// Allocates for a length that a peer chose.
    pub(super) fn allocate_vec<T: Plain>(&self, kind: Kind, len: usize) -> Result<Vec<T>> {
        zeroed_vec(len).map_err(|cause| self.fail(kind, cause))
    }

    /// Fails the communicator between two steps of one call. The other ranks go on to the next step, and
    /// would otherwise wait there for this one.
    pub(super) fn fail(&self, kind: Kind, cause: ErrorKind) -> Error {
        self.comm.error(self.comm.fail_with(cause), Some(self.call(kind)))
    }
}
