//! Reads distworld's own variables (`DIST_RANK`, `DIST_WORLD` and so on), which the supervisor or
//! the user sets.

use super::{ReadOutcome, rank_variable, read_identity, read_local};
use crate::error::Result;
use crate::launcher::Launcher;
use crate::var::{LOCAL_RANK, LOCAL_WORLD, NODE, RANK, RENDEZVOUS, WORLD};
use crate::vars::Vars;

pub(super) const VARIABLES: &[&str] = &[RANK, WORLD, LOCAL_RANK, LOCAL_WORLD, NODE];

pub(super) fn read(vars: &Vars) -> Result<ReadOutcome> {
    let Some(because) = vars.first_set(VARIABLES) else { return Ok(ReadOutcome::Absent) };
    // The size is then meant for the rank that Kubernetes gives.
    if because == WORLD && vars.has(rank_variable(Launcher::IndexedJob)) {
        return Ok(ReadOutcome::Absent);
    }
    let mut contract = read_identity(Launcher::Distworld, vars, [RANK, WORLD], because)?;
    read_local(&mut contract, vars, [LOCAL_RANK, LOCAL_WORLD])?;
    contract.node = vars.number(NODE)?;
    Ok(ReadOutcome::rank(contract, Err(vars.missing(RENDEZVOUS, WORLD))))
}
