//! Supervisors and `distworld doctor` on three hosts, which are network namespaces on a bridge.

use std::process::Command;

use dist_tests::{Finished, Process, command, distworld_path, rank_path, run, skip};

use crate::peers::need;

/// Each host is the namespace of an idle process, so it is gone when the test is.
struct Hosts([Process; 3]);

impl Hosts {
    /// Host `i` has the address 10.9.0.`i + 1`, and host 0 has the bridge.
    fn new() -> Option<Self> {
        let probe = run(command("sh").args(["-c", "unshare --net ip link"]));
        if !probe.status.success() {
            skip("network namespaces need root and iproute2");
            return None;
        }
        let idle = || Process::spawn(command("unshare").arg("--net").arg(rank_path()).arg("idle"));
        let hosts = Self([idle(), idle(), idle()]);
        hosts.0.iter().for_each(|holder| _ = holder.wait_for_line("ready"));
        hosts.ip(0, "link add net0 type bridge");
        for host in 1..3 {
            let pid = hosts.0[host].pid();
            hosts.ip(0, &format!("link add to{host} type veth peer name net0 netns {pid}"));
            hosts.ip(0, &format!("link set to{host} master net0 up"));
        }
        for host in 0..3 {
            hosts.ip(host, &format!("address add 10.9.0.{}/24 dev net0", host + 1));
            hosts.ip(host, "link set net0 up");
            hosts.ip(host, "link set lo up");
        }
        Some(hosts)
    }

    fn enter(&self, host: usize) -> Command {
        let mut command = command("nsenter");
        command.args(["--net", "--target", &self.0[host].pid().to_string()]);
        command
    }

    fn ip(&self, host: usize, words: &str) {
        run(self.enter(host).arg("ip").args(words.split(' '))).assert_success();
    }

    /// Runs `distworld` on every host, with the arguments that `finish` adds.
    fn run_all(&self, finish: impl Fn(usize, &mut Command) -> &mut Command) -> [Finished; 3] {
        let start = |host| Process::spawn(finish(host, self.enter(host).arg(distworld_path())));
        [0, 1, 2].map(start).map(Process::finish)
    }

    fn doctor(&self, op_timeout: &str) -> [Finished; 3] {
        self.run_all(|host, distworld| {
            distworld.arg("doctor").env("DIST_RANK", host.to_string()).env("DIST_WORLD", "3");
            distworld.env("DIST_RENDEZVOUS", "10.9.0.1:29400").env("DIST_OP_TIMEOUT", op_timeout)
        })
    }
}

#[test]
fn a_supervisor_on_each_host_makes_one_world() {
    let hosts = need!(Hosts::new());
    let folder = tempfile::tempdir().unwrap();
    // A folder gives no address of node 0, so the supervisors must find one themselves.
    for store in ["10.9.0.1:29400", folder.path().to_str().unwrap()] {
        let nodes = hosts.run_all(|host, distworld| {
            distworld.args(["run", "-n", "2", "--nodes", "3", "--store", store, "--node-rank"]);
            distworld.arg(host.to_string()).arg(rank_path()).arg("spawn-init").env("DIST_KEY", "k")
        });
        for (host, node) in nodes.iter().enumerate() {
            node.assert_success().assert_stdout(&format!("{}/6 sum 21 local 1", 2 * host + 1));
        }
    }
}

#[test]
fn doctor_measures_every_pair_of_hosts() {
    let [report, ..] = need!(Hosts::new()).doctor("30");
    report.assert_success().assert_stdout("all 3 pair(s) exchange data intact");
    assert_eq!(report.stdout.matches("round trip").count(), 3, "{report}");
}

#[test]
fn doctor_finds_a_path_that_drops_only_full_packets() {
    let hosts = need!(Hosts::new());
    hosts.ip(0, "link set to2 mtu 1000");
    let reports = hosts.doctor("5");
    reports[0].assert_code(1).assert_stdout("give them one MTU");
    let all = reports.map(|report| report.stdout).concat();
    assert!(all.contains("small messages pass, but a large one failed"), "{all}");
}
