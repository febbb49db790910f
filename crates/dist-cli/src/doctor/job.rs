//! Checks a launched job: that it joins, that each host is sound, and each pair of hosts.
//!
//! The first rank of each host is its *leader*, which checks that host and the paths from it. Rank
//! 0 prints the findings of all leaders. A rank that cannot reach rank 0 prints its own.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dist_env::{Contract, Settings, Vars, var};
use dist_spawn::Member;
use distworld::{Communicator, Config, Op, Transport};
use serde::{Deserialize, Serialize};

use super::{Finding, Level, machine, optional};

/// The size of the large probe. It is far above any packet's size, so that a path which drops
/// full-sized packets fails it.
const BULK_BYTES: usize = 4 << 20;
const PINGS: u32 = 20;
const OP_TIMEOUT: Duration = Duration::from_secs(30);
/// With more pairs than this, only the slowest are listed.
const LISTED_PAIRS: usize = 28;
const MAX_REPORT: usize = 1 << 20;
const TAG: u32 = 0;

#[derive(Serialize, Deserialize)]
struct HostReport {
    name: String,
    findings: Vec<Finding>,
    /// The measurements from this host to each host with a higher index.
    paths: Vec<PathMeasurement>,
}

#[derive(Serialize, Deserialize)]
struct PathMeasurement {
    to: usize,
    round_trip: Duration,
    bytes_per_second: f64,
}

pub fn check(contract: &Contract, settings: &Settings, vars: &Vars) -> Vec<Finding> {
    let Contract { launcher, rank, meeting, .. } = contract;
    let intro = Finding::ok("launcher", format!("{launcher}; this is rank {rank}; {meeting}"));
    let check_machine = || machine::check(Some(meeting), settings, vars);
    let checked = match join(settings, vars) {
        Ok(member) => check_world(&member.communicator, check_machine).map_err(|error| {
            let fix = "let the hosts open TCP connections to each other on any port, give them one \
                       MTU, and set DIST_IFACE if they have several networks";
            Finding::problem("hosts", format!("{error:#}"), fix)
        }),
        Err(error) => {
            let fix = "start every rank, and let each reach the place where they meet";
            Err(Finding::problem("join", error, fix))
        }
    };
    match checked {
        Ok(findings) if *rank == 0 => [vec![intro], findings].concat(),
        Ok(_) => Vec::new(),
        Err(problem) if *rank == 0 => [vec![intro, problem], check_machine()].concat(),
        Err(problem) => vec![problem],
    }
}

fn join(settings: &Settings, vars: &Vars) -> distworld::Result<Member> {
    let mut vars = vars.clone();
    if optional::wants_missing_feature(settings) {
        // This program lacks the backend that is asked for, but can check the hosts over the
        // default one.
        vars.remove(var::BACKEND);
    }
    let member = dist_spawn::attach(&Config::new().op_timeout(OP_TIMEOUT), &vars)?;
    Ok(member.ok_or(dist_spawn::Error::NoLauncher)?)
}

fn check_world(
    world: &Communicator,
    check_machine: impl Fn() -> Vec<Finding>,
) -> anyhow::Result<Vec<Finding>> {
    if world.transport() == Transport::MlxRing {
        // On MLX's ring only neighbours can talk, so pairs of hosts cannot be probed.
        check_sum(world)?;
        let summary = format!("{} rank(s) summed correctly; transport mlx-ring", world.size());
        return Ok([vec![Finding::ok("job", summary)], check_machine()].concat());
    }
    // The communicator's local rank counts the ranks that really share a host, which may differ
    // from what the launcher calls a node.
    let is_leader = world.local_rank() == 0;
    let mut flags = vec![0u8; world.size()];
    world.all_gather(&[u8::from(is_leader)], &mut flags)?;
    let leaders: Vec<usize> = (0..world.size()).filter(|&rank| flags[rank] != 0).collect();

    let paths = probe_all(world, &leaders)?;
    let mut report = Vec::new();
    if is_leader {
        let host = HostReport { name: machine::host_name(), findings: check_machine(), paths };
        report = serde_json::to_vec(&host)?;
    }
    check_sum(world)?;

    let mut hosts = Vec::new();
    if world.rank() == 0 {
        hosts.push(serde_json::from_slice(&report)?);
        for &leader in &leaders[1..] {
            let mut length = [0u64];
            world.recv(&mut length, leader, TAG)?;
            report.resize((length[0] as usize).min(MAX_REPORT), 0);
            world.recv(&mut report, leader, TAG)?;
            hosts.push(serde_json::from_slice(&report)?);
        }
    } else if is_leader {
        world.send(&[report.len() as u64], 0, TAG)?;
        world.send(&report, 0, TAG)?;
    }
    world.barrier()?;
    let (size, transport) = (world.size(), world.transport());
    let summary = format!(
        "{size} rank(s) on {} host(s) summed correctly; transport {transport}",
        leaders.len()
    );
    Ok([vec![Finding::ok("job", summary)], describe(&hosts, &leaders)].concat())
}

