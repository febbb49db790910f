//! Our own variables, from the supervisor or set by hand.

use super::{Reading, read_identity, read_local};
use crate::contract::Launcher;
use crate::error::Result;
use crate::var::{LOCAL_RANK, LOCAL_WORLD, NODE, RANK, RENDEZVOUS, WORLD};
use crate::vars::Vars;

pub(super) const VARIABLES: &[&str] = &[RANK, WORLD, LOCAL_RANK, LOCAL_WORLD, NODE];

pub(super) fn read(vars: &Vars) -> Result<Reading> {
    let Some(because) = vars.first_set(VARIABLES) else { return Ok(Reading::Absent) };
    let mut contract = read_identity(Launcher::Distworld, vars, [RANK, WORLD], because)?;
    read_local(&mut contract, vars, [LOCAL_RANK, LOCAL_WORLD])?;
    contract.node = vars.number(NODE)?;
    Ok(Reading::rank(contract, Err(vars.missing(RENDEZVOUS, WORLD))))
}
