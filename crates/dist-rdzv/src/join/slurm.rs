//! Finds the address of a Slurm node whose name is known to Slurm but not to DNS.

use std::process::{Command, Stdio};
use std::time::Instant;

use crate::deadline::run_until;
use crate::stores::tcp::dial::resolve;

/// The node's `NodeAddr`, if its name does not resolve. The controller is asked only then, because
/// a request from every rank of a large job would burden it.
pub(super) fn node_address(node: &str, deadline: Instant) -> Option<String> {
    resolve(node, deadline).err()?;
    let mut scontrol = Command::new("scontrol");
    scontrol.args(["--", "show", "node", node]).stdin(Stdio::null());
    let scontrol = scontrol.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let report = run_until(deadline, move || scontrol.wait_with_output()).ok()?.ok()?.stdout;
    let report = String::from_utf8_lossy(&report);
    report.split_whitespace().find_map(|field| field.strip_prefix("NodeAddr=")).map(str::to_owned)
}
