//! Forms a device communicator from a host communicator.
//!
//! Every rank prepares what it can alone, and then all swap cards. So a rank that lacks a GPU or NCCL
//! is named by the rest at once, and no rank enters NCCL's start unless all will.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_env::Settings;
use serde::{Deserialize, Serialize};

use super::gpu::failed_to;
use super::nccl::{Library, UniqueId, Version};
use super::plan::ALIGNMENT;
use super::session::{Owner, Scratch};
use super::{Gpu, driver};
use crate::api::Communicator;
use crate::types::{Call, ErrorKind, Group, Party, Result};
use crate::util::digest;

const CARD_BYTES: usize = 1024;
const MAX_REASON: usize = CARD_BYTES - 8;

/// How to form a [`DeviceComm`](super::DeviceComm).
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceOptions {
    device: Option<usize>,
    timeout: Duration,
    pub(super) deadline: Option<Instant>,
    scratch_bytes: usize,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            device: None,
            timeout: Settings::DEFAULT_INIT_TIMEOUT,
            deadline: None,
            scratch_bytes: 64 << 20,
        }
    }
}

impl DeviceOptions {
    /// This rank's GPU, as an index among those that it can see. By default the ranks of a host take
    /// the visible GPUs in turn. That default does not read `DIST_DEVICE`; the options from
    /// distworld's `Comm::device_options` do.
    pub fn device(self, index: usize) -> Self {
        Self { device: Some(index), ..self }
    }

    /// How long forming may take as a whole. The default is 120 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(crate::types::LONGEST_TIMEOUT), ..self }
    }

    /// Replaces the timeout for this forming alone, and not for a later split.
    #[doc(hidden)]
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// How much of the GPU's memory to keep for reductions in tree order, which go in rounds of this
    /// size. The default is 64 MiB. All ranks must give the same, and at least 128 bytes for each rank.
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }
}

/// What a rank that is ready tells the others.
#[derive(Serialize, Deserialize)]
struct Card {
    version: Version,
    scratch_bytes: usize,
    /// Equal for ranks that NCCL would refuse, for being on one GPU.
    seat: Option<u64>,
    /// Only rank 0 makes one.
    id: Vec<u8>,
}

pub(super) fn form(host: &Communicator, options: &DeviceOptions, call: Call) -> Result<Arc<Owner>> {
    let deadline = options.deadline.unwrap_or_else(|| Instant::now() + options.timeout);
    let comm = host.comm();
    let (card, parts) = match prepare(host, options) {
        Ok((card, parts)) => (Ok(card), Ok(parts)),
        Err(kind) => (Err(kind.to_string()), Err(comm.error(kind, Some(call)))),
    };
    let cards = swap(host, card, deadline, call);
    let ((gpu, library, scratch), cards) = (parts?, cards?);
    let id = judge(&comm.group, cards).map_err(|kind| comm.error(kind, Some(call)))?;

    let owner = Owner::start(host.duplicate()?, gpu, library, scratch)?;
    owner.connect(id, deadline, call)?;
    Owner::close_at_exit();
    // NCCL may be ready here and fail elsewhere, and all ranks should get one answer.
    owner.host.all_gather_by(deadline, call, &[0])?;
    Ok(owner)
}

fn prepare(
    host: &Communicator,
    options: &DeviceOptions,
) -> Result<(Card, (Gpu, Library, Scratch)), ErrorKind> {
    let (scratch_bytes, least) = (options.scratch_bytes, ALIGNMENT as usize * host.size());
    if scratch_bytes < least {
        return Err(ErrorKind::InvalidArgument(format!(
            "{scratch_bytes} bytes of scratch are too few; {} ranks need {least}",
            host.size()
        )));
    }
    let index = match options.device {
        Some(index) => index,
        None => host.local_rank() % driver::count().map_err(ErrorKind::Unsupported)?,
    };
    let gpu = Gpu::open(index).map_err(|error| error.kind().clone())?;
    let library = Library::load().map_err(ErrorKind::Unsupported)?;
    let scratch =
        Scratch::new(&gpu, scratch_bytes).map_err(failed_to("allocate the scratch memory"))?;
    let id = (host.rank() == 0).then(|| library.unique_id()).transpose().map_err(|failure| {
        ErrorKind::system("make an id for NCCL", std::io::Error::other(failure.text))
    })?;
    let card = Card {
        version: library.version,
        scratch_bytes,
        seat: seat(&host.comm().group, &gpu)?,
        id: id.map(Vec::from).unwrap_or_default(),
    };
    Ok((card, (gpu, library, scratch)))
}

/// Two variables of NCCL's let ranks share a GPU.
fn seat(group: &Group, gpu: &Gpu) -> Result<Option<u64>, ErrorKind> {
    let uuid = gpu.context().uuid().map_err(failed_to("identify the GPU"))?;
    let [host_id, may_share] = ["NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"].map(std::env::var_os);
    let seat = format!("{:?} {:?} {host_id:?}", uuid.bytes, group.members[group.rank].host_name);
    let may_share =
        may_share.is_some_and(|value| !matches!(value.to_string_lossy().trim(), "" | "0"));
    Ok((!may_share).then(|| digest(seat.as_bytes())))
}

/// A rank that is not ready sends its reason instead of a card.
fn swap(
    host: &Communicator,
    card: Result<Card, String>,
    deadline: Instant,
    call: Call,
) -> Result<Vec<Result<Card, String>>> {
    let card = card.map_err(|why| why[..why.floor_char_boundary(MAX_REASON)].to_owned());
    let mut record = postcard::to_stdvec(&card).unwrap_or_default();
    record.resize(CARD_BYTES, 0);
    let records = host.all_gather_by(deadline, call, &record)?;
    let read = |record| postcard::from_bytes(record).unwrap_or_else(|_| Err(unreadable()));
    Ok(records.chunks(CARD_BYTES).map(read).collect())
}

/// Every rank reaches the same verdict, since all have the same cards.
fn judge(group: &Group, cards: Vec<Result<Card, String>>) -> Result<UniqueId, ErrorKind> {
    let failed = |rank, reason| ErrorKind::PeerFailed { peer: group.peer(rank), reason };
    let cards =
        cards.into_iter().enumerate().map(|(rank, card)| card.map_err(|why| failed(rank, why)));
    let cards = cards.collect::<Result<Vec<_>, _>>()?;
    let agree = |describe: fn(&Card) -> String| {
        let side = |rank: usize| {
            let (peer, action) = (group.peer(rank), describe(&cards[rank]));
            Box::new(Party { peer, action, location: None })
        };
        let ours = side(group.rank);
        let theirs = (0..cards.len()).map(side).find(|theirs| theirs.action != ours.action);
        theirs.map_or(Ok(()), |theirs| Err(ErrorKind::Mismatch { theirs, ours }))
    };
    agree(|card| format!("has NCCL {}", card.version))?;
    agree(|card| format!("asked for {} bytes of scratch", card.scratch_bytes))?;
    let mut seats = HashMap::new();
    for (rank, card) in cards.iter().enumerate() {
        if let Some(other) = card.seat.and_then(|seat| seats.insert(seat, rank)) {
            let reason = format!(
                "it chose the GPU that rank {other} has, and NCCL needs one for each rank; start \
                 fewer ranks, or check DIST_DEVICE and CUDA_VISIBLE_DEVICES"
            );
            return Err(failed(rank, reason));
        }
    }
    cards[0].id[..].try_into().map_err(|_| failed(0, unreadable()))
}

fn unreadable() -> String {
    "it has another version of distworld; run one build everywhere".to_owned()
}
