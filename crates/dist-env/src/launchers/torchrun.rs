//! torchrun's variables, which Kubernetes operators and shell scripts also set.

use super::{ReadOutcome, read_endpoint, read_identity, read_local, read_size};
use crate::error::Result;
use crate::launcher::Launcher;
use crate::meeting::{Meeting, Rendezvous};
use crate::settings::JobId;
use crate::var;
use crate::vars::Vars;

pub(super) const VARIABLES: &[&str] = &[
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
];

pub(super) fn read(vars: &Vars) -> Result<ReadOutcome> {
    if !vars.has("RANK") {
        return without_rank(vars);
    }
    if is_a_pod_of_several_ranks(vars) {
        return Ok(ReadOutcome::NoRank("no rank, as RANK is the index of a Kubeflow pod".into()));
    }
    let mut contract = read_identity(Launcher::Torchrun, vars, ["RANK", "WORLD_SIZE"], "RANK")?;
    read_local(&mut contract, vars, ["LOCAL_RANK", "LOCAL_WORLD_SIZE"])?;
    contract.node = vars.number("GROUP_RANK")?;
    // torchrun gives every launch with a static rendezvous the run id "none", which names no job.
    let run_id = vars.text("TORCHELASTIC_RUN_ID")?.filter(|&id| id != "none");
    contract.job_id = run_id.and_then(JobId::lossy);

    // PyTorch accepts only this spelling.
    let agent_serves = vars.text("TORCHELASTIC_USE_AGENT_STORE")? == Some("True");
    let meeting = read_endpoint(vars, ["MASTER_ADDR", "MASTER_PORT"], "WORLD_SIZE").map(|at| {
        if agent_serves { Meeting::AgentStore(at) } else { Meeting::At(Rendezvous::Tcp(at)) }
    });
    Ok(ReadOutcome::rank(contract, meeting))
}

/// A PyTorchJob sets `RANK` to the pod's index, but `WORLD_SIZE` to the number of ranks that torchrun would
/// start in all the pods. If torchrun has not run, nobody will bring those ranks.
fn is_a_pod_of_several_ranks(vars: &Vars) -> bool {
    let number = |name| vars.number::<u32>(name).ok().flatten().map(u64::from);
    let ranks = number("PET_NNODES").zip(number("PET_NPROC_PER_NODE").filter(|&each| each > 1));
    vars.first_set(&["LOCAL_RANK", var::LAUNCHER]).is_none()
        && number("RANK").is_some_and(|rank| number("PET_NODE_RANK") == Some(rank))
        && ranks.is_some_and(|(pods, each)| number("WORLD_SIZE") == Some(pods * each))
}

/// Job scripts often export `WORLD_SIZE` or `LOCAL_RANK`, and leave the rank to srun or mpirun.
fn without_rank(vars: &Vars) -> Result<ReadOutcome> {
    let world = read_size(vars, "WORLD_SIZE")?;
    let because = if world.is_some() {
        "WORLD_SIZE"
    } else if matches!(vars.number::<usize>("LOCAL_RANK"), Ok(Some(1..))) {
        "LOCAL_RANK"
    } else {
        return Ok(ReadOutcome::Absent);
    };
    Ok(ReadOutcome::Partial { error: vars.missing("RANK", because), world })
}
