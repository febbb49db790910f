//! A spawned child's side: joins the other children through the root's store, and then connects to
//! the parents.

use std::time::{Duration, Instant};

use dist_comm::{Communicator, InterCommunicator, Options, Result, spawning};
use dist_env::{Contract, Rendezvous, Settings, var};
use dist_rdzv::{Access, Store, StoreExchange, TcpStore};

use super::{RELEASE_KEY, REPLY_KEY, SPAWN_INFO_KEY, arrival_key};
use crate::error::Error;

/// The root serves its store before it starts the children, so a store that does not answer in this
/// time is gone, and there is no use in waiting until the deadline.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn join(
    contract: &Contract,
    settings: &Settings,
    options: Options,
    deadline: Instant,
) -> Result<(Communicator, InterCommunicator)> {
    let (Some(Rendezvous::Store(endpoint)), Some(job), Some(size)) =
        (&settings.rendezvous, &contract.job_id, contract.world)
    else {
        let reason =
            format!("{} is set, but no parent has spawned this process; unset it", var::SPAWNED);
        return Err(Error::config(reason).into());
    };
    let access =
        Access::job(job.as_str(), settings.key.clone()).encrypt(settings.encrypt == Some(true))?;
    let connect =
        || TcpStore::connect(endpoint, &access, deadline.min(Instant::now() + STORE_TIMEOUT));
    let mut store = connect()?;
    store.set(&arrival_key(contract.rank), b"here", deadline)?;
    let spawn_info = store.get(SPAWN_INFO_KEY, deadline)?.unwrap_or_default();

    let mut exchange = StoreExchange::new(connect()?, contract.rank, size);
    spawning::join(&mut exchange, options, &spawn_info, |reply| {
        if contract.rank == 0 {
            store.set(REPLY_KEY, reply, deadline)?;
        }
        Ok(store.wait(&[RELEASE_KEY.to_owned()], deadline)?)
    })
}
