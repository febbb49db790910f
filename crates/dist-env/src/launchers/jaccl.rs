//! The variables of JACCL, MLX's RDMA backend, and its matrix of devices.
//!
//! Cell `[i][j]` names the devices of rank `i` that are cabled to rank `j`.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::mlx::contract_from_rows;
use crate::contract::{Contract, MAX_WORLD};
use crate::error::Result;
use crate::json_file;
use crate::meeting::Endpoint;
use crate::rdma::{Cabling, RdmaPort};
use crate::vars::Vars;

// Each variable has a JACCL name and an MLX name. If both are set, the JACCL name is used.
pub(super) const RANK: [&str; 2] = ["JACCL_RANK", "MLX_RANK"];
pub(super) const DEVICE_FILE: [&str; 2] = ["JACCL_IBV_DEVICES", "MLX_IBV_DEVICES"];
pub(super) const COORDINATOR: [&str; 2] = ["JACCL_COORDINATOR", "MLX_JACCL_COORDINATOR"];
const RING: [&str; 2] = ["JACCL_RING", "MLX_JACCL_RING"];

#[derive(Deserialize)]
#[serde(untagged)]
enum Value {
    Null,
    String(String),
    Array(Vec<Value>),
    Other(IgnoredAny),
}

/// Reads the contract from the device matrix that the variable `file` names. Also returns the
/// coordinator's address, where the ranks meet, or the error for its absence.
pub(super) fn read(vars: &Vars, file: &'static str) -> Result<(Contract, Result<Endpoint>)> {
    let rank_name = vars.first_set(&RANK).unwrap_or(RANK[1]);
    let rank = vars.number(rank_name)?.ok_or_else(|| vars.missing(rank_name, file))?;
    let matrix = json_file::read(vars, file, parse_matrix)?;
    let mut contract = contract_from_rows(vars, file, (rank_name, rank), matrix.len())?;
    let prefers_ring = vars.first_set(&RING).is_some();
    contract.cabling =
        matrix.into_iter().nth(rank).map(|towards| Cabling { towards, prefers_ring });

    let coordinator = vars.first_set(&COORDINATOR).unwrap_or(COORDINATOR[1]);
    let endpoint = vars.parse(coordinator)?.ok_or_else(|| vars.missing(coordinator, file));
    Ok((contract, endpoint))
}

/// The rows of a device matrix. `mlx.launch` writes a blank file for a world of one, which gives no
/// rows.
pub(crate) fn parse_matrix(file: &[u8]) -> Result<Vec<Vec<Vec<RdmaPort>>>, String> {
    let rows = match json_file::parse(file, r#"[[null, "rdma_en2"], ["rdma_en2", null]]"#)? {
        None => Vec::new(),
        Some(Value::Array(rows)) if (1..=MAX_WORLD).contains(&rows.len()) => rows,
        Some(_) => return Err("expected a JSON list with one entry for each rank".to_owned()),
    };
    let size = rows.len();
    let parse_row = |(from, row): (usize, &Value)| {
        let parse = |(to, cell)| {
            parse_cell(cell).map_err(|why| format!("the entry of rank {from} for rank {to}: {why}"))
        };
        match row {
            Value::Array(cells) if cells.len() == size => {
                cells.iter().enumerate().map(parse).collect::<Result<Vec<_>, _>>()
            }
            _ => Err(format!(
                "the row of rank {from}: expected a list of {size} entries, one for each rank"
            )),
        }
    };
    let matrix = rows.iter().enumerate().map(parse_row).collect::<Result<Vec<_>, _>>()?;
    for (from, row) in matrix.iter().enumerate() {
        for to in (0..size).filter(|&to| !row[to].is_empty()) {
            if to == from {
                return Err(format!("the entry of rank {from} for itself must be null"));
            }
            if matrix[to][from].is_empty() {
                return Err(format!(
                    "rank {from} has a device for rank {to}, but rank {to} has none for rank {from}"
                ));
            }
        }
    }
    Ok(matrix)
}

fn parse_cell(cell: &Value) -> Result<Vec<RdmaPort>, String> {
    let parse = |name: &Value| match name {
        Value::String(name) => name.parse().map_err(|why| format!("\"{name:.80}\": {why}")),
        _ => Err("expected null, a device's name or a list of names".to_owned()),
    };
    match cell {
        Value::Null => Ok(Vec::new()),
        Value::Array(names) => names.iter().map(parse).collect(),
        name => Ok(vec![parse(name)?]),
    }
}
