//! The host calls that a device communicator makes. They go by the name and the line of the user's
//! call that they serve, so that errors speak of that call.

use std::sync::Arc;
use std::time::Instant;

use super::{Communicator, Request};
use crate::backend::{Collective, Parts};
use crate::reduce::{Dtype, Op, Order};
use crate::runtime::{CommState, Wanted};
use crate::types::{Call, Result};

impl Communicator {
    pub(crate) fn state(&self) -> &Arc<CommState> {
        self.comm()
    }

    pub(crate) fn reduction_order(&self) -> Order {
        self.order
    }

    /// Every rank's `record`, one after another.
    pub(crate) fn all_gather_by(
        &self,
        deadline: Instant,
        call: Call,
        record: &[u8],
    ) -> Result<Vec<u8>> {
        let mut all = vec![0; record.len() * self.size()];
        let parts = Parts::Even(record.len());
        let work = Ok(Collective::AllGather { input: record, output: &mut all, parts });
        let limit = Some(deadline.saturating_duration_since(Instant::now()));
        self.block_on(self.comm().perform_within(limit, call.fingerprint, call.site, work, false))?;
        Ok(all)
    }

    /// Starts to find the greatest of each word over all ranks.
    pub(crate) fn start_maximum(&self, call: Call, mut words: Vec<u64>) -> Request<Vec<u64>> {
        let comm = Arc::clone(self.comm());
        self.start_owned(true, Arc::default(), async move {
            let op = super::operator::resolve_built_in(Dtype::U64, Op::Max, Order::Tree, 1);
            let data = bytemuck::cast_slice_mut(&mut words);
            let work = op.reducer.map(|reducer| Collective::Reduce { data, reducer, root: None });
            comm.perform(call.fingerprint, call.site, work, true).await?;
            Ok(words)
        })
    }

    /// Sends `bytes` in the background. It is no error if `peer` has left, and any other error fails
    /// the communicator by itself.
    pub(crate) fn post(&self, call: Call, bytes: Vec<u8>, peer: usize, tag: u32) {
        let comm = Arc::clone(self.comm());
        drop(self.start_owned(true, Arc::default(), async move {
            let _ = comm.send(&bytes, peer, tag, &call).await;
            Ok(())
        }));
    }

    /// Starts to receive the next bytes that `peer` sends with `tag`.
    pub(crate) fn start_listening(&self, call: Call, peer: usize, tag: u32) -> Request<Vec<u8>> {
        let (comm, cancel) = (Arc::clone(self.comm()), Arc::default());
        self.start_owned(false, Arc::clone(&cancel), async move {
            let wanted = Wanted { source: Some(peer), tag: Some(tag), is_cancelled: Some(&cancel) };
            Ok(comm.receive_vec(wanted, &call).await?.0)
        })
    }

    fn start_owned<T: Send + 'static>(
        &self,
        must_complete: bool,
        cancel: Arc<std::sync::atomic::AtomicBool>,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Request<T> {
        // SAFETY: the operation borrows nothing.
        unsafe { Request::start(self, must_complete, None, cancel, operation) }
    }
}
