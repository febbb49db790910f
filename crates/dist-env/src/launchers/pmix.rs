//! A launcher that offers PMIx, and whose variables give a rank but no size: `prterun`, and Cray's PALS.

use super::{ReadOutcome, pmix, unsized_contract};
use crate::error::Result;
use crate::launcher::Launcher;
use crate::settings::JobId;
use crate::vars::Vars;

const RANK: &str = "PMIX_RANK";
const NAMESPACE: &str = "PMIX_NAMESPACE";

pub(super) const VARIABLES: &[&str] = &[RANK, NAMESPACE];

pub(super) fn read(vars: &Vars, use_pmi: bool) -> Result<ReadOutcome> {
    // Slurm's reader knows more about the tasks of `srun --mpi=pmix`.
    let namespace = vars.text(NAMESPACE)?.filter(|name| !name.starts_with("slurm.pmix."));
    let Some(namespace) = namespace.filter(|_| vars.has(RANK)) else {
        return Ok(ReadOutcome::Absent);
    };
    let meeting = pmix(vars, RANK)?;
    let mut contract =
        unsized_contract(Launcher::Pmix, vars, (RANK, NAMESPACE), &meeting, use_pmi)?;
    contract.job_id = JobId::lossy(namespace);
    Ok(ReadOutcome::rank(contract, Ok(meeting)))
}
