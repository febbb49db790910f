//! What all-reduces of `f32` cost as worlds grow, with the real thresholds. Run with `--nocapture`
//! to see the tables.
//!
//! Rounds come from running the schedules. Bytes and links are added up from their steps, since
//! thousands of large buffers would not fit in memory.

use std::collections::HashSet;

use super::super::choose::{Chooser, Reduction};
use super::super::step::{Area, Block, Step};
use super::super::topology::Topology;
use super::simulate;
use crate::backend::Collective;
use crate::reduce::{Dtype, Kernel, Op, Order, Reducer};

const SIZES: [usize; 12] = [2, 3, 5, 8, 25, 33, 64, 129, 256, 1000, 2049, 4096];

#[derive(Default)]
struct Traffic {
    /// The most bytes that one rank sends.
    most_sent: usize,
    /// The most peers that one rank talks to.
    most_links: usize,
    between_hosts: usize,
}

fn sum(size: usize, order: Order) -> Reducer<'static> {
    Reducer::BuiltIn(Kernel::new(Dtype::F32, Op::Sum, size).unwrap(), order)
}

fn traffic(hosts: &[u64], len: usize, order: Order) -> Traffic {
    let topology = Topology::new(hosts);
    let choose = Chooser::new(&topology);
    let schedule = choose.reduce(len, Reduction::of(&sum(hosts.len(), order)), None);
    let barrier = (!schedule.is_synchronizing).then(|| choose.barrier());
    let (mut traffic, mut block) = (Traffic::default(), Block::default());
    for rank in 0..hosts.len() {
        block.reset(rank);
        for schedule in barrier.iter().chain([&schedule]) {
            (0..schedule.blocks).for_each(|index| (schedule.generate)(index, &mut block));
        }
        let (mut sent, mut peers) = (0, HashSet::new());
        for (_, step) in &block.steps {
            match *step {
                Step::Send { to, span } => {
                    let bytes = span.len * if span.area == Area::Token { 1 } else { 4 };
                    sent += bytes;
                    traffic.between_hosts += if hosts[to] == hosts[rank] { 0 } else { bytes };
                    peers.insert(to);
                }
                Step::Receive { from, .. } => _ = peers.insert(from),
                _ => {}
            }
        }
        traffic.most_sent = traffic.most_sent.max(sent);
        traffic.most_links = traffic.most_links.max(peers.len());
    }
    traffic
}

fn rounds(hosts: &[u64], len: usize) -> usize {
    let (mut buffers, reducer) = (vec![vec![0; len]; hosts.len()], sum(hosts.len(), Order::Tree));
    let mut work: Vec<_> = buffers
        .iter_mut()
        .map(|data| Collective::Reduce { data: data[..].as_mut().into(), reducer, root: None })
        .collect();
    let run = simulate(&Chooser::new(&Topology::new(hosts)), &mut work, None, None);
    assert_eq!(run.finished, hosts.len());
    run.rounds
}

fn layout(size: usize, per_host: u64) -> Vec<u64> {
    (0..size as u64).map(|rank| rank / per_host).collect()
}

#[test]
fn small_all_reduces_take_logarithmic_rounds_and_links() {
    println!("8 B\n| ranks | per host | log2, rounded up | rounds | most links |");
    for per_host in [1, 8] {
        for size in SIZES.into_iter().filter(|&size| size as u64 > per_host) {
            let (hosts, levels) = (layout(size, per_host), size.next_power_of_two().ilog2());
            let (rounds, links) = (rounds(&hosts, 8), traffic(&hosts, 8, Order::Tree).most_links);
            println!("| {size} | {per_host} | {levels} | {rounds} | {links} |");
            assert!(rounds <= 2 * levels as usize && links <= 2 * levels as usize);
        }
    }
}

#[test]
fn large_all_reduces_send_close_to_the_least_possible() {
    println!("1 MiB\n| ranks | per host | most bytes sent / (2(N-1)/N) | most links |");
    let flat = SIZES.map(|size| (size, 1));
    for (size, per_host) in flat.into_iter().chain([(64, 8), (1000, 8)]) {
        let len = 1 << 20;
        let Traffic { most_sent, most_links, .. } =
            traffic(&layout(size, per_host), len, Order::Tree);
        let ratio = most_sent as f64 / (2 * (size - 1) * len / size) as f64;
        println!("| {size} | {per_host} | {ratio:.3} | {most_links} |");
        assert!(ratio < 1.3);
        // Between hosts of several ranks, a rank has one peer on each.
        let hosts = if per_host == 1 { 0 } else { size / per_host as usize };
        assert!(most_links <= 32.max(4 * size.isqrt()) + hosts);
    }
}

#[test]
fn hosts_reduce_what_the_order_allows_before_sending() {
    let len = 4 << 20;
    for (hosts, in_tree_order) in [([0, 0, 1, 1], 2.0), ([0, 0, 0, 1], 2.5), ([0, 1, 0, 1], 3.0)] {
        let crossings = |order| traffic(&hosts, len, order).between_hosts as f64 / len as f64;
        let found = (crossings(Order::Tree), crossings(Order::Any));
        assert_eq!(found, (in_tree_order, 2.0), "{hosts:?}");
    }
}
