//! `distworld where`: asks a running job what each of its ranks is doing.

use std::collections::VecDeque;
use std::io::Write;
use std::process::ExitCode;

use distworld::ErrorKind;

/// Show which call every rank of a running job is in, and whom the others wait for
#[derive(clap::Args)]
pub struct Args {
    /// The process id of any rank on this host, or on Linux of the supervisor or launcher above it
    pid: u32,
    /// Print all that the ranks have said, as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let ask = if args.json { dist_comm::job_status_json } else { dist_comm::job_status };
    let mut first_error = None;
    let candidates = [args.pid].into_iter().chain(descendants(args.pid));
    for pid in candidates.filter(|&pid| !supervises_a_node(pid)) {
        // A stopped process never answers. Asking it would cost seconds of timeout, only to give
        // another error like the one that we have.
        if first_error.is_some() && is_stopped(pid) {
            continue;
        }
        match ask(pid) {
            Ok(answer) => {
                writeln!(std::io::stdout(), "{}", answer.trim_end())?;
                return Ok(ExitCode::SUCCESS);
            }
            Err(error) if matches!(error.kind(), ErrorKind::InvalidArgument(_)) => {}
            Err(error) => _ = first_error.get_or_insert((pid, error)),
        }
    }
    match first_error {
        Some((pid, error)) => {
            anyhow::bail!("process {pid} is a rank, but does not answer: {error}")
        }
        None => anyhow::bail!(
            "neither process {} nor any that it started is a rank of a world of two or more",
            args.pid
        ),
    }
}

/// The descendants of `root`, breadth first. Empty where there is no `/proc`.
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

/// Whether `pid` is the supervisor of one of several nodes. Those supervisors form a world too and
/// would answer, but the user is asking about the ranks.
fn supervises_a_node(pid: u32) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut names = threads.filter_map(|thread| std::fs::read(thread.path().join("comm")).ok());
    names.any(|name| name == b"dist-nodes\n")
}

fn is_stopped(pid: u32) -> bool {
    status(pid, "State:").is_some_and(|state| state.starts_with('T'))
}

fn status(pid: u32, field: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().to_owned())
}
