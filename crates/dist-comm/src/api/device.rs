//! The host calls that a device communicator makes. They go by the name and the line of the user's
//! call that they serve, so that errors speak of that call.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use super::{Communicator, Request};
use crate::backend::{Collective, Parts};
use crate::reduce::{Dtype, Op};
use crate::types::{Call, RecvSpec, Result};

impl Communicator {
    /// Every rank's `record`, one after another.
    pub(crate) fn all_gather_by(
        &self,
        deadline: Instant,
        call: Call,
        record: &[u8],
    ) -> Result<Vec<u8>> {
        let (mut all, parts) = (vec![0; record.len() * self.size()], Parts::Even(record.len()));
        let work = Ok(Collective::AllGather { input: record, output: &mut all, parts });
        let limit = Some(deadline.saturating_duration_since(Instant::now()));
        self.block_on(self.comm().run(limit, call.fingerprint, call.site, work, false))?;
        Ok(all)
    }

    /// Starts to find the greatest of each word over all ranks.
    pub(crate) fn start_all_reduce_max(
        &self,
        call: Call,
        mut words: Vec<u64>,
    ) -> Request<Vec<u64>> {
        let (comm, op) = (Arc::clone(self.comm()), self.caller().built_in(Dtype::U64, Op::Max, 1));
        self.start_owned(true, Arc::default(), async move {
            let (data, limit) =
                (bytemuck::cast_slice_mut(&mut words), comm.process.options.op_timeout);
            let work = op.reducer.map(|reducer| Collective::Reduce { data, reducer, root: None });
            comm.run(limit, call.fingerprint, call.site, work, true).await?;
            Ok(words)
        })
    }

    /// Sends `bytes` in the background. It is no error if `peer` has left, and any other error fails
    /// the communicator by itself.
    pub(crate) fn send_detached(&self, call: Call, bytes: Vec<u8>, peer: usize, tag: u32) {
        let comm = Arc::clone(self.comm());
        drop(self.start_owned(true, Arc::default(), async move {
            let _ = comm.send(&bytes, peer, tag, call).await;
            Ok(())
        }));
    }

    /// Starts to receive the next bytes that `peer` sends with `tag`.
    pub(crate) fn start_recv(&self, call: Call, peer: usize, tag: u32) -> Request<Vec<u8>> {
        let (comm, cancel) = (Arc::clone(self.comm()), Arc::default());
        self.start_owned(false, Arc::clone(&cancel), async move {
            let spec = RecvSpec { source: Some(peer), tag: Some(tag), cancel: Some(&cancel) };
            Ok(comm.recv_vec(spec, call).await?.0)
        })
    }

    fn start_owned<T: Send + 'static>(
        &self,
        must_complete: bool,
        cancel: Arc<AtomicBool>,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Request<T> {
        // SAFETY: the operation borrows nothing.
        unsafe { Request::start(self, must_complete, None, cancel, operation) }
    }
}
