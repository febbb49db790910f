//! The calls that MLX's ring has, and how long each may wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::layout::{Side, Subring};
use super::sockets::{SocketError, Sockets, Streams};
use super::transfer::{SubringTransfer, advance_stripes};
use super::{CallId, MlxRing, Queued};
use crate::backend::{Backend, Collective, OpError, OpResult, Slices};
use crate::progress::{LONGEST_STEP, until};
use crate::reduce::{Dtype, Op, Plain, Reducer, Writable, bytes_of};
use crate::transport::LinkError;
use crate::types::{Call, ErrorKind, Group, Kind, RecvSpec, Status};
use crate::util::lock;

/// Refuses a call. That puts nothing on the wire, so the ring goes on working.
fn unsupported(what: impl std::fmt::Display) -> ErrorKind {
    ErrorKind::Unsupported(format!(
        "{what} on the mlx-ring backend, which has all_reduce (sum, max and min of MLX's types), \
         all_gather, and send and recv between neighbours with tag 0; if no rank runs MLX, \
         choose the backend `any`"
    ))
}

impl Backend for Arc<MlxRing> {
    async fn run(&mut self, group: &Group, call: &Call, work: &mut Collective<'_>) -> OpResult {
        let queued = Queued { ring: self, id: CallId::Collective(call.seq), streams: Streams::ALL };
        let position = self.position;
        match work {
            Collective::Reduce { data, reducer, .. } => {
                let spare = &mut Vec::new();
                let data = data.in_place(spare)?;
                let (len, element) = (data.len(), reducer.raw_size());
                let subrings = position.all_reduce(len / element, element);
                if len >= position.size * element {
                    return queued.run_subrings(group, subrings, Some(*reducer), data).await;
                }
                let mut padded = data.to_vec();
                padded.resize(position.size * element, 0);
                queued.run_subrings(group, subrings, Some(*reducer), &mut padded).await?;
                data.copy_from_slice(&padded[..len]);
                Ok(())
            }
            Collective::AllGather { input, output, parts } => {
                let own = parts.of(position.rank);
                let (len, subrings) = (own.len(), position.all_gather(own.len()));
                if !input.is_empty() {
                    output[own].copy_from_slice(input);
                }
                if let Slices::One(output) = output {
                    return queued.run_subrings(group, subrings, None, output).await;
                }
                // MLX's transfers are laid out over one buffer. `admit` has seen that the parts are even.
                let ranks = || (0..position.size).map(|rank| parts.of(rank));
                let mut joined = ranks().map(|part| &output[part]).collect::<Vec<_>>().concat();
                queued.run_subrings(group, subrings, None, &mut joined).await?;
                for (rank, part) in ranks().enumerate() {
                    output[part].copy_from_slice(&joined[rank * len..][..len]);
                }
                Ok(())
            }
            // MLX's ranks do not meet in a barrier when they join, and `admit` refuses the user's.
            Collective::Barrier if call.fingerprint.is(Kind::Join) => Ok(()),
            _ => Err(unsupported(call.fingerprint.name()).into()),
        }
    }
}

impl MlxRing {
    /// Refuses a message call that would need an envelope.
    pub(crate) fn refuse(&self, what: &str) -> ErrorKind {
        unsupported(what)
    }

    /// Queues a collective as it is called, and not only when it runs, because a message that is sent
    /// after it must not get ahead of it on the wire.
    pub(crate) fn admit(&self, call: &Call) -> Result<(), ErrorKind> {
        let fingerprint = call.fingerprint;
        if [Kind::AllReduce, Kind::Any, Kind::All].into_iter().any(|kind| fingerprint.is(kind)) {
            match fingerprint.reduction() {
                Some((dtype, _)) if dtype.is_floating() && fingerprint.is_ascending() => {
                    return Err(unsupported(fingerprint));
                }
                Some((dtype, Op::Sum | Op::Max | Op::Min)) if dtype != Dtype::ComplexF64 => {}
                _ => return Err(unsupported(fingerprint)),
            }
        } else if !fingerprint.is(Kind::AllGather) {
            return Err(unsupported(fingerprint.name()));
        }
        lock(&self.state).queue.push_back((CallId::Collective(call.seq), Streams::ALL));
        Ok(())
    }

    pub(crate) async fn send<T: Plain>(
        &self,
        group: &Group,
        data: &[T],
        dest: usize,
        tag: u32,
    ) -> OpResult {
        let (side, bytes) = (self.side_of(Some(dest), Some(tag), Side::Right)?, bytes_of(data));
        let mut stripes = self.position.stripes(bytes.len());
        let advance = |sockets: &mut Sockets| {
            advance_stripes(&mut stripes, |connection, stripe| {
                if stripe.start == 0 {
                    sockets.check_open(side)?;
                }
                sockets.write(side, connection, &bytes[stripe])
            })
        };
        self.queue_message(Streams::one(side, PollFlags::OUT)).run(group, None, advance).await
    }

