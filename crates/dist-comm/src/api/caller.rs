//! The context of one call by the user: its communicator, its handle's settings and its line.

use std::sync::atomic::AtomicBool;

use super::arguments::Checked;
use super::settings::Settings;
use super::{SourceFilter, TagFilter};
use crate::backend::Collective;
use crate::reduce::Plain;
use crate::runtime::CommState;
use crate::types::{Call, Error, ErrorKind, Fingerprint, Kind, RecvSpec, Result, Site, zeroed_vec};

/// The context of one call by the user. It is `pub` only because the sealed part of `Operator` names it.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub(super) comm: &'a CommState,
    pub(super) settings: &'a Settings,
    pub(super) site: Site,
    /// Set for a nonblocking call: the flag that cancels its request.
    pub(super) cancel: Option<&'a AtomicBool>,
}

impl<'a> Caller<'a> {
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
    pub(super) fn recv_spec(&self, source: SourceFilter, tag: TagFilter) -> RecvSpec<'a> {
        RecvSpec { source: source.0, tag: tag.0, cancel: self.cancel }
    }

    #[inline]
    pub(super) fn run(
        self,
        fingerprint: Fingerprint,
        work: Checked<Collective<'_>>,
    ) -> impl Future<Output = Result<()>> {
        let limit = self.comm.process.options.op_timeout;
        self.comm.run(limit, fingerprint, self.site, work, self.cancel.is_some())
    }

    pub(super) fn refuse(&self, fingerprint: Fingerprint, reason: String) -> Error {
        self.comm.refuse(fingerprint, self.site, reason)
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
