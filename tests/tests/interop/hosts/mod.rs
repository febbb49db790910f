//! Worlds that span several hosts, which are network namespaces on one bridge.

mod containers;
mod cut_off;
mod elastic;
mod endurance;
mod faults;
mod growing;
mod joining;
mod key;
mod layouts;
mod names;
mod network;
mod ring;
mod soak;
mod ssh;
mod supervisor;

use std::process::Command;

use dist_tests::layout::assert_checked;
use dist_tests::{Process, finish_all};

/// Runs a `calls-*` scenario on these ranks, and panics unless each passes on `transport`.
#[track_caller]
fn check(mut ranks: Vec<Command>, scenario: &[&str], transport: &str) {
    let ranks: Vec<_> = ranks.iter_mut().map(|rank| Process::spawn(rank.args(scenario))).collect();
    let mut ranks = finish_all(ranks);
    // A rank that panicked is the cause of the others' errors.
    ranks.sort_by_key(|rank| rank.status.code() != Some(101));
    for rank in &ranks {
        assert_checked(rank, 1, transport);
    }
}
