//! A communicator's calls on the ring: which of them MLX has, and how long each may wait.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::Ring;
use super::layout::{Lane, Side};
use super::operators::Fold;
use super::sockets::{Fault, Sockets, Streams};
use super::transfer::{Pass, advance_stripes};
use crate::backend::Collective;
use crate::progress::{until, yield_now};
use crate::runtime::{CommState, Status, Wanted};
use crate::types::{Call, Error, ErrorKind, Kind, Result};

/// A waiting call is polled more often than this, so a longer gap was a pause of this process.
const LONGEST_STEP: Duration = Duration::from_millis(200);

/// One call on a group whose process has a ring.
#[derive(Clone, Copy)]
pub(crate) struct RingCall<'a> {
    ring: &'a Ring,
    comm: &'a CommState,
    call: Call,
}

impl Ring {
    pub(crate) fn call<'a>(&'a self, comm: &'a CommState, call: Call) -> RingCall<'a> {
        RingCall { ring: self, comm, call }
    }
}

impl RingCall<'_> {
    pub(crate) async fn collective(
        self,
        work: &mut Collective<'_>,
        is_background: bool,
    ) -> Result<()> {
        let (place, fingerprint) = (self.ring.place, self.call.fingerprint);
        let is = |kinds: &[Kind]| kinds.iter().any(|&kind| fingerprint.is(kind));
        match work {
            Collective::Reduce { data, .. } if is(&[Kind::AllReduce, Kind::Any, Kind::All]) => {
                let fold = fingerprint.reduction().and_then(|(dtype, op)| Fold::new(dtype, op));
                let fold = fold.ok_or_else(|| self.unsupported(fingerprint))?;
                let (len, element) = (data.len(), fold.element_size());
                let lanes = place.all_reduce(len / element, element);
                if len >= place.size * element {
                    return self.run_lanes(lanes, Some(fold), data, is_background).await;
                }
                let mut padded = data.to_vec();
                padded.resize(place.size * element, 0);
                self.run_lanes(lanes, Some(fold), &mut padded, is_background).await?;
                data.copy_from_slice(&padded[..len]);
                Ok(())
            }
            Collective::AllGather { input, output, parts } if is(&[Kind::AllGather]) => {
                output[parts.of(place.rank)].copy_from_slice(input);
                self.run_lanes(place.all_gather(input.len()), None, output, is_background).await
            }
            _ => Err(self.unsupported(fingerprint.name())),
        }
    }

    pub(crate) async fn send(self, bytes: &[u8], dest: usize, tag: u32) -> Result<()> {
        let side = self.side_of(Some(dest), Some(tag), Side::Right)?;
        let mut stripes = self.ring.place.stripes(bytes.len());
        let advance = |sockets: &mut Sockets| {
            advance_stripes(&mut stripes, |connection, stripe| {
                if stripe.start == 0 {
                    sockets.check_open(side)?;
                }
                sockets.write(side, connection, &bytes[stripe])
            })
        };
        self.run(Streams::one(side, PollFlags::OUT), None, false, advance).await
    }

    /// `bytes` are those of `count` elements.
    pub(crate) async fn receive(
        self,
        bytes: &mut [u8],
        count: usize,
        wanted: Wanted<'_>,
    ) -> Result<Status> {
        let side = self.side_of(wanted.source, wanted.tag, Side::Left)?;
        let mut stripes = self.ring.place.stripes(bytes.len());
        let advance = |sockets: &mut Sockets| {
            advance_stripes(&mut stripes, |connection, stripe| {
                sockets.read(side, connection, &mut bytes[stripe])
            })
        };
        self.run(Streams::one(side, PollFlags::IN), wanted.is_cancelled, false, advance).await?;
        Ok(Status { source: self.ring.place.neighbour(side), tag: 0, count })
    }

    /// Refuses the call. That puts nothing on the wire, so the ring goes on working.
    pub(crate) fn unsupported(self, what: impl std::fmt::Display) -> Error {
        let refusal = ErrorKind::Unsupported(format!(
            "{what} on the mlx-ring backend, which has all_reduce (sum, max and min of MLX's types), \
             all_gather, and send and recv between neighbours with tag 0; if no rank runs MLX, \
             choose the backend `any`"
        ));
        self.error(self.comm.failure().cloned().unwrap_or(refusal))
    }

    fn error(self, kind: ErrorKind) -> Error {
        self.comm.error(kind, Some(self.call))
    }

    fn side_of(self, peer: Option<usize>, tag: Option<u32>, first: Side) -> Result<Side> {
        // Ignoring a tag could hand a receive the wrong message.
        if let Some(tag @ 1..) = tag {
            return Err(self.unsupported(format!("tag {tag}")));
        }
        let peer = peer.ok_or_else(|| self.unsupported("a receive from any source"))?;
        let side = self.ring.place.side_of(peer, first);
        side.ok_or_else(|| {
            self.unsupported(format!(
                "a message between ranks that are no neighbours ({} and {peer})",
                self.ring.place.rank
            ))
        })
    }

    async fn run_lanes(
        self,
        lanes: Vec<Lane>,
        fold: Option<Fold>,
        data: &mut [u8],
        is_background: bool,
    ) -> Result<()> {
        let mut passes: Vec<_> = lanes.into_iter().map(|lane| Pass::new(lane, fold)).collect();
        let advance = |sockets: &mut Sockets| {
            passes.iter_mut().try_fold(true, |all, pass| Ok(all & pass.advance(sockets, data)?))
        };
        self.run(Streams::ALL, None, is_background, advance).await
    }

    /// Waits for `streams`, and calls `advance` until that returns true. A call can be cancelled
    /// until it has moved its first byte.
    async fn run(
        self,
        streams: Streams,
        mut is_cancelled: Option<&AtomicBool>,
        is_background: bool,
        mut advance: impl FnMut(&mut Sockets) -> Result<bool, Fault>,
    ) -> Result<()> {
        let turn = self.ring.queue(streams);
        if is_background {
            yield_now().await;
        }
        let mut wait =
            Wait { polled_at: Instant::now(), total: Duration::ZERO, silence: Duration::ZERO };
        let outcome = until(|| {
            if let Some(failure) = self.comm.failure() {
                return Some(Err(failure.clone()));
            }
            if is_cancelled.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
                return Some(Err(ErrorKind::Cancelled));
            }
            let (result, has_moved, holdup) = turn.with_sockets(|sockets| {
                let before = sockets.moved;
                (advance(sockets), sockets.moved != before, sockets.holdup(streams))
            })?;
            is_cancelled = is_cancelled.filter(|_| !has_moved);
            wait.note(has_moved);
            let cause = match result {
                Ok(true) => return Some(Ok(())),
                Ok(false) => self.check_patience(&wait, holdup?)?,
                Err(Fault::Closed(side)) => ErrorKind::PeerLeft { peer: self.neighbour(side) },
                Err(Fault::OtherBackend) => super::connect::other_backend(),
            };
            Some(Err(self.comm.fail_local(cause)))
        });
        outcome.await.map_err(|kind| self.error(kind))
    }

    fn check_patience(self, wait: &Wait, holdup: Side) -> Option<ErrorKind> {
        let options = &self.comm.group.process.options;
        if let Some(after) = options.op_timeout.filter(|&limit| wait.total >= limit) {
            return Some(ErrorKind::Timeout { missing: vec![self.neighbour(holdup)], after });
        }
        let silence = options.peer_timeout;
        (wait.silence >= silence)
            .then(|| ErrorKind::PeerSilent { peer: self.neighbour(holdup), silence })
    }

    fn neighbour(self, side: Side) -> crate::types::Peer {
        self.comm.group.peer(self.ring.place.neighbour(side))
    }
}

/// How long a call has run, less this process's own pauses, so that suspending a job is harmless.
struct Wait {
    polled_at: Instant,
    total: Duration,
    /// Since it last moved a byte.
    silence: Duration,
}

impl Wait {
    fn note(&mut self, has_moved: bool) {
        let now = Instant::now();
        let step = (now - std::mem::replace(&mut self.polled_at, now)).min(LONGEST_STEP);
        self.total += step;
        self.silence = if has_moved { Duration::ZERO } else { self.silence + step };
    }
}
