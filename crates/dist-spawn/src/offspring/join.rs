//! A spawned child's way into its world.

use std::time::{Duration, Instant};

use dist_comm::{Communicator, InterCommunicator, Options, Result, spawning};
use dist_env::{Contract, Rendezvous, Settings, var};
use dist_rdzv::{Access, Store, StoreExchange, TcpStore};

use super::{INVITATION, RELEASE, REPLY, arrival};
use crate::error::Error;

/// The store is there before the children are, so one that does not answer is gone.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn join(
    contract: &Contract,
    settings: &Settings,
    options: Options,
    deadline: Instant,
) -> Result<(Communicator, InterCommunicator)> {
    let (Some(Rendezvous::Store(place)), Some(job), Some(size)) =
        (&settings.rendezvous, &contract.job_id, contract.world)
    else {
        let reason =
            format!("{} is set, but no parent has spawned this process; unset it", var::SPAWNED);
        return Err(Error::config(reason).into());
    };
    let access = Access::job(job.as_str(), settings.key.clone());
    let connect = || TcpStore::connect(place, &access, deadline.min(Instant::now() + PATIENCE));
    let mut store = connect()?;
    store.set(&arrival(contract.rank), b"here", deadline)?;
    let invitation = store.get(INVITATION, deadline)?.unwrap_or_default();

    let mut exchange = StoreExchange::new(connect()?, contract.rank, size);
    spawning::join(&mut exchange, options, &invitation, |reply| {
        if contract.rank == 0 {
            store.set(REPLY, reply, deadline)?;
        }
        Ok(store.wait(&[RELEASE.to_owned()], deadline)?)
    })
}
