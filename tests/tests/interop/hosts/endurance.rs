//! A job of the scenario `endure`, which shrinks after every error, and what must hold when it ends.

use std::collections::BTreeMap;
use std::process::{ChildStdin, Stdio};

use dist_tests::hosts::Network;
use dist_tests::{Finished, Process, finish_all, wait_all};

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
        let mut ranks = network.start(layout, |rank| {
            rank.arg("endure").args(ends_soon.then_some("soon"));
            rank.env("DIST_PEER_TIMEOUT", "3").stdin(Stdio::piped());
        });
        wait_all(&ranks, "working");
        Self { inputs: ranks.iter_mut().map(Process::stdin).collect(), ranks }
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
            let lists = rank.stdout.lines().filter_map(|line| line.split_once(": ")).map(|it| it.1);
            for (number, list) in lists.enumerate() {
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
