//! MPICH's `mpiexec` (hydra), and other launchers that offer PMI-1.

use super::{
    ReadOutcome, needs_rendezvous, pmi_fd, pmix, read_identity, read_local, unsized_contract,
};
use crate::error::Result;
use crate::launcher::Launcher;
use crate::meeting::Meeting;
use crate::vars::Vars;

const LOCAL: [&str; 2] = ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"];

pub(super) const VARIABLES: &[&str] =
    &["PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_ID", "PMI_PORT", LOCAL[0], LOCAL[1]];

pub(super) fn read(vars: &Vars, use_pmi: bool) -> Result<ReadOutcome> {
    let Some(because) = vars.first_set(VARIABLES) else { return Ok(ReadOutcome::Absent) };
    // `PMI_PORT` comes before `PMI_FD`. If both are set, the descriptor and its rank and size are
    // an outer launcher's, and describe mpiexec itself.
    if let Some(server) = vars.parse("PMI_PORT")?.map(Meeting::PmiPort) {
        let mut contract =
            unsized_contract(Launcher::Hydra, vars, ("PMI_ID", "PMI_PORT"), &server, use_pmi)?;
        read_local(&mut contract, vars, LOCAL)?;
        return Ok(ReadOutcome::rank(contract, Ok(server)));
    }
    if is_sruns(vars)? {
        return Ok(ReadOutcome::Absent);
    }
    if vars.has("PMI_ID") && !vars.has("PMI_RANK") {
        return Err(vars.missing("PMI_PORT", "PMI_ID"));
    }
    let mut contract = match read_identity(Launcher::Hydra, vars, ["PMI_RANK", "PMI_SIZE"], because)
    {
        // Launchers that speak another protocol set some of these names for scripts to read.
        Err(error) if vars.first_set(&["PMI_FD", LOCAL[0], LOCAL[1]]).is_none() => {
            return Ok(ReadOutcome::Partial { error, world: None });
        }
        contract => contract?,
    };
    read_local(&mut contract, vars, LOCAL)?;
    let meeting = match use_pmi {
        true if !vars.has("PMI_FD") && vars.has("PMIX_NAMESPACE") => pmix(vars, "PMI_RANK"),
        true => pmi_fd(vars, "PMI_RANK"),
        false => Err(needs_rendezvous()),
    };
    Ok(ReadOutcome::rank(contract, meeting))
}

/// Whether the PMI variables only repeat those of a Slurm step, whose reader knows more. A launcher that
/// runs inside a step passes the step's variables on, so its own ones rule that out.
fn is_sruns(vars: &Vars) -> Result<bool> {
    let repeats = |pmi, slurm| Ok(vars.has(slurm) && vars.text(pmi)? == vars.text(slurm)?);
    Ok(vars.first_set(&[LOCAL[0], LOCAL[1], "FLUX_TASK_RANK"]).is_none()
        && repeats("PMI_RANK", "SLURM_PROCID")?
        && repeats("PMI_SIZE", "SLURM_STEP_NUM_TASKS")?)
}
