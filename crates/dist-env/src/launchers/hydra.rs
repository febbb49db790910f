//! MPICH's `mpiexec` (hydra), and other launchers that offer PMI-1.

use super::{ReadOutcome, needs_rendezvous, pmi_fd, read_identity, read_local};
use crate::contract::{Contract, Launcher, MAX_WORLD};
use crate::error::{Error, Result};
use crate::meeting::{Endpoint, Meeting};
use crate::var;
use crate::vars::Vars;

const LOCAL: [&str; 2] = ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"];

pub(super) const VARIABLES: &[&str] =
    &["PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_ID", "PMI_PORT", LOCAL[0], LOCAL[1]];

pub(super) fn read(vars: &Vars, use_pmi: bool) -> Result<ReadOutcome> {
    let Some(because) = vars.first_set(VARIABLES) else { return Ok(ReadOutcome::Absent) };
    // `srun --mpi=pmi2` sets the same PMI variables, but never hydra's local ones. Leave that case
    // to Slurm's reader.
    if vars.first_set(&LOCAL).is_none() && vars.has("SLURM_PROCID") {
        return Ok(ReadOutcome::Absent);
    }
    // `PMI_PORT` comes before `PMI_FD`. If both are set, the descriptor and its rank and size are
    // an outer launcher's, and describe mpiexec itself.
    if let Some(endpoint) = vars.parse("PMI_PORT")? {
        return with_port(vars, endpoint, use_pmi);
    }
    if vars.has("PMI_ID") && !vars.has("PMI_RANK") {
        return Err(vars.missing("PMI_PORT", "PMI_ID"));
    }
    let mut contract = read_identity(Launcher::Hydra, vars, ["PMI_RANK", "PMI_SIZE"], because)?;
    read_local(&mut contract, vars, LOCAL)?;
    let meeting = if use_pmi { pmi_fd(vars, "PMI_RANK") } else { Err(needs_rendezvous()) };
    Ok(ReadOutcome::rank(contract, meeting))
}

fn with_port(vars: &Vars, endpoint: Endpoint, use_pmi: bool) -> Result<ReadOutcome> {
    let rank = vars.number("PMI_ID")?.ok_or_else(|| vars.missing("PMI_ID", "PMI_PORT"))?;
    if rank >= MAX_WORLD {
        return Err(vars.invalid("PMI_ID", format!("a rank must be below {MAX_WORLD}")));
    }
    if !use_pmi {
        let reason = "under -pmi-port only PMI knows the world's size; start mpiexec without it";
        return Err(Error::Invalid { name: var::PMI, value: "off".into(), reason: reason.into() });
    }
    let mut contract = Contract::new(Launcher::Hydra, rank, None);
    read_local(&mut contract, vars, LOCAL)?;
    contract.size_source = Some(endpoint.clone());
    Ok(ReadOutcome::rank(contract, Ok(Meeting::PmiPort(endpoint))))
}
