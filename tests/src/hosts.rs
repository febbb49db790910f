//! Several hosts on one machine: network namespaces joined by a bridge. Needs root, `ip` and `nft`.
//!
//! ```no_run
//! use dist_tests::hosts::Network;
//!
//! let Some(network) = Network::new(2) else { return };
//! // Ranks 0 and 1 on the first host, 2 and 3 on the second.
//! let ranks = network.start(&[0, 0, 1, 1], |rank| _ = rank.arg("join-and-idle"));
//! dist_tests::wait_all(&ranks, "ready");
//! let _cut = network.cut(&[0], &[1], true);
//! ```
//!
//! The bridge has a namespace of its own, so nothing here touches or reaches the machine's network.
//! No namespace has a name that could collide or be left behind: each is held by a process that ends
//! with the test, however the test ends.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use crate::joining::rank_vars;
use crate::{Process, command, rank_path, run, skip, spawn_all};

/// Hosts named `host0`, `host1`, ..., each with `lo` and an `eth0` on one bridge.
pub struct Network {
    hosts: Vec<Host>,
    next_port: AtomicU16,
    next_cut: AtomicU16,
}

/// Traffic that the bridge drops, until this is dropped.
pub struct Cut {
    switch: Arc<Namespace>,
    table: String,
}

/// One of the two connections that a pair of ranks may have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connection {
    /// It carries heartbeats and gossip.
    Control,
    /// It carries data.
    Link,
}

const KEY: &str = "the key of a test job";
/// The ports from which jobs take their stores'.
const STORE_PORTS: Range<u16> = 29_500..30_000;
/// A link has soon received more than this, and a control connection of a sound network never does.
const LINK_BYTES: u64 = 5000;

/// A machine with its own interfaces, name and mounts. It shares our files and process ids.
pub struct Host {
    namespace: Namespace,
    address: Ipv4Addr,
    switch: Arc<Namespace>,
    /// Its link's name on the switch.
    port: String,
}

impl Network {
    /// The value of `DIST_LISTEN` in a job that grows.
    pub const LISTEN_PORT: &str = "29400";

    /// Makes `count` hosts, or says why the calling test is skipped.
    #[track_caller]
    pub fn new(count: u8) -> Option<Self> {
        let can = |program, args: &[&str]| {
            command(program).args(args).output().is_ok_and(|output| output.status.success())
        };
        if !can("unshare", &["--net", "--uts", "--mount", "ip", "link"]) || !can("nft", &["-v"]) {
            skip("several hosts need root, iproute2 and nftables");
            return None;
        }
        let switch = Arc::new(Namespace::new());
        switch.run(&["ip", "link", "add", "name", "bridge", "up", "type", "bridge"]);
        let hosts = (0..count).map(|index| Host::new(&switch, index)).collect();
        Some(Self { hosts, next_port: STORE_PORTS.start.into(), next_cut: 0.into() })
    }

    /// Makes `count` hosts that are off the bridge, and each cabled to the next in a subnet of its own.
    /// Host `N` has `10.78.N.2`, on the cable `in` from the host before it.
    #[track_caller]
    pub fn ring(count: u8) -> Option<Self> {
        let network = Self::new(count)?;
        for (index, host) in network.hosts.iter().enumerate() {
            let before = network.host((index + network.hosts.len() - 1) % network.hosts.len());
            let pid = before.namespace.holder.id().to_string();
            host.run(&["ip", "link", "delete", "eth0"]);
            host.run(&["sh", "-c", "echo 0 > /proc/sys/net/ipv4/ip_forward"]);
            host.run(&[
                "ip", "link", "add", "name", "in", "type", "veth", "peer", "name", "out", "netns",
                &pid,
            ]);
            for (end, cable, last) in [(before, "out", 1), (host, "in", 2)] {
                end.run(&[
                    "ip",
                    "address",
                    "add",
                    &format!("10.78.{index}.{last}/30"),
                    "dev",
                    cable,
                ]);
                end.run(&["ip", "link", "set", "dev", cable, "up"]);
            }
        }
        Some(network)
    }

    /// One of the hosts.
    pub fn host(&self, index: usize) -> &Host {
        &self.hosts[index]
    }

