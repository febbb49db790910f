//! The backend of a split whose ranks all share memory, until it has *earned* a segment.
//!
//! A segment takes system calls, page faults and a handshake with every rank, which together cost as
//! much as dozens of small collectives. So the first collectives run as schedules over the links,
//! which exist already. Each adds to a total, and the one that takes it to [`PRICE`] first attaches a
//! segment.
//!
//! Invariant: ranks that have made the same calls have the same total, and so attach in the same call.
//! Attaching begins with a collective over the links under that call's fingerprint, so ranks that
//! disagree there get a mismatch, as they would in any other call.

use std::sync::Arc;

use super::schedule::ScheduleBackend;
use super::shm::{ShmBackend, receive_memory, send_memory};
use super::{AnyBackend, Backend, Collective, OpResult};
use crate::control::Control;
use crate::link::Links;
use crate::progress::Doorbell;
use crate::reduce::{Reducer, UserOp};
use crate::sys::Mapping;
use crate::types::{Call, Group};
use crate::util::SpinLock;

/// What a segment costs, in bytes moved over the links.
const PRICE: usize = 512 << 10;
/// What a call counts for beside its bytes. The 64th small call earns the segment.
const PER_CALL: usize = PRICE / 64;

#[cfg(test)]
thread_local! {
    /// Makes the rank on this thread fail to map a segment.
    pub(crate) static LACKS_MEMORY: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

pub(crate) struct DeferredBackend {
    pub(super) links: Arc<SpinLock<Links>>,
    pub(super) control: Arc<Control>,
    pub(super) doorbell: Arc<Doorbell>,
    /// Made by the first call, since many communicators only carry messages.
    schedule: Option<ScheduleBackend>,
    /// Always below [`PRICE`].
    earned: usize,
}

impl DeferredBackend {
    pub(super) fn new(
        links: Arc<SpinLock<Links>>,
        control: Arc<Control>,
        doorbell: Arc<Doorbell>,
    ) -> Self {
        Self { links, control, doorbell, schedule: None, earned: 0 }
    }

    /// If so, [`attach`](Self::attach) must come before `work`.
    pub(super) fn has_earned_segment(&self, work: &Collective<'_>) -> bool {
        self.earned + worth(work) >= PRICE
    }

    /// Collective, as a part of `call`. Gives the backend for the rest of the communicator's life. If
    /// any rank cannot have the segment, all stay on the links.
    pub(super) async fn attach(&mut self, group: &Group, call: &Call) -> OpResult<AnyBackend> {
        let len = ShmBackend::segment_len(group);
        let created = (group.rank == 0).then(|| Mapping::create(len).and_then(unless_faulty));
        let created = created.transpose().inspect_err(log_failure);
        let is_created = self.all(group, call, created.is_ok()).await?;
        let memory = match created {
            Ok(Some((memory, fd))) if is_created => {
                send_memory(&self.control, group, group.context, fd);
                Some(memory)
            }
            Ok(None) if is_created => {
                let received = receive_memory(&self.control, group, group.context, len).await?;
                received.and_then(unless_faulty).inspect_err(log_failure).ok()
            }
            _ => None,
        };
        let is_mapped = is_created && self.all(group, call, memory.is_some()).await?;
        Ok(match memory.filter(|_| is_mapped) {
            Some(memory) => {
                let (control, doorbell) = (self.control.clone(), self.doorbell.clone());
                AnyBackend::Shm(ShmBackend::in_segment(memory, group, control, doorbell))
            }
            None => AnyBackend::Schedule(ScheduleBackend::new(group, self.links.clone())),
        })
    }

    /// Whether `holds` is true on every rank.
    async fn all(&mut self, group: &Group, call: &Call, holds: bool) -> OpResult<bool> {
        let (mut data, both) = ([u8::from(holds)], |left: u8, right: u8| left & right);
        let reducer = Reducer::User(UserOp::new(&both));
        let mut work = Collective::Reduce { data: data[..].as_mut().into(), reducer, root: None };
        self.schedule(group).run(group, call, &mut work).await?;
        Ok(data == [1])
    }

    fn schedule(&mut self, group: &Group) -> &mut ScheduleBackend {
        self.schedule.get_or_insert_with(|| ScheduleBackend::new(group, self.links.clone()))
    }
}

impl Backend for DeferredBackend {
    /// Never inlined, so that it takes no room in the fast path of the other backends.
    #[inline(never)]
    fn try_fast_path(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> bool {
        let is_done =
            !self.has_earned_segment(work) && self.schedule(group).try_fast_path(group, call, work);
        if is_done {
            self.earned += worth(work);
        }
        is_done
    }

    async fn run(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> OpResult {
        self.earned += worth(work);
        self.schedule(group).run(group, call, work).await
    }
}

/// What `work` adds to the total. It reads only lengths that are the same on all ranks of the call.
fn worth(work: &Collective<'_>) -> usize {
    let bytes = match work {
        Collective::Barrier | Collective::Compound(_) => 0,
        Collective::Broadcast { data, .. } => data.len(),
        Collective::Reduce { data, .. } | Collective::Scan { data, .. } => data.len(),
        Collective::ReduceScatter { parts, .. } | Collective::AllGather { parts, .. } => {
            parts.longest()
        }
        Collective::Exchange { longest, .. } => longest.unwrap_or(0),
        // Only the backend that has a segment can share a buffer.
        Collective::Allocate { .. } => PRICE,
    };
    PER_CALL + bytes.min(PRICE)
}

fn log_failure(error: &std::io::Error) {
    tracing::warn!(%error, "a communicator gets no shared segment, so its collectives are slower");
}

/// Where tests inject a lack of memory.
fn unless_faulty<T>(memory: T) -> std::io::Result<T> {
    #[cfg(test)]
    if LACKS_MEMORY.get() {
        return Err(std::io::ErrorKind::OutOfMemory.into());
    }
    Ok(memory)
}
