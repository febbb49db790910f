//! A step that `srun` started. A batch script or a salloc shell has some of the same variables,
//! but is no rank.

use super::{ReadOutcome, check_local_rank, pmi_fd, pmix, read_identity};
use crate::contract::Contract;
use crate::error::{ParseError, Result};
use crate::launcher::Launcher;
use crate::meeting::{DERIVED_PORTS, Meeting, parse_port};
use crate::node_list::{expand_node_list, expand_task_counts};
use crate::settings::JobId;
use crate::vars::Vars;

const RANK: &str = "SLURM_PROCID";
const WORLD: &str = "SLURM_STEP_NUM_TASKS";
const STEP: &str = "SLURM_STEP_ID";
const LOCAL_RANK: &str = "SLURM_LOCALID";
const NODE: &str = "SLURM_NODEID";
const LOCAL_TASKS: &str = "SLURM_GTIDS";
const TASKS_PER_NODE: &str = "SLURM_STEP_TASKS_PER_NODE";
const NODE_LIST: &str = "SLURM_STEP_NODELIST";

pub(super) const VARIABLES: &[&str] =
    &[RANK, WORLD, STEP, LOCAL_RANK, NODE, LOCAL_TASKS, TASKS_PER_NODE, NODE_LIST];

/// Step ids from here up mark batch, interactive and external steps.
const FIRST_RESERVED_STEP: u32 = 0xFFFF_FFF0;

pub(super) fn read(vars: &Vars, use_pmi: bool) -> Result<ReadOutcome> {
    let no_rank = |why: &str| Ok(ReadOutcome::NoRank(format!("no rank, as {why}")));
    let rank: Option<usize> = vars.number(RANK)?;
    let step = match (vars.number::<u32>(STEP)?, rank) {
        (Some(FIRST_RESERVED_STEP..), _) => return no_rank("this is an interactive or batch step"),
        (Some(step), _) => step,
        (None, Some(1..)) => return Err(vars.missing(STEP, RANK)),
        (None, _) if vars.has(WORLD) => return Err(vars.missing(STEP, WORLD)),
        (None, _) if vars.has(RANK) || vars.has("SLURM_JOB_ID") => {
            return no_rank("this process is in an allocation but srun did not start it");
        }
        (None, _) => return Ok(ReadOutcome::Absent),
    };

    let mut contract = read_identity(Launcher::Slurm, vars, [RANK, WORLD], STEP)?;
    contract.node = vars.number(NODE)?;
    contract.local_rank = vars.number(LOCAL_RANK)?;
    let expected = expected_local_tasks(vars, &contract)?;
    let listed = vars.text(LOCAL_TASKS)?.map(|ranks| ranks.split(',').count());
    match (listed, expected) {
        // A batch script that was submitted from inside a step inherits that step's variables, but
        // Slurm overwrites some of them to show task 0, alone on its node. The task counts then
        // disagree in just this way.
        (Some(1), Some(2..)) if contract.rank == 0 => {
            return no_rank(
                "the step's variables were inherited from the job that submitted this one",
            );
        }
        (Some(listed), Some(expected)) if listed != expected => {
            let reason =
                format!("this lists {listed} tasks, but {TASKS_PER_NODE} gives {expected}");
            return Err(vars.invalid(LOCAL_TASKS, reason));
        }
        _ => contract.local_world = listed.or(expected),
    }
    if let (Some(rank), Some(local)) = (contract.local_rank, contract.local_world)
        && rank >= local
    {
        return Err(vars.invalid(LOCAL_RANK, format!("this node has only {local} tasks")));
    }
    check_local_rank(&contract, vars, LOCAL_RANK)?;

    let launch = vars.text("SLURM_JOB_ID")?.map(|job| format!("slurm-{job}.{step}"));
    contract.job_id = launch.as_deref().and_then(JobId::lossy);
    let meeting = match vars.text("SLURM_MPI_TYPE")? {
        Some("pmi2") if use_pmi => pmi_fd(vars, "SLURM_MPI_TYPE"),
        Some(plugin) if use_pmi && plugin.starts_with("pmix") => pmix(vars, "SLURM_MPI_TYPE"),
        _ => derived_meeting(vars, &contract, launch),
    };
    Ok(ReadOutcome::rank(contract, meeting))
}

/// The number of tasks that the step's layout gives this node.
fn expected_local_tasks(vars: &Vars, contract: &Contract) -> Result<Option<usize>> {
    let Some(counts) = vars.parse_with(TASKS_PER_NODE, expand_task_counts)? else {
        return Ok(None);
    };
    let Some(node) = contract.node else { return Ok(None) };
    let beyond = || vars.invalid(NODE, format!("{TASKS_PER_NODE} has only {} nodes", counts.len()));
    counts.get(node).copied().map(Some).ok_or_else(beyond)
}

/// How ranks meet when Slurm offers no PMI or PMIx plugin: in a store on the step's first node, at
/// a port that Slurm reserved or else one that is derived from the job and step ids.
fn derived_meeting(vars: &Vars, contract: &Contract, launch: Option<String>) -> Result<Meeting> {
    let needed = |name| vars.missing(name, STEP);
    let launch = launch.ok_or_else(|| needed("SLURM_JOB_ID"))?;
    let nodes = vars.parse_with(NODE_LIST, expand_node_list)?.ok_or_else(|| needed(NODE_LIST))?;
    // Every task can name the first node, but rank 0 need not run there. So the store is served by
    // that node's local rank 0.
    let node = contract.node.ok_or_else(|| needed(NODE))?;
    let serve = (node, contract.local_rank.ok_or_else(|| needed(LOCAL_RANK))?) == (0, 0);
    if node >= nodes.len() {
        return Err(vars.invalid(NODE, format!("{NODE_LIST} has only {} nodes", nodes.len())));
    }
    let host = if nodes.len() == 1 { "localhost" } else { &nodes[0] };

    let mut meeting = Meeting::derived(host, launch, serve);
    if let Some(reserved) = vars.parse_with("SLURM_STEP_RESV_PORTS", first_ports)?
        && let Meeting::Derived { ports, .. } = &mut meeting
    {
        *ports = reserved;
    }
    Ok(meeting)
}

/// The first [`DERIVED_PORTS`] ports of a list such as `42601-42604,42610`.
fn first_ports(list: &str) -> Result<Vec<u16>, ParseError> {
    let mut ports = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        ports.extend((parse_port(first)?..=parse_port(last)?).take(DERIVED_PORTS - ports.len()));
    }
    if ports.is_empty() { Err(ParseError::new("this names no port")) } else { Ok(ports) }
}