    /// The bytes that have crossed the bridge, headers included.
    pub fn bytes_crossed(&self) -> u64 {
        self.hosts.iter().map(Host::bytes_sent).sum()
    }

    /// Has the bridge silently drop what the hosts `from` send to the hosts `to`, and the reverse too if it
    /// `is_mutual`.
    #[track_caller]
    #[must_use]
    pub fn cut(&self, from: &[usize], to: &[usize], is_mutual: bool) -> Cut {
        let ports = |hosts: &[usize]| {
            Vec::from_iter(hosts.iter().map(|&it| &*self.hosts[it].port)).join(",")
        };
        let rule = |from, to| format!("iif {{ {} }} oif {{ {} }} drop;", ports(from), ports(to));
        let rules = rule(from, to) + &if is_mutual { rule(to, from) } else { String::new() };
        self.drop_by(&rules)
    }

    /// Has the bridge silently drop every packet to or from `host` that is longer than 1000 bytes.
    #[track_caller]
    #[must_use]
    pub fn drop_large_packets(&self, host: usize) -> Cut {
        let rule = |way| format!("{way} {} meta length > 1000 drop;", self.hosts[host].port);
        self.drop_by(&["iif", "oif"].map(rule).concat())
    }

    #[track_caller]
    fn drop_by(&self, rules: &str) -> Cut {
        let table = format!("cut{}", self.next_cut.fetch_add(1, Ordering::Relaxed));
        let switch = Arc::clone(&self.hosts[0].switch);
        let chain = format!("chain cut {{ type filter hook forward priority 0; {rules} }}");
        switch.run(&["nft", &format!("table bridge {table} {{ {chain}; }}")]);
        Cut { switch, table }
    }

    /// Resets, on `host`, a connection between its ranks and those of `peer`. Returns whether there was one.
    #[track_caller]
    pub fn reset(&self, host: usize, peer: usize, which: Connection) -> bool {
        let Range { start, end } = STORE_PORTS;
        let not_store = |port| format!("( {port} < {start} or {port} >= {end} )");
        let filter = format!(
            "dst {} and {} and {}",
            self.host(peer).address,
            not_store("sport"),
            not_store("dport")
        );
        let ss = |flags, filter: &str| {
            let finished =
                run(self.host(host).command("ss").args([flags, "state", "established", filter]));
            finished.assert_success().stdout.clone()
        };
        let is_wanted = |line: &&str| {
            let mut words = line.split_whitespace();
            let received =
                words.find_map(|word| word.strip_prefix("bytes_received:")?.parse().ok());
            (received > Some(LINK_BYTES)) == (which == Connection::Link)
        };
        let listed = ss("-tniHO", &filter);
        let Some(line) = listed.lines().find(is_wanted) else { return false };
        let [local, remote] =
            [2, 3].map(|column| line.split_whitespace().nth(column).expect("an address"));
        !ss("-KtnH", &format!("src {local} and dst {remote}")).is_empty()
    }

    /// One command of the rank program for each rank of a new job, with no launcher. Rank `r` is on
    /// host `layout[r]`, and rank 0 serves the store. The caller adds a scenario.
    pub fn ranks(&self, layout: &[usize]) -> Vec<Command> {
        let port = self.next_port.fetch_add(1, Ordering::Relaxed);
        let store = format!("tcp://{}:{port}", self.host(layout[0]).address);
        let rank = |(rank, &host): (usize, &usize)| {
            let mut command = self.host(host).command(rank_path());
            command.envs(rank_vars(rank, layout.len(), &store));
            command.env("DIST_KEY", KEY);
            // Ranks give up before the harness does, so that a failure shows their reasons.
            command.env("DIST_INIT_TIMEOUT", "45");
            command
        };
        layout.iter().enumerate().map(rank).collect()
    }

    /// A command on `host` that starts a job which takes newcomers.
    pub fn listener(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.host(host).command(program);
        command.envs([("DIST_KEY", KEY), ("DIST_LISTEN", Self::LISTEN_PORT)]);
        command
    }

