//! Users' buffers in shared memory, and the zero-copy all-reduce that reads them where they lie.
//!
//! One allocation is one mapping with a slice for each rank. A rank maps the others' slices read-only,
//! and reads them only between the first round of a call and its last.
//!
//! # What this relies on
//!
//! While every rank stays in the call, the rounds order all reads and writes. But a rank whose call
//! fails returns at once, since it cannot wait for a peer that may be stopped. Its program may then write
//! to its buffer while that peer still reads it. Rust's memory model calls that a data race, and has no
//! atomic bulk copy with which to avoid it. As a seqlock does, this code relies on three things instead:
//!
//! - The compiler cannot see the writes, which go through another mapping, so a racing read just gives
//!   some mix of old and new bytes.
//! - Those bytes are only copied, or reduced by a built-in kernel, into the reader's output. A kernel accepts
//!   any bytes and makes no address or length of them, and `Writable` clears an invalid `bool` before the
//!   user sees it. A user's operator could do anything with them, so it never takes this path.
//! - The writer sets the `abandoned` flag before it returns, and the reader checks it after its last read,
//!   with a full fence on both sides. So a result that a race may have touched is never returned as `Ok`.

use std::io;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use super::round::RoundView;
use super::segment::Segment;
use super::{receive_memory, rounds, send_memory};
use crate::backend::collective::{piece, share};
use crate::backend::{OpError, OpResult};
use crate::control::Control;
use crate::reduce::{Operand, Reducer, Target};
use crate::sys::{Mapping, copy_shared};
use crate::transport::LinkError;
use crate::types::{Derived, ErrorKind};

/// What a rank's slice is aligned to: the largest usual page.
const ALIGNMENT: usize = 64 << 10;
/// A rank's stripe of one chunk. It is still in that rank's cache when the others copy it.
const STRIPE: usize = 128 << 10;

/// With two ranks, the staged path is used below this size: it moves as many cache lines as the zero-copy
/// path, and needs fewer rounds.
const IN_CACHE: usize = 4 << 20;

/// This rank's slice of an allocation.
pub(crate) struct SegmentSlice {
    pub memory: Arc<Mapping>,
    pub offset: usize,
}

/// A communicator's allocations.
#[derive(Default)]
pub(super) struct Allocations {
    /// How many have been made, which is the same on all ranks.
    made: usize,
    /// Those that this rank has not dropped, by number.
    live: Vec<(usize, Weak<Mapping>)>,
}

/// If this rank leaves the call early, dropping this sets the `abandoned` flag, so that the peers who are
/// reading its buffer discard their results. `mem::forget` disarms it on success.
struct AbortGuard<'a> {
    segment: &'a Segment,
    rank: usize,
}

impl Drop for AbortGuard<'_> {
    fn drop(&mut self) {
        self.segment.abandoned().store(self.rank as u64 + 1, Ordering::Relaxed);
        // Orders the flag before whatever the program writes to its buffer next.
        fence(Ordering::SeqCst);
    }
}

impl Allocations {
    /// Whether it is worth a round to ask if every rank has passed a shared buffer. All ranks answer alike.
    #[inline]
    pub(super) fn may_help(&self, view: &RoundView<'_>, len: usize) -> bool {
        self.made > 0 && (len >= IN_CACHE || view.only_peer().is_none())
    }

    /// If any rank cannot have the memory, all get its error, and stay in step. All get `None` if it is
    /// larger than rank 0's limit on a file, since private memory then serves.
    pub(super) async fn allocate(
        &mut self,
        view: &mut RoundView<'_>,
        control: &Control,
        len: usize,
    ) -> OpResult<Option<Result<SegmentSlice, ErrorKind>>> {
        let (group, stride) = (view.group, len.max(1).next_multiple_of(ALIGNMENT));
        let total = stride.saturating_mul(group.size());
        self.made += 1;
        let context = group.context.derive(Derived::Buffer, self.made as u64);
        // The kernel checks a private mapping's size against the host's memory, but not a shared one's. So
        // a private one is tried first, to get an error here and not an out-of-memory kill later.
        let create = || Mapping::private(total).map(drop).and_then(|()| Mapping::create(total));
        let created = (group.rank == 0).then(create).transpose();
        let failed = |cause| ErrorKind::system("allocate a buffer in shared memory", cause);
        let memory = match agree_on(view, created).await? {
            Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => return Ok(None),
            Err(cause) => return Ok(Some(Err(failed(cause)))),
            Ok(Some((memory, fd))) => {
                send_memory(control, group, context, fd);
                Ok(memory)
            }
            Ok(None) => receive_memory(control, group, context, total).await?,
        };
        let offset = group.rank * stride;
        let memory = memory.and_then(|memory| memory.protect_outside(offset..offset + stride));
        Ok(Some(agree_on(view, memory).await?.map_err(failed).map(Arc::new).map(|memory| {
            self.live.retain(|(_, memory)| memory.strong_count() > 0);
            self.live.push((self.made, Arc::downgrade(&memory)));
            SegmentSlice { memory, offset }
        })))
    }

