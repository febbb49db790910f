//! What is measured: one table of results for each case.

use std::fmt;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::{Args, name};

const SIZES: [u64; 6] = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Transport {
    Shm,
    Tcp,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    AllReduce,
    Barrier,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    PingPong,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

pub struct Case {
    pub collective: Collective,
    pub dtype: Dtype,
    pub transport: Transport,
    pub ranks: u16,
    /// In rising order.
    pub sizes: Vec<u64>,
    /// Each rank has a core, and is bound to it.
    pub pinned: bool,
}

impl Case {
    pub fn selected(args: &Args) -> Result<Vec<Case>> {
        let cores = std::thread::available_parallelism()?.get();
        let mut cases = Vec::new();
        for &collective in or_all(&args.collective) {
            for &dtype in &args.dtype {
                let usual: &[u16] = match (collective, dtype) {
                    (Collective::AllReduce, Dtype::F32) => &[2, 4, 8],
                    (Collective::AllReduce, _) | (_, Dtype::F32) => &[2],
                    _ if args.collective.is_empty() => continue,
                    _ => &[2],
                };
                for &ranks in if args.ranks.is_empty() { usual } else { &args.ranks } {
                    let pinned = usize::from(ranks) <= cores;
                    let mut sizes = match (collective, &args.sizes[..]) {
                        (Collective::Barrier, _) => vec![0],
                        (_, []) => SIZES[..if pinned { 6 } else { 5 }].to_vec(),
                        (_, chosen) => chosen.to_vec(),
                    };
                    sizes.sort_unstable();
                    sizes.dedup();
                    for &transport in or_all(&args.transport) {
                        let sizes = sizes.clone();
                        cases.push(Case { collective, dtype, transport, ranks, sizes, pinned });
                    }
                }
            }
        }
        Ok(cases)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (collective, dtype) = (name(self.collective), name(self.dtype));
        write!(f, "{collective}, {dtype}, {} ranks, {}", self.ranks, name(self.transport))
    }
}

/// An empty filter chooses everything.
pub fn or_all<T: ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() { T::value_variants() } else { chosen }
}

pub fn parse_size(text: &str) -> Result<u64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    let bytes = bytes.context("expected a size such as 8, 1KiB or 16MiB")?;
    ensure!(bytes > 0 && bytes % 4 == 0, "a size is a whole number of 4-byte elements");
    Ok(bytes)
}

/// In the largest unit that divides it.
pub fn show_size(bytes: u64) -> String {
    let unit = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}