/// Probes every pair of hosts in a round-robin tournament, in each round of which a host has at
/// most one partner. On a leader, returns the measurements to the hosts with a higher index.
fn probe_all(world: &Communicator, leaders: &[usize]) -> anyhow::Result<Vec<PathMeasurement>> {
    let (mut paths, rank) = (Vec::new(), world.rank());
    for round in 0..leaders.len() {
        if let Ok(me) = leaders.binary_search(&rank)
            && let to = (round + leaders.len() - me) % leaders.len()
            && to != me
        {
            let (round_trip, bytes_per_second) = probe(world, leaders[to]).with_context(|| {
                let name = machine::host_name();
                format!("between {name} (rank {rank}) and the host of rank {}", leaders[to])
            })?;
            paths.extend((me < to).then_some(PathMeasurement { to, round_trip, bytes_per_second }));
        }
        // Keep the ranks in step, so that no call waits for more than one round and runs into the
        // timeout.
        world.barrier()?;
    }
    Ok(paths)
}

fn check_sum(world: &Communicator) -> anyhow::Result<()> {
    let mut sum = [world.rank() as u64];
    world.all_reduce(&mut sum, Op::Sum)?;
    ensure!(sum[0] == (0..world.size() as u64).sum::<u64>(), "the ranks got a wrong sum");
    Ok(())
}

/// Bounces small messages and then a large one off `peer`, which calls this too.
fn probe(world: &Communicator, peer: usize) -> anyhow::Result<(Duration, f64)> {
    let bounce = |sent: &[u8]| {
        let mut echo = vec![0; sent.len()];
        let started = Instant::now();
        if world.rank() < peer {
            world.send(sent, peer, TAG)?;
            world.recv(&mut echo, peer, TAG)?;
        } else {
            world.recv(&mut echo, peer, TAG)?;
            world.send(&echo, peer, TAG)?;
        }
        let took = started.elapsed();
        ensure!(echo == sent, "data arrived damaged");
        Ok(took)
    };
    let mut round_trip = Duration::MAX;
    for ping in 0..PINGS {
        round_trip = round_trip.min(bounce(&ping.to_le_bytes()).context("a small message failed")?);
    }
    let bulk: Vec<u8> = (0..BULK_BYTES).map(|index| (index % 251) as u8).collect();
    let took = bounce(&bulk).context("small messages pass, but a large one failed")?;
    Ok((round_trip, 2.0 * BULK_BYTES as f64 / took.as_secs_f64()))
}

/// All of the first host's findings, the other hosts' where they are worse, and the paths.
fn describe(hosts: &[HostReport], leaders: &[usize]) -> Vec<Finding> {
    let Some((first, others)) = hosts.split_first() else { return Vec::new() };
    let name = |host: usize| format!("{} (rank {})", hosts[host].name, leaders[host]);
    let mut findings = first.findings.clone();
    for (index, host) in others.iter().enumerate() {
        let worth_listing = host.findings.iter().filter(|finding| match finding.level {
            Level::Ok => false,
            Level::Note => !first.findings.contains(finding),
            Level::Problem => true,
        });
        findings.extend(worth_listing.map(|finding| Finding {
            text: format!("on {}: {}", name(index + 1), finding.text),
            ..finding.clone()
        }));
    }
    let from_each = hosts.iter().enumerate();
    let mut paths: Vec<_> = from_each
        .flat_map(|(from, host)| host.paths.iter().map(move |path| (from, path)))
        .collect();
    paths.retain(|(_, path)| path.to < hosts.len());
    paths.sort_by(|(_, a), (_, b)| a.bytes_per_second.total_cmp(&b.bytes_per_second));
    let Some(median) = paths.get(paths.len() / 2).map(|(_, path)| path.bytes_per_second) else {
        return findings;
    };
    let text = format!("all {} pair(s) exchange data intact; slowest first:", paths.len());
    findings.push(Finding::ok("hosts", text));
    for (from, path) in paths.into_iter().take(LISTED_PAIRS) {
        let text = format!(
            "{} to {}: round trip {:.0?}, {:.0} MB/s",
            name(from),
            name(path.to),
            path.round_trip,
            path.bytes_per_second / 1e6
        );
        findings.push(if path.bytes_per_second < median / 10.0 {
            Finding::note(
                "pair",
                text,
                "far slower than most; check the link's speed and DIST_IFACE",
            )
        } else {
            Finding::ok("pair", text)
        });
    }
    findings
}
