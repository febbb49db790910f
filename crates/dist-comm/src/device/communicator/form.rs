//! Forms a device communicator from a host communicator.
//!
//! Each rank first opens its GPU, loads NCCL and allocates its scratch memory, and then all ranks
//! exchange the outcome. So if one lacks a GPU or NCCL the others name it at once, and no rank
//! enters NCCL's initialization, where it would wait, unless all of them will.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_env::Settings;
use dist_rdzv::guest::with_signals_blocked;
use serde::{Deserialize, Serialize};

use super::plan::{ALIGNMENT, DEFAULT_SCRATCH, Planner};
use super::session::{Resources, SessionGuard};
use crate::api::Communicator;
use crate::device::gpu::{CallersContext, failed_to};
use crate::device::nccl::{Library, UniqueId, Version};
use crate::device::{Gpu, driver};
use crate::reduce::Order;
use crate::types::{Call, ErrorKind, Group, Party, Result};
use crate::util::digest;

/// Each rank's encoded [`RankInfo`], or its error text, is padded to this length.
const RECORD_BYTES: usize = 1024;
const MAX_REASON: usize = RECORD_BYTES - 8;
/// NCCL expects to reach every GPU of its host, also one that this process cannot see.
const HIDDEN_GPUS: &str = "; each rank of this host sees only its own GPU, and NCCL fails if the \
    others are closed to it, as by srun's --gpus-per-task; use --gpus-per-node, or --gpu-bind=none";

/// How to form a [`DeviceComm`](super::DeviceComm).
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceOptions {
    device: Option<usize>,
    timeout: Duration,
    pub(super) deadline: Option<Instant>,
    scratch_bytes: usize,
    is_blocking: bool,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            device: None,
            timeout: Settings::DEFAULT_INIT_TIMEOUT,
            deadline: None,
            scratch_bytes: DEFAULT_SCRATCH,
            is_blocking: false,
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

    /// How much of the GPU's memory to keep for reductions in tree order. A buffer that needs more goes
    /// in rounds. The default is 64 MiB. All ranks must give the same, and at least 128 bytes for each
    /// rank. Up to 8 KiB for each rank is kept even if this is less.
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    /// Whether to run NCCL in its blocking mode, which makes each call quicker to queue. The default
    /// is nonblocking mode, in which NCCL starts a thread for every launch.
    ///
    /// The promise about failures is then weaker. NCCL cannot be aborted while a thread is inside
    /// it, and a blocking call stays inside while it forms, connects a new peer, or waits for room
    /// behind earlier calls. If a rank is lost meanwhile, this rank prints the failure and may never
    /// return, whatever the timeouts. All other failures are still errors.
    pub fn blocking(self, is_blocking: bool) -> Self {
        Self { is_blocking, ..self }
    }
}

/// What a rank that is ready tells the others.
#[derive(Serialize, Deserialize)]
struct RankInfo {
    version: Version,
    scratch_bytes: usize,
    /// Whether its reductions are in tree order, unless a call says otherwise.
    needs_tree: bool,
    /// Equal for the ranks that NCCL takes to be on one host.
    host: u64,
    /// Equal for ranks on one GPU, which NCCL would refuse. `None` if NCCL is set to allow that.
    gpu: Option<u64>,
    visible_gpus: usize,
    /// NCCL's unique id on rank 0, and empty on the others.
    id: Vec<u8>,
}

pub(super) fn form(
    host: &Communicator,
    options: &DeviceOptions,
    call: Call,
) -> Result<Arc<SessionGuard>> {
    host.refuse_if_inherited()?;
    let deadline = options.deadline.unwrap_or_else(|| Instant::now() + options.timeout);
    let comm = host.comm();
    // The driver and NCCL start threads of their own here.
    let (info, resources) = match with_signals_blocked(|| prepare(host, options)) {
        Ok((info, resources)) => (Ok(info), Ok(resources)),
        Err(kind) => (Err(kind.to_string()), Err(comm.error(kind, Some(call)))),
    };
    let infos = all_gather_info(host, info, deadline, call);
    // Freeing the resources makes their context current, so this must outlive them.
    let _callers = resources.is_ok().then(CallersContext::keep);
    let (mut resources, infos) = (resources?, infos?);
    let (id, infos) = validate(&comm.group, infos).map_err(|kind| comm.error(kind, Some(call)))?;
    let neighbours: Vec<_> = infos.iter().filter(|it| it.host == infos[host.rank()].host).collect();
    if neighbours.len() > 1 && neighbours.iter().all(|info| info.visible_gpus == 1) {
        resources.library.cuda_advice = HIDDEN_GPUS;
    }

    let private = host.duplicate()?;
    private.comm().keep_quiet();
    let session = SessionGuard::start(private, resources)?;
    session.connect(id, options.is_blocking, deadline, call)?;
    SessionGuard::close_at_exit();
    if host.size() > 1 && infos.iter().any(|info| info.needs_tree) {
        session.greet(deadline, call)?;
    }
    Ok(session)
}

