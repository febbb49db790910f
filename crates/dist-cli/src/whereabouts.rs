//! `distworld where`: asks a running job what each of its ranks is doing.

use std::collections::VecDeque;
use std::process::ExitCode;

/// Show which call every rank of a running job is in
#[derive(clap::Args)]
pub struct Args {
    /// The process id of any rank on this host, or of the supervisor or launcher above it
    pid: u32,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    // Ranks first: the supervisors of several nodes form a world too, but not the one that is meant.
    let mut candidates = descendants(args.pid);
    let is_supervisor = candidates.iter().any(|&pid| is_guardian(pid));
    candidates.insert(if is_supervisor { candidates.len() } else { 0 }, args.pid);
    let mut refusal = None;
    for pid in candidates {
        match dist_comm::whereabouts(pid) {
            Ok(answer) => {
                println!("{}", answer.trim_end());
                return Ok(ExitCode::SUCCESS);
            }
            Err(error) if pid == args.pid => refusal = Some(error),
            Err(_) => {}
        }
    }
    let why = refusal.map_or_else(String::new, |error| format!(": {error}"));
    anyhow::bail!("neither process {} nor any that it started answers as a rank{why}", args.pid)
}

/// Nearest first. Empty where there is no `/proc`.
fn descendants(root: u32) -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut others: Vec<(u32, u32)> =
        pids.filter_map(|pid| Some((pid, status(pid, "PPid:")?.parse().ok()?))).collect();
    let (mut found, mut parents) = (Vec::new(), VecDeque::from([root]));
    while let Some(parent) = parents.pop_front() {
        for (child, _) in others.extract_if(.., |&mut (_, theirs)| theirs == parent) {
            found.push(child);
            parents.push_back(child);
        }
    }
    found
}

fn is_guardian(pid: u32) -> bool {
    status(pid, "Name:").is_some_and(|name| name == "dist-guardian")
}

fn status(pid: u32, field: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().to_owned())
}
