//! Open MPI's `mpirun`, which offers PMIx and no PMI.

use super::{ReadOutcome, pmix_or_one_host, read_identity, read_local};
use crate::error::Result;
use crate::launcher::Launcher;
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
    contract.job_id = vars.text("PMIX_NAMESPACE")?.and_then(JobId::lossy);
    let meeting = pmix_or_one_host(vars, &contract, None, use_pmi, RANK);
    Ok(ReadOutcome::rank(contract, meeting))
}
