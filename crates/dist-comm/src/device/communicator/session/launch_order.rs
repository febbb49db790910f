//! Makes the calls of all of a rank's communicators on one GPU run one after another.
//!
//! NCCL's kernels wait for their peers while they hold the GPU. If two communicators' kernels are on
//! different streams, one GPU may start the first and another the second, and neither need have room
//! for both. So each call's stream waits for an event after the previous call, whoever made it.

use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaEvent;
use dist_rdzv::guest::without_forks;

use crate::device::nccl::is_switched_on;
use crate::types::ProcessId;
use crate::util::lock;

/// The event after the latest call. The lock is held while a call is queued.
pub(super) type LaunchOrder = Mutex<Option<Arc<CudaEvent>>>;

type RankAndGpu = (ProcessId, usize);

/// By rank and GPU. Ranks that are threads of one process wait for each other, so they must not share one.
static ORDERS: Mutex<Vec<(RankAndGpu, Weak<LaunchOrder>)>> = Mutex::new(Vec::new());

/// The order that a new communicator of the rank `process` joins.
pub(super) fn join(process: ProcessId, gpu: usize) -> Arc<LaunchOrder> {
    // NCCL then starts kernels in order by itself, and still lets them overlap.
    if is_switched_on("NCCL_LAUNCH_ORDER_IMPLICIT") {
        return Arc::default();
    }
    without_forks(|| {
        let (mut orders, key) = (lock(&ORDERS), (process, gpu));
        orders.retain(|(_, order)| order.strong_count() > 0);
        let mut ours = orders.iter().filter(|(owner, _)| *owner == key);
        ours.find_map(|(_, order)| order.upgrade()).unwrap_or_else(|| {
            let order = Arc::default();
            orders.push((key, Arc::downgrade(&order)));
            order
        })
    })
}
