//! The one constructor of communicators. Joining, splitting, spawning, merging and shrinking differ
//! only in where the roster comes from.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::CommState;
use super::wait::Awaiting;
use crate::backend::{Collective, Engine, OpError};
use crate::control::Command;
use crate::progress;
use crate::progress::until;
use crate::types::{Call, ErrorKind, Group, Result};
use crate::util::lock;

/// How long a rank whose joining failed waits for its neighbours to connect.
const SPREAD: Duration = Duration::from_secs(1);

impl CommState {
    /// Collective over the roster. If it succeeds, every member has formed the group too. If not, the
    /// group has failed.
    pub(crate) fn form(
        group: Group,
        call: Call,
        limit: Option<Duration>,
    ) -> (Arc<Self>, Result<(), ErrorKind>) {
        let (rank, size) = (group.rank, group.size());
        let ranks =
            group.members.iter().enumerate().map(|(rank, member)| (member.id, rank)).collect();
        let comm = Arc::new(Self {
            group,
            ranks,
            failure: OnceLock::new(),
            queue: Mutex::default(),
            shrinks: Default::default(),
            splits: 0.into(),
        });
        let process = &comm.group.process;
        process.register(&comm);
        process.tell_control(Command::Review(comm.group.context()));
        comm.check_members();

        lock(&comm.queue).running = Some(call);
        let result = {
            let start = std::pin::pin!(comm.start_engine(&call));
            progress::block_on(process, comm.watch(&call, Awaiting::Everyone, limit, start))
        };
        let result = result.map_err(|kind| comm.fail_with(kind)).map(|engine| {
            let mut queue = lock(&comm.queue);
            (queue.engine, queue.running) = (Some(engine), None);
        });
        match result {
            Ok(()) => tracing::debug!(rank, size, by = %call, "formed a communicator"),
            Err(_) => comm.spread_failure(),
        }
        (comm, result)
    }

    /// A neighbour that is still joining has no connection on which to hear the cause. If this
    /// process left now, that one would find it gone, and blame it.
    fn spread_failure(&self) {
        let (signal, watched) = crossbeam_channel::bounded(0);
        self.group.process.tell_control(Command::WhenWatched(signal));
        let _ = watched.recv_timeout(SPREAD);
    }

    async fn start_engine(&self, call: &Call) -> Result<Box<Engine>, OpError> {
        // Once the neighbours are connected, whatever happens to this process is seen and spread.
        let (signal, watched) = crossbeam_channel::bounded(0);
        self.group.process.tell_control(Command::WhenWatched(signal));
        let mut engine = Box::new(Engine::new(&self.group).await?);
        until(|| {
            (watched.try_recv() == Err(crossbeam_channel::TryRecvError::Disconnected)).then_some(())
        })
        .await;
        // MLX's ranks make no such call.
        if self.mlx_ring().is_none() {
            engine.run(&self.group, call, &mut Collective::Barrier).await?;
        }
        Ok(engine)
    }
}