fn prepare(
    host: &Communicator,
    options: &DeviceOptions,
) -> Result<(RankInfo, Resources), ErrorKind> {
    let (scratch_bytes, least) = (options.scratch_bytes, ALIGNMENT as usize * host.size());
    if scratch_bytes < least {
        return Err(ErrorKind::InvalidArgument(format!(
            "{scratch_bytes} bytes of scratch are too few; {} ranks need {least}",
            host.size()
        )));
    }
    driver::check_version().map_err(ErrorKind::Unsupported)?;
    let visible_gpus = driver::count().map_err(ErrorKind::Unsupported)?;
    let index = options.device.unwrap_or(host.local_rank() % visible_gpus);
    let gpu = Gpu::open(index).map_err(|error| error.kind().clone())?;
    let _callers = CallersContext::keep();
    let library = Library::load().map_err(ErrorKind::Unsupported)?;
    let uuid = gpu.context().uuid().map_err(failed_to("identify the GPU"))?;
    let allocated = scratch_bytes.max(Planner::least_scratch(host.size()) as usize);
    let resources = Resources::new(gpu, library, allocated)
        .map_err(failed_to("allocate the scratch memory"))?;
    let library = &resources.library;
    let id = (host.rank() == 0).then(|| library.unique_id()).transpose().map_err(|failure| {
        ErrorKind::system("make an id for NCCL", std::io::Error::other(failure.text))
    })?;
    // NCCL takes ranks with different `NCCL_HOSTID`s to be on different hosts.
    let name = (&host.group().members[host.rank()].host_name, std::env::var_os("NCCL_HOSTID"));
    let info = RankInfo {
        version: library.version,
        scratch_bytes,
        needs_tree: host.settings.order != Order::Any,
        host: digest(format!("{name:?}").as_bytes()),
        gpu: (!library.lets_ranks_share_a_gpu()).then(|| digest(bytemuck::cast_slice(&uuid.bytes))),
        visible_gpus,
        id: id.map(Vec::from).unwrap_or_default(),
    };
    Ok((info, resources))
}

/// Returns every rank's `info`. A rank that is not ready sends the reason instead.
fn all_gather_info(
    host: &Communicator,
    info: Result<RankInfo, String>,
    deadline: Instant,
    call: Call,
) -> Result<Vec<Result<RankInfo, String>>> {
    let info = info.map_err(|why| why[..why.floor_char_boundary(MAX_REASON)].to_owned());
    let mut record = postcard::to_stdvec(&info).unwrap_or_default();
    record.resize(RECORD_BYTES, 0);
    let records = host.all_gather_by(deadline, call, &record)?;
    let read = |record| postcard::from_bytes(record).unwrap_or_else(|_| Err(unreadable()));
    Ok(records.chunks(RECORD_BYTES).map(read).collect())
}

/// Checks that all ranks are ready and compatible, and returns NCCL's unique id and their infos. All
/// ranks have the same `infos`, so either all succeed or all fail.
fn validate(
    group: &Group,
    infos: Vec<Result<RankInfo, String>>,
) -> Result<(UniqueId, Vec<RankInfo>), ErrorKind> {
    let failed = |rank, reason| ErrorKind::PeerFailed { peer: group.peer(rank), reason };
    let infos =
        infos.into_iter().enumerate().map(|(rank, info)| info.map_err(|why| failed(rank, why)));
    let infos = infos.collect::<Result<Vec<_>, _>>()?;
    let agree = |describe: fn(&RankInfo) -> String| {
        Party::agree(group.rank, infos.len(), |it| group.peer(it), |it| describe(&infos[it]))
    };
    agree(|info| format!("has NCCL {}", info.version))?;
    agree(|info| format!("asked for {} bytes of scratch", info.scratch_bytes))?;
    let mut gpu_users = HashMap::new();
    for (rank, info) in infos.iter().enumerate() {
        if let Some(other) = info.gpu.and_then(|gpu| gpu_users.insert((info.host, gpu), rank)) {
            let reason = format!(
                "it chose the GPU that rank {other} has, and NCCL needs one for each rank; start \
                 fewer ranks, or check DIST_DEVICE and CUDA_VISIBLE_DEVICES"
            );
            return Err(failed(rank, reason));
        }
    }
    Ok((infos[0].id[..].try_into().map_err(|_| failed(0, unreadable()))?, infos))
}

fn unreadable() -> String {
    "it has another version of distworld; run one build everywhere".to_owned()
}
