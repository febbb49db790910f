//! How a communicator comes to be, and how the control thread learns that it has come or gone.
//!
//! Joining, splitting, spawning, merging and shrinking differ in where the group comes from, and in
//! whether its members are known to be running and connected. Those of a split have just made a
//! collective together, so forming it involves no peer, no other thread and no system call.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};

use super::CommState;
use super::wait::Awaiting;
use crate::backend::{Backend, Collective, OpResult};
use crate::control::Command;
use crate::progress::until;
use crate::runtime::ProcessState;
use crate::types::{Call, Cause, ErrorKind, Group};
use crate::util::lock;

/// How long a rank that could not form a communicator waits for its neighbours to connect.
const NEIGHBOUR_GRACE: Duration = Duration::from_secs(1);

impl CommState {
    /// Forms a communicator whose members have just made a collective together. A peer may use it before
    /// this rank has formed it: the links keep what that peer sends.
    pub(crate) fn form_locally(process: &Arc<ProcessState>, group: Group) -> Arc<Self> {
        let backend = Box::new(process.protocol.backend(&group));
        let comm = Self::register(process, group);
        comm.queue.lock().backend = Some(backend);
        comm
    }

    /// Forms any other communicator. Collective. It ends with the backend's barrier, so if it succeeds the
    /// other members have formed the communicator too. If not, the communicator has failed.
    pub(crate) fn form(
        process: &Arc<ProcessState>,
        group: Group,
        call: Call,
        limit: Option<Duration>,
    ) -> (Arc<Self>, Result<(), ErrorKind>) {
        let (rank, size) = (group.rank, group.size());
        let comm = Self::register(process, group);
        comm.queue.lock().running = Some(call);
        let result = comm.block_on(async {
            comm.wait(&call, Awaiting::Everyone, limit, pin!(comm.start_backend(&call))).await
        });
        match result {
            Ok(()) => tracing::debug!(rank, size, by = %call, "formed a communicator"),
            // A neighbour that is still joining has no connection on which to hear the cause. If this
            // process left now, that neighbour would find it gone, and blame it.
            Err(_) => _ = comm.when_connected().recv_timeout(NEIGHBOUR_GRACE),
        }
        (comm, result)
    }

    /// The one constructor. The communicator has no backend yet.
    fn register(process: &Arc<ProcessState>, group: Group) -> Arc<Self> {
        let context = group.context;
        let (children, failure, queue, has_deadlines, shrinks, unclaimed) = Default::default();
        let comm = Arc::new(Self {
            group,
            process: process.clone(),
            children,
            failure,
            own_error: Default::default(),
            queue,
            has_deadlines,
            shrinks,
            unclaimed,
        });
        lock(&process.comms).insert(context, Arc::downgrade(&comm));
        process.control.replay(context);
        comm.check_members();
        comm
    }

    /// The last step of closing. From here on, the control thread answers the peers that wait for this rank.
    pub(super) fn unregister(&self) {
        let (Self { group, process, .. }, context) = (self, self.group.context);
        // No peer can wait in vain if there is none, nor in a meeting, whose one call this rank has made.
        if group.size() > 1 && !group.is_meeting() {
            let entered = self.queue.lock().entered;
            lock(&process.control.closed).insert(context, (group.rank, entered));
        }
        lock(&process.comms).remove(&context);
        lock(&process.control.segments).remove(&context);
        process.control.replay(context);
    }

    #[cfg(test)]
    pub(crate) fn has_segment(&self) -> bool {
        matches!(self.queue.lock().backend.as_deref(), Some(crate::backend::AnyBackend::Shm(_)))
    }

    async fn start_backend(&self, call: &Call) -> OpResult {
        let connected = self.when_connected();
        let mut backend = Box::new(self.process.protocol.open_backend(&self.group).await?);
        // Until the neighbours are connected, nobody would notice if this process died.
        until(|| (connected.try_recv() == Err(TryRecvError::Disconnected)).then_some(())).await;
        backend.run(&self.group, call, &mut Collective::Barrier).await?;
        let mut queue = self.queue.lock();
        (queue.backend, queue.running) = (Some(backend), None);
        Ok(())
    }

    /// A channel that disconnects once the control thread is connected to all its neighbours.
    fn when_connected(&self) -> Receiver<()> {
        let (sender, receiver) = crossbeam_channel::bounded(0);
        self.process.control.send(Command::NotifyWhenConnected(sender));
        receiver
    }

    /// Catches up with the failures that came before the process knew of this communicator.
    fn check_members(&self) {
        if let Some(fatal_error) = self.process.fatal_error.get() {
            self.fail_local(fatal_error.clone());
        }
        if let Some(cause) = Cause::among(&self.group) {
            self.fail(cause);
        }
    }
}