    /// Returns false, having done nothing, unless every rank's `data` lies in one allocation.
    pub(super) async fn try_all_reduce(
        &self,
        view: &mut RoundView<'_>,
        data: &mut [u8],
        reducer: &Reducer<'_>,
    ) -> OpResult<bool> {
        let (rank, size, len) = (view.group.rank, view.group.size(), data.len());
        // The peers read `data` through their own mappings, so the compiler must assume that it is read.
        let address = data.as_mut_ptr().expose_provenance();
        let found = self.live.iter().find_map(|(number, memory)| {
            let memory = memory.upgrade()?;
            Some(([*number, memory.offset_of(address)?], memory))
        });
        let position = found.as_ref().map_or([0; 2], |(position, _)| *position);
        let guard = AbortGuard { segment: view.segment, rank };
        view.write_slot(bytemuck::bytes_of(&position));
        view.next_round().await?;
        let positions: Vec<[usize; 2]> = (0..size)
            .map(|peer| bytemuck::pod_read_unaligned(view.read_slot(peer, size_of_val(&position))))
            .collect();
        let Some((_, memory)) =
            found.filter(|_| positions.iter().all(|theirs| theirs[0] == position[0]))
        else {
            std::mem::forget(guard);
            return Ok(false);
        };

        let grain = super::reductions::grain(reducer);
        let chunk_len = STRIPE / grain * grain * size;
        let chunks = rounds(len, chunk_len);
        let stripe = |chunk, owner| share(piece(0..len, chunk, chunk_len), owner, size, grain);
        let of_peer = |peer: usize, range: &Range<usize>| {
            memory.at(positions[peer][1].wrapping_add(range.start), range.len())
        };
        for round in 0..=chunks {
            if let Some(chunk) = round.checked_sub(1) {
                for (peer, range) in view.peers().map(|peer| (peer, stripe(chunk, peer))) {
                    // SAFETY: the range is mapped, and its owner finished writing it a round ago. For an
                    // owner that gives up the call, see the module's header.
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
                // SAFETY: every operand is mapped for the range. A peer overwrites its operand only
                // next round (or gives up, as above), and the target is exactly this rank's operand.
                unsafe { reducer.reduce(range.len() / reducer.raw_size(), size, operand, target) };
            }
            view.next_round().await?;
        }
        // A peer that gave up waiting in the last round may have changed what this rank was reading.
        fence(Ordering::SeqCst);
        if let Some(rank) = view.segment.abandoned().load(Ordering::Relaxed).checked_sub(1) {
            return Err(OpError::PeerGone { rank: rank as usize % size, link: LinkError::Closed });
        }
        std::mem::forget(guard);
        Ok(true)
    }
}

/// Takes a round. Gives this rank's error, or else the lowest failing rank's, or else this rank's value.
async fn agree_on<T>(view: &mut RoundView<'_>, result: io::Result<T>) -> OpResult<io::Result<T>> {
    let code =
        result.as_ref().map_or_else(|error| error.raw_os_error().unwrap_or(libc::ENOMEM), |_| 0);
    view.write_slot(bytemuck::bytes_of(&code));
    view.next_round().await?;
    let codes = (0..view.group.size())
        .map(|rank| bytemuck::pod_read_unaligned(view.read_slot(rank, size_of_val(&code))));
    Ok(match codes.enumerate().find(|&(_, code)| code != 0) {
        Some((rank, code)) if result.is_ok() => {
            let (peer, cause) = (view.group.peer(rank), io::Error::from_raw_os_error(code));
            Err(io::Error::new(cause.kind(), format!("{peer} could not: {cause}")))
        }
        _ => result,
    })
}
