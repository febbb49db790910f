//! Installs Debian packages that are absent.

use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{output, run};

pub fn install(packages: &[&str]) -> Result<()> {
    let missing: Vec<_> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let is_root = output(Command::new("id").arg("-u"))?.trim() == "0";
    let apt = |args: &[&str]| {
        let mut apt = Command::new(if is_root { "env" } else { "sudo" });
        // The tests start the daemons that they need, so installing must not.
        apt.args(["SYSTEMD_OFFLINE=1", "RUNLEVEL=1"]);
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(args);
        apt
    };
    run(&mut apt(&["update"]))
        .and_then(|()| run(apt(&["install", "--yes", "--no-install-recommends"]).args(&missing)))
        .with_context(|| format!("installing {}", missing.join(", ")))
}

fn is_installed(package: &str) -> bool {
    let mut query = Command::new("dpkg-query");
    query.args(["--show", "--showformat=${db:Status-Status}", package]);
    output(&mut query).is_ok_and(|status| status == "installed")
}
