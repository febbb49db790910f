//! Open MPI's `mpirun`, which offers PMIx and no PMI.

use super::{ReadOutcome, needs_rendezvous, pmix, read_identity, read_local};
use crate::contract::Launcher;
use crate::error::Result;
use crate::meeting::Meeting;
use crate::settings::JobId;
use crate::vars::Vars;

const RANK: &str = "OMPI_COMM_WORLD_RANK";
const SIZE: &str = "OMPI_COMM_WORLD_SIZE";
const LOCAL_RANK: &str = "OMPI_COMM_WORLD_LOCAL_RANK";
const LOCAL_SIZE: &str = "OMPI_COMM_WORLD_LOCAL_SIZE";

pub(super) const VARIABLES: &[&str] = &[RANK, SIZE, LOCAL_RANK, LOCAL_SIZE];

pub(super) fn read(vars: &Vars, use_pmi: bool) -> Result<ReadOutcome> {
    let Some(because) = vars.first_set(VARIABLES) else { return Ok(ReadOutcome::Absent) };
    let mut contract = read_identity(Launcher::OpenMpi, vars, [RANK, SIZE], because)?;
    read_local(&mut contract, vars, [LOCAL_RANK, LOCAL_SIZE])?;
    let namespace = vars.text("PMIX_NAMESPACE")?;
    contract.job_id = namespace.and_then(JobId::lossy);

    let meeting = match namespace {
        _ if use_pmi => pmix(vars, RANK),
        Some(launch) if contract.local_world == contract.world => {
            Ok(Meeting::derived("localhost", launch, contract.rank == 0))
        }
        _ => Err(needs_rendezvous()),
    };
    Ok(ReadOutcome::rank(contract, meeting))
}
