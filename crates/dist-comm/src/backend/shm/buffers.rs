//! Users' buffers in shared memory, and the all-reduce that reads them where they lie.
//!
//! One allocation is one mapping with a portion for each rank. A rank writes only its own portion, and
//! reads the others' only between the first round of a call and its last.

use std::io;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use super::round::RoundView;
use super::segment::Segment;
use super::{receive_memory, rounds, send_memory};
use crate::backend::OpError;
use crate::backend::collective::{piece, share};
use crate::reduce::{Operand, Reducer, Target};
use crate::sys::{Mapping, copy_shared};
use crate::transport::LinkError;
use crate::types::{Derived, ErrorKind};

/// What a portion is aligned to: the largest usual page.
const ALIGNMENT: usize = 64 << 10;
/// A rank's stripe of one chunk. It is still in that rank's cache when the others copy it.
const STRIPE: usize = 128 << 10;

/// Two ranks' trays move as few lines between their caches as reading in place does, in fewer rounds.
const IN_CACHE: usize = 4 << 20;

/// This rank's portion of an allocation.
pub(crate) struct SegmentSlice {
    pub memory: Arc<Mapping>,
    pub offset: usize,
}

/// A communicator's allocations.
#[derive(Default)]
pub(super) struct Buffers {
    /// How many have been made, which is the same on all ranks.
    made: usize,
    /// Those that this rank has not dropped, by number.
    live: Vec<(usize, Weak<Mapping>)>,
}

/// Tells the peers, unless it is forgotten, that this rank has gone back to its caller early.
struct Presence<'a> {
    segment: &'a Segment,
    rank: usize,
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.segment.abandoned().store(self.rank as u64 + 1, Ordering::Relaxed);
        // Before whatever the caller writes to its buffer next.
        fence(Ordering::SeqCst);
    }
}

impl Buffers {
    /// Whether it pays to ask if all ranks have passed one. The same on all of them.
    #[inline]
    pub(super) fn may_help(&self, view: &RoundView<'_>, len: usize) -> bool {
        self.made > 0 && (len >= IN_CACHE || !view.shares_by_tray())
    }

    /// If any rank cannot have the memory, all get its error, and stay in step.
    pub(super) async fn allocate(
        &mut self,
        view: &mut RoundView<'_>,
        len: usize,
    ) -> Result<Result<SegmentSlice, ErrorKind>, OpError> {
        let (group, stride) = (view.group, len.max(1).next_multiple_of(ALIGNMENT));
        let total = stride.saturating_mul(group.size());
        self.made += 1;
        let context = group.context().derive(Derived::Buffer, self.made as u64);
        // Only a private mapping is checked against the memory that the host has.
        let create = || Mapping::private(total).map(drop).and_then(|()| Mapping::create(total));
        let created = (group.rank == 0).then(create).transpose();
        let memory = match agree_on(view, created).await? {
            Err(error) => return Ok(Err(error)),
            Ok(Some((memory, fd))) => {
                send_memory(group, context, fd);
                Ok(memory)
            }
            Ok(None) => Mapping::attach(&*receive_memory(group, context).await?, total),
        };
        Ok(agree_on(view, memory).await?.map(Arc::new).map(|memory| {
            self.live.retain(|(_, memory)| memory.strong_count() > 0);
            self.live.push((self.made, Arc::downgrade(&memory)));
            SegmentSlice { memory, offset: group.rank * stride }
        }))
    }

    /// Returns false, having done nothing, unless every rank's `data` lies in one allocation.
    pub(super) async fn try_all_reduce(
        &self,
        view: &mut RoundView<'_>,
        data: &mut [u8],
        reducer: &Reducer<'_>,
    ) -> Result<bool, OpError> {
        let (rank, size, len) = (view.step.rank, view.step.size, data.len());
        // The peers read through their own mappings, unknown to the compiler.
        let address = data.as_mut_ptr().expose_provenance();
        let found = self.live.iter().find_map(|(number, memory)| {
            let memory = memory.upgrade()?;
            Some(([*number, memory.offset_of(address)?], memory))
        });
        let place = found.as_ref().map_or([0; 2], |(place, _)| *place);
        let presence = Presence { segment: view.segment, rank };
        view.post(bytemuck::bytes_of(&place));
        view.next_round().await?;
        let places: Vec<[usize; 2]> = (0..size)
            .map(|peer| bytemuck::pod_read_unaligned(view.posted(peer, size_of_val(&place))))
            .collect();
        let Some((_, memory)) = found.filter(|_| places.iter().all(|theirs| theirs[0] == place[0]))
        else {
            std::mem::forget(presence);
            return Ok(false);
        };

        let grain = super::reductions::grain(reducer);
        let chunk_len = STRIPE / grain * grain * size;
        let chunks = rounds(len, chunk_len);
        let stripe = |chunk, owner| share(piece(0..len, chunk, chunk_len), owner, size, grain);
        let of_peer = |peer: usize, range: &Range<usize>| {
            memory.at(places[peer][1].wrapping_add(range.start), range.len())
        };
        for round in 0..=chunks {
            if let Some(chunk) = round.checked_sub(1) {
                for (peer, range) in view.peers().map(|peer| (peer, stripe(chunk, peer))) {
                    // SAFETY: the range is mapped, and its owner wrote it for the last time a round ago.
                    // One that gives up may write meanwhile, but then this call fails too.
                    let result =
                        unsafe { std::slice::from_raw_parts(of_peer(peer, &range), range.len()) };
                    copy_shared(&mut data[range], result);
                }
            }
            if round < chunks {
                let range = stripe(round, rank);
                let own = data[range.clone()].as_mut_ptr();
                let operand = |peer| Operand {
                    ptr: if peer == rank { own } else { of_peer(peer, &range) },
                    partial: false,
                };
                let target = Target { ptr: own, copy: std::ptr::null_mut(), partial: false };
                // SAFETY: every operand is mapped for the range. A peer writes over its own only next
                // round, and the target is this rank's exactly.
                unsafe { reducer.fold(range.len() / reducer.raw_size(), size, operand, target) };
            }
            view.next_round().await?;
        }
        // A peer that gave up waiting in the last round may have changed what this rank was reading.
        fence(Ordering::SeqCst);
        if let Some(rank) = view.segment.abandoned().load(Ordering::Relaxed).checked_sub(1) {
            return Err(OpError::Gone { rank: rank as usize % size, link: LinkError::Closed });
        }
        std::mem::forget(presence);
        Ok(true)
    }
}

/// Takes a round. Gives this rank's error, or else the lowest failing rank's, or else this rank's value.
async fn agree_on<T>(
    view: &mut RoundView<'_>,
    result: io::Result<T>,
) -> Result<Result<T, ErrorKind>, OpError> {
    let code =
        result.as_ref().map_or_else(|error| error.raw_os_error().unwrap_or(libc::ENOMEM), |_| 0);
    view.post(bytemuck::bytes_of(&code));
    view.next_round().await?;
    let codes = (0..view.step.size)
        .map(|rank| bytemuck::pod_read_unaligned(view.posted(rank, size_of_val(&code))));
    let agreed = match codes.enumerate().find(|&(_, code)| code != 0) {
        Some((rank, code)) if result.is_ok() => {
            let (peer, cause) = (view.group.peer(rank), io::Error::from_raw_os_error(code));
            Err(io::Error::new(cause.kind(), format!("{peer} could not: {cause}")))
        }
        _ => result,
    };
    Ok(agreed.map_err(|cause| ErrorKind::system("allocate a buffer in shared memory", cause)))
}
