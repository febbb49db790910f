//! What a forked child has in place of its parent's communicators.
//!
//! The child must not touch the state that it has inherited: a thread that it lacks may hold any lock in
//! it, and its memory is shared with the job. So its calls go to a *stand-in*, a fresh communicator of the
//! same group that has no connection and has failed. Every call then ends as any does after a failure.

use std::sync::Arc;

use super::{CommState, ProcessState};
use crate::backend::Protocol;
use crate::control::Runtime;
use crate::types::{ErrorKind, Group, Options};

impl CommState {
    /// It reads only what never changes once a communicator is formed.
    pub(crate) fn stand_in(&self) -> Arc<Self> {
        let me = Arc::clone(&self.process.me);
        let process = ProcessState::new(me, Options::default(), None, Protocol::Native);
        process.fail_all(ErrorKind::Forked);
        let mut group = Group::new(self.group.context, self.group.rank, self.group.members.clone());
        group.first_side_size = self.group.first_side_size;
        Self::form_locally(&process, group)
    }
}
