//! A job of the scenario `endure` or `grow`, which shrink after every error, and what must hold when it ends.

use std::collections::BTreeMap;
use std::process::{ChildStdin, Command, Stdio};

use dist_tests::hosts::Network;
use dist_tests::{Finished, Process, finish_all, rank_path, wait_all};

pub struct Job {
    pub ranks: Vec<Process>,
    inputs: Vec<ChildStdin>,
}

pub struct Ended {
    pub ranks: Vec<Finished>,
    /// The members of each world in turn.
    pub worlds: Vec<Vec<usize>>,
}

impl Job {
    /// Returns once every link is in use. The peer timeout is 3 s.
    #[track_caller]
    pub fn start(network: &Network, layout: &[usize], ends_soon: bool) -> Self {
        Self::start_as(network, layout, |rank| {
            _ = rank.arg("endure").args(ends_soon.then_some("soon"))
        })
    }

    /// The same, for a job that also takes newcomers.
    #[track_caller]
    pub fn start_growing(network: &Network, layout: &[usize]) -> Self {
        Self::start_as(network, layout, |rank| {
            _ = rank.args(["grow", "0"]).env("DIST_LISTEN", Network::LISTEN_PORT)
        })
    }

    #[track_caller]
    fn start_as(network: &Network, layout: &[usize], scenario: impl Fn(&mut Command)) -> Self {
        let mut ranks = network.start(layout, |rank| {
            scenario(rank.env("DIST_PEER_TIMEOUT", "3").stdin(Stdio::piped()))
        });
        wait_all(&ranks, "working");
        Self { inputs: ranks.iter_mut().map(Process::stdin).collect(), ranks }
    }

    /// Starts a process that asks to join. Its name is its index in `ranks`.
    pub fn add_newcomer(&mut self, network: &Network, host: usize) {
        let mut newcomer = network.newcomer(host, rank_path());
        newcomer.args(["grow", &self.ranks.len().to_string()]).env("DIST_INIT_TIMEOUT", "8");
        let mut newcomer = Process::spawn(newcomer.stdin(Stdio::piped()));
        self.inputs.push(newcomer.stdin());
        self.ranks.push(newcomer);
    }

    /// Lets the ranks end after their next step. Panics if one hangs, has a wrong result, or ends
    /// without saying why, or if two worlds went on.
    #[track_caller]
    pub fn finish(self) -> Ended {
        drop(self.inputs);
        let ranks = finish_all(self.ranks);
        let (story, mut worlds) = (story(&ranks), BTreeMap::new());
        for rank in &ranks {
            let has_ended_well = match rank.status.code() {
                Some(0) => rank.stdout.contains("finished"),
                Some(1) => !rank.errors().is_empty(),
                code => code.is_none(),
            };
            assert!(has_ended_well, "{story}");
            for (number, list) in
                rank.stdout.lines().filter_map(|line| line.strip_prefix("world ")?.split_once(": "))
            {
                let number: usize = number.parse().unwrap();
                let members: Vec<usize> = serde_json::from_str(list).unwrap();
                let first = worlds.entry(number).or_insert(members.clone());
                assert!(*first == members, "two worlds went on:\n{story}");
            }
        }
        Ended { ranks, worlds: worlds.into_values().collect() }
    }
}

impl Ended {
    /// The ranks that did all their work.
    pub fn finishers(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| self.ranks[rank].status.success()).collect()
    }

    pub fn story(&self) -> String {
        story(&self.ranks)
    }
}

fn story(ranks: &[Finished]) -> String {
    ranks.iter().enumerate().map(|(rank, finished)| format!("RANK {rank}: {finished}\n")).collect()
}
