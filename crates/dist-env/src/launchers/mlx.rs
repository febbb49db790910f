//! Reads the variables of `mlx.launch`. Each of its three backends describes the world in its own
//! way: the ring by a host file, JACCL by a matrix of RDMA devices, and NCCL by a size and an
//! address.

use super::{ReadOutcome, jaccl, read_endpoint, read_identity, read_size};
use crate::contract::Contract;
use crate::error::Result;
use crate::launcher::Launcher;
use crate::meeting::{Endpoint, Meeting, Rendezvous};
use crate::settings::Backend;
use crate::vars::Vars;
use crate::{hosts, json_file};

const RANK: &str = "MLX_RANK";
const WORLD: &str = "MLX_WORLD_SIZE";
const HOST_FILE: &str = "MLX_HOSTFILE";

pub(super) const VARIABLES: &[&str] = &[
    RANK,
    WORLD,
    HOST_FILE,
    jaccl::RANK[0],
    jaccl::DEVICE_FILE[0],
    jaccl::DEVICE_FILE[1],
    jaccl::COORDINATOR[0],
    jaccl::COORDINATOR[1],
];

pub(super) fn read(vars: &Vars, backend: Option<Backend>) -> Result<ReadOutcome> {
    let Some(because) = vars.first_set(VARIABLES) else { return Ok(ReadOutcome::Absent) };
    // As in MLX, a host file comes before a device matrix, unless RDMA is asked for by name.
    let matrix = vars.first_set(&jaccl::DEVICE_FILE);
    let matrix = matrix.filter(|_| !vars.has(HOST_FILE) || backend == Some(Backend::Rdma));
    let (mut contract, endpoint) = if let Some(file) = matrix {
        jaccl::read(vars, file)?
    } else if let Some(name) = vars.first_set(&[jaccl::RANK[0]]).filter(|_| !vars.has(RANK)) {
        return Err(vars.missing(jaccl::DEVICE_FILE[0], name));
    } else {
        let rank = vars.number(RANK)?.ok_or_else(|| vars.missing(RANK, because))?;
        match vars.first_set(&[HOST_FILE, WORLD]) {
            Some(HOST_FILE) => return ring(vars, rank),
            Some(_) => (
                read_identity(Launcher::Mlx, vars, [RANK, WORLD], RANK)?,
                read_endpoint(vars, ["NCCL_HOST_IP", "NCCL_PORT"], WORLD),
            ),
            None => {
                let coordinator = vars.first_set(&jaccl::COORDINATOR);
                let name = coordinator.map_or(HOST_FILE, |_| jaccl::DEVICE_FILE[1]);
                return Err(vars.missing(name, coordinator.unwrap_or(RANK)));
            }
        }
    };
    // Ranks that meet on loopback share a host.
    if endpoint.as_ref().is_ok_and(Endpoint::is_loopback) {
        (contract.local_rank, contract.local_world) = (Some(contract.rank), contract.world);
        contract.node = Some(0);
    }
    Ok(ReadOutcome::rank(contract, endpoint.map(|at| Meeting::At(Rendezvous::Tcp(at)))))
}

fn ring(vars: &Vars, rank: usize) -> Result<ReadOutcome> {
    let hosts = json_file::read(vars, HOST_FILE, hosts::parse)?;
    let mut contract = contract_from_rows(vars, HOST_FILE, (RANK, rank), hosts.len())?;
    let meeting = contract.set_layout(hosts);
    Ok(ReadOutcome::rank(contract, Ok(meeting)))
}

/// The contract of a world that has one rank for each row of a file.
pub(super) fn contract_from_rows(
    vars: &Vars,
    file: &'static str,
    (rank_name, rank): (&'static str, usize),
    rows: usize,
) -> Result<Contract> {
    let world = rows.max(1);
    if rank >= world {
        let reason = format!("{file}={:?} lists {rows} ranks", vars.display_value(file));
        return Err(vars.invalid(rank_name, reason));
    }
    if read_size(vars, WORLD)?.is_some_and(|stated| stated != world) {
        return Err(vars.invalid(WORLD, format!("{file} lists {rows} ranks")));
    }
    Ok(Contract::new(Launcher::Mlx, rank, Some(world)))
}