    /// Once `cancel` is set, it gives up unless it has moved a byte already.
    pub(crate) async fn recv<T: Plain>(
        &self,
        group: &Group,
        buffer: &mut [T],
        spec: RecvSpec,
        cancel: Option<&AtomicBool>,
    ) -> OpResult<Status> {
        let (side, count) = (self.side_of(spec.source, spec.tag, Side::Left)?, buffer.len());
        let (mut stripes, mut buffer) =
            (self.position.stripes(size_of_val(buffer)), Writable::new(buffer));
        let advance = |sockets: &mut Sockets| {
            advance_stripes(&mut stripes, |connection, stripe| {
                sockets.read(side, connection, &mut buffer.bytes()[stripe])
            })
        };
        self.queue_message(Streams::one(side, PollFlags::IN)).run(group, cancel, advance).await?;
        Ok(Status {
            source: self.position.neighbour(side),
            tag: 0,
            count,
            bytes: count * size_of::<T>(),
        })
    }

    /// The side that a message uses. In a ring of two the peer is on both, and `first` counts.
    fn side_of(&self, peer: Option<usize>, tag: Option<u32>, first: Side) -> OpResult<Side> {
        let refuse = |what: &str| OpError::Local(unsupported(what).into());
        // Ignoring a tag could hand a receive the wrong message.
        if let Some(tag @ 1..) = tag {
            return Err(refuse(&format!("tag {tag}")));
        }
        let (own, peer) =
            (self.position.rank, peer.ok_or_else(|| refuse("a receive from any source"))?);
        self.position.side_of(peer, first).ok_or_else(|| {
            refuse(&format!("a message between ranks that are no neighbours ({own} and {peer})"))
        })
    }
}

impl Queued<'_> {
    async fn run_subrings(
        self,
        group: &Group,
        subrings: Vec<Subring>,
        reducer: Option<Reducer<'_>>,
        data: &mut [u8],
    ) -> OpResult {
        let mut subrings: Vec<_> =
            subrings.into_iter().map(|it| SubringTransfer::new(it, reducer)).collect();
        let advance = |sockets: &mut Sockets| {
            subrings
                .iter_mut()
                .try_fold(true, |all, subring| Ok(all & subring.advance(sockets, data)?))
        };
        self.run(group, None, advance).await
    }

    /// Waits for the call's turn on its streams, and then calls `advance` until that returns true. It
    /// heeds `cancel` until it has moved its first byte.
    async fn run(
        self,
        group: &Group,
        mut cancel: Option<&AtomicBool>,
        mut advance: impl FnMut(&mut Sockets) -> Result<bool, SocketError>,
    ) -> OpResult {
        let MlxRing { position, op_timeout, peer_timeout, .. } = *self.ring;
        let neighbour = |side| group.peer(position.neighbour(side));
        // How long the call has run, and how long since it last moved a byte.
        let (mut polled_at, mut total, mut silence) =
            (Instant::now(), Duration::ZERO, Duration::ZERO);
        until(|| {
            if cancel.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
                return Some(Err(OpError::Local(ErrorKind::Cancelled.into())));
            }
            let (result, has_moved, blocked_on) = self.with_sockets(|sockets| {
                let before = sockets.moved;
                (advance(sockets), sockets.moved != before, sockets.blocked_on(self.streams))
            })?;
            cancel = cancel.filter(|_| !has_moved);
            // This process's own pauses do not count, so that suspending a whole job is harmless.
            let step =
                std::mem::replace(&mut polled_at, Instant::now()).elapsed().min(LONGEST_STEP);
            (total, silence) =
                (total + step, if has_moved { Duration::ZERO } else { silence + step });
            let cause = match (result, op_timeout.filter(|&limit| total >= limit)) {
                (Ok(true), _) => return Some(Ok(())),
                (Ok(false), Some(after)) => {
                    ErrorKind::Timeout { missing: vec![neighbour(blocked_on?)], after }
                }
                (Ok(false), None) if silence < peer_timeout => return None,
                (Ok(false), None) => {
                    ErrorKind::PeerSilent { peer: neighbour(blocked_on?), silence: peer_timeout }
                }
                (Err(SocketError::Closed(side)), _) => {
                    ErrorKind::PeerLeft { peer: neighbour(side), unmatched: None }
                }
                (Err(SocketError::Altered(side)), _) => ErrorKind::PeerUnreachable {
                    peer: neighbour(side),
                    reason: LinkError::Altered.to_string(),
                },
                (Err(SocketError::OtherBackend), _) => super::connect::other_backend(),
            };
            // Closed before this call leaves the queue. The next call could otherwise use the streams,
            // which are now out of step, and its bytes would be taken for this one's.
            self.ring.close();
            Some(Err(cause.into()))
        })
        .await
    }
}
