//! `mlx.launch`, whose three backends each describe the world in their own way.

use std::fs::File;
use std::io::Read;

use serde_json::Value;

use super::{Reading, jaccl, read_endpoint, read_identity, read_size};
use crate::{Backend, Contract, Endpoint, Launcher, MAX_WORLD, Meeting, Rendezvous, Result, Vars};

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

const MAX_FILE_BYTES: u64 = 16 << 20;

pub(super) fn read(vars: &Vars, backend: Option<Backend>) -> Result<Reading> {
    let Some(because) = vars.first_set(VARIABLES) else { return Ok(Reading::Absent) };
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
    Ok(Reading::rank(contract, endpoint.map(|at| Meeting::At(Rendezvous::Tcp(at)))))
}

fn ring(vars: &Vars, rank: usize) -> Result<Reading> {
    let rows = read_rows(vars, HOST_FILE)?;
    let mut contract = listed_in(vars, HOST_FILE, (RANK, rank), rows.len())?;
    if rows.is_empty() {
        return Ok(Reading::rank(contract, Ok(Meeting::Alone)));
    }
    for (rank, row) in rows.iter().enumerate() {
        let fault = |why| vars.invalid(HOST_FILE, format!("the entry for rank {rank}: {why}"));
        contract.ring.push(addresses(row).map_err(fault)?);
    }

    let mut hosts: Vec<_> =
        contract.ring.iter().map(|row| row[0].host.to_ascii_lowercase()).collect();
    let here = hosts[rank].clone();
    contract.local_rank = Some(hosts[..rank].iter().filter(|&host| *host == here).count());
    contract.local_world = Some(hosts.iter().filter(|&host| *host == here).count());
    hosts.truncate(hosts.iter().position(|host| *host == here).unwrap_or(0));
    hosts.sort_unstable();
    hosts.dedup();
    contract.node = Some(hosts.len());

    let meeting = Meeting::At(Rendezvous::Tcp(contract.ring[0][0].clone()));
    Ok(Reading::rank(contract, Ok(meeting)))
}

fn addresses(row: &Value) -> Result<Vec<Endpoint>, String> {
    let expected = || "expected a list of \"IP:PORT\" strings".to_owned();
    let row = row.as_array().filter(|row| !row.is_empty()).ok_or_else(expected)?;
    let parse = |text: &str| text.parse().map_err(|why| format!("{text:.80}: {why}"));
    row.iter().map(|address| parse(address.as_str().ok_or_else(expected)?)).collect()
}

/// The contract of a world that has one rank for each row of a file.
pub(super) fn listed_in(
    vars: &Vars,
    file: &'static str,
    (rank_name, rank): (&'static str, usize),
    rows: usize,
) -> Result<Contract> {
    let world = rows.max(1);
    if rank >= world {
        let reason = format!("{file}={:?} lists {rows} ranks", vars.shown(file));
        return Err(vars.invalid(rank_name, reason));
    }
    if read_size(vars, WORLD)?.is_some_and(|stated| stated != world) {
        return Err(vars.invalid(WORLD, format!("{file} lists {rows} ranks")));
    }
    Ok(Contract::new(Launcher::Mlx, rank, Some(world)))
}

/// The rows of the JSON list in the file that `name` points to. For one rank the file is blank.
pub(super) fn read_rows(vars: &Vars, name: &'static str) -> Result<Vec<Value>> {
    let path = vars.text(name)?.unwrap_or_default();
    let mut text = String::new();
    let length = File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| vars.invalid(name, format!("cannot read this file: {error}")))?;
    if length as u64 > MAX_FILE_BYTES {
        return Err(vars.invalid(name, format!("the file is over {} MiB", MAX_FILE_BYTES >> 20)));
    }
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    match serde_json::from_str(text) {
        Ok(Value::Array(rows)) if (1..=MAX_WORLD).contains(&rows.len()) => Ok(rows),
        Ok(_) => Err(vars.invalid(name, "expected a JSON list with one entry for each rank")),
        Err(error) => Err(vars.invalid(name, format!("the file is not JSON: {error}"))),
    }
}