    /// A command on `host` that joins such a job, through any host.
    pub fn newcomer(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let listeners = self.hosts.iter().map(|it| format!("{}:{}", it.address, Self::LISTEN_PORT));
        let mut command = self.host(host).command(program);
        command.env("DIST_KEY", KEY).env("DIST_JOIN", Vec::from_iter(listeners).join(","));
        command
    }

    /// Starts the commands of [`ranks`](Self::ranks), once `prepare` has added to each.
    #[track_caller]
    pub fn start(&self, layout: &[usize], mut prepare: impl FnMut(&mut Command)) -> Vec<Process> {
        let mut ranks = self.ranks(layout);
        ranks.iter_mut().for_each(&mut prepare);
        spawn_all(&mut ranks)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        self.switch.run(&["nft", "delete", "table", "bridge", &self.table]);
    }
}

impl Host {
    fn new(switch: &Arc<Namespace>, index: u8) -> Self {
        let (host, address) = (Namespace::new(), Ipv4Addr::new(10, 77, 0, index + 1));
        let (port, pid) = (format!("port{index}"), host.holder.id().to_string());
        let pair = ["type", "veth", "peer", "name", "eth0", "netns", &pid];
        switch.run(&[&["ip", "link", "add", "name", &port], &pair[..]].concat());
        switch.run(&["ip", "link", "set", "dev", &port, "master", "bridge", "up"]);
        host.run(&["ip", "address", "add", &format!("{address}/24"), "dev", "eth0"]);
        host.run(&["ip", "link", "set", "dev", "eth0", "up"]);
        host.run(&["ip", "link", "set", "dev", "lo", "up"]);
        host.run(&["hostname", &format!("host{index}")]);
        Self { namespace: host, address, switch: Arc::clone(switch), port }
    }

    /// Its address on the bridge.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// A [`command`] that runs on this host. The started process is `program` itself.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.namespace.command(program)
    }

    /// Runs a program with arguments on this host, such as `ip` or `mount`, and panics if it fails.
    #[track_caller]
    pub fn run(&self, words: &[&str]) {
        self.namespace.run(words);
    }

    /// The bytes that it has sent to the bridge, headers included.
    pub fn bytes_sent(&self) -> u64 {
        self.counter(8)
    }

    /// The bytes that it has received from the bridge, headers included.
    pub fn bytes_received(&self) -> u64 {
        self.counter(0)
    }

    fn counter(&self, column: usize) -> u64 {
        let table =
            std::fs::read_to_string(format!("/proc/{}/net/dev", self.namespace.holder.id()));
        let table = table.expect("the host's holder is alive");
        let row = table.lines().find_map(|line| line.trim_start().strip_prefix("eth0:"));
        row.and_then(|row| row.split_whitespace().nth(column)?.parse().ok())
            .expect("eth0 is listed")
    }

    /// Limits its link in each direction, to a rate as `tc` writes it, such as `1gbit`.
    #[track_caller]
    pub fn limit_rate(&self, rate: &str) {
        let bucket = ["root", "tbf", "rate", rate, "burst", "256kb", "latency", "50ms"];
        self.run(&[&["tc", "qdisc", "add", "dev", "eth0"], &bucket[..]].concat());
        self.switch.run(&[&["tc", "qdisc", "add", "dev", &self.port], &bucket[..]].concat());
    }
}

/// New network, name and mount namespaces, held by a `cat` that ends when its input closes.
struct Namespace {
    holder: Child,
}

impl Namespace {
    fn new() -> Self {
        let mut cat = command("unshare");
        cat.args(["--net", "--uts", "--mount", "--propagation=private", "cat"]);
        let holder = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut this = Self { holder: holder.expect("unshare starts") };
        // Until `cat` echoes, entering the process's namespaces would enter the machine's own.
        this.holder.stdin.as_mut().expect("piped").write_all(b"\n").expect("unshare runs");
        this.holder.stdout.as_mut().expect("piped").read_exact(&mut [0]).expect("unshare runs");
        this
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command("nsenter");
        command.args(["--net", "--uts", "--mount", "--wd", "--target"]);
        command.arg(self.holder.id().to_string()).arg("--").arg(program);
        command
    }

    #[track_caller]
    fn run(&self, words: &[&str]) {
        run(self.command(words[0]).args(&words[1..])).assert_success();
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
