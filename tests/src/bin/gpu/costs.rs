//! Counts what a long sum in the default order sends, from the plans that its ranks would run.

use distworld::device::all_reduce_traffic;

const BYTES: u64 = 1 << 30;

/// Prints `NODESxGPUS RATIO PEERS`: the busiest node's bytes to other nodes over a ring's, and the
/// most peers of any rank. Each node has consecutive ranks.
pub fn print(nodes: usize, gpus: usize, widens: bool) {
    let size = nodes * gpus;
    let sent: Vec<_> =
        (0..size).map(|rank| all_reduce_traffic(rank, size, BYTES, widens)).collect();
    let leaving = |(node, ranks): (usize, &[Vec<u64>])| {
        let all = ranks.iter().flat_map(|to| to.iter().enumerate());
        all.filter(|(peer, _)| peer / gpus != node).map(|(_, bytes)| bytes).sum()
    };
    let busiest = sent.chunks(gpus).enumerate().map(leaving).fold(0, u64::max);
    let ring = 2.0 * BYTES as f64 * (size - 1).max(1) as f64 / size as f64;
    let peers =
        |rank: usize| (0..size).filter(|&peer| sent[rank][peer] + sent[peer][rank] > 0).count();
    println!(
        "{nodes}x{gpus} {:.2} {}",
        busiest as f64 / ring,
        (0..size).map(peers).fold(0, usize::max)
    );
}

/// Reads `NODESxGPUS`.
pub fn parse_layout(text: &str) -> Result<(usize, usize), &'static str> {
    let number = |text: &str| text.trim().parse().ok().filter(|number| (1..=4096).contains(number));
    let layout =
        text.split_once(['x', 'X']).and_then(|(nodes, gpus)| number(nodes).zip(number(gpus)));
    layout
        .filter(|(nodes, gpus)| nodes * gpus <= 4096)
        .ok_or("expected such as 2x8, with 1 to 4096 GPUs in all")
}
