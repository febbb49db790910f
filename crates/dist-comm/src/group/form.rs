//! The one constructor of communicators. Joining, splitting, spawning, merging and shrinking differ
//! only in where the roster comes from.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::Group;
use super::watch::Awaiting;
use crate::call::Call;
use crate::control::Command;
use crate::engine::{Collective, Engine, Stop};
use crate::error::{ErrorKind, Result};
use crate::lock;
use crate::process::Roster;
use crate::progress::{self, until};

/// How long a rank whose joining failed waits for its neighbours to connect.
const SPREAD: Duration = Duration::from_secs(1);

impl Group {
    /// Collective over the roster. If it succeeds, every member has formed the group too. If not, the
    /// group has failed.
    pub(crate) fn form(
        roster: Roster,
        call: Call,
        limit: Option<Duration>,
    ) -> (Arc<Self>, Result<(), ErrorKind>) {
        let (rank, size) = (roster.rank, roster.size());
        let ranks =
            roster.members.iter().enumerate().map(|(rank, member)| (member.id, rank)).collect();
        let group = Arc::new(Self {
            roster,
            ranks,
            failure: OnceLock::new(),
            journal: Mutex::default(),
            shrinks: Default::default(),
            splits: 0.into(),
        });
        let node = &group.roster.node;
        node.register(&group);
        node.tell_control(Command::Review(group.roster.context()));
        group.check_members();

        lock(&group.journal).running = Some(call);
        let result = {
            let start = std::pin::pin!(group.start_engine(&call));
            progress::block_on(node, group.watch(&call, Awaiting::Everyone, limit, start))
        };
        let result = result.map_err(|kind| group.fail_with(kind)).map(|engine| {
            let mut journal = lock(&group.journal);
            (journal.engine, journal.running) = (Some(engine), None);
        });
        match result {
            Ok(()) => tracing::debug!(rank, size, by = %call, "formed a communicator"),
            Err(_) => group.spread_failure(),
        }
        (group, result)
    }

    /// A neighbour that is still joining has no connection on which to hear the cause. If this
    /// process left now, that one would find it gone, and blame it.
    fn spread_failure(&self) {
        let (signal, watched) = crossbeam_channel::bounded(0);
        self.roster.node.tell_control(Command::WhenWatched(signal));
        let _ = watched.recv_timeout(SPREAD);
    }

    async fn start_engine(&self, call: &Call) -> Result<Box<Engine>, Stop> {
        // Once the neighbours are connected, whatever happens to this process is seen and spread.
        let (signal, watched) = crossbeam_channel::bounded(0);
        self.roster.node.tell_control(Command::WhenWatched(signal));
        let mut engine = Box::new(Engine::new(&self.roster).await?);
        until(|| {
            (watched.try_recv() == Err(crossbeam_channel::TryRecvError::Disconnected)).then_some(())
        })
        .await;
        // MLX's ranks make no such call.
        if self.mlx_ring().is_none() {
            engine.run(&self.roster, call, &mut Collective::Barrier).await?;
        }
        Ok(engine)
    }
}
