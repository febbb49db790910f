//! What is measured: one table of results for each case.

use std::fmt;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::name;
use super::row::Row;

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

#[derive(Clone)]
pub struct Case {
    pub row: Row,
    pub collective: Collective,
    pub dtype: Dtype,
    pub transport: Transport,
    pub ranks: u16,
    /// In rising order.
    pub sizes: Vec<u64>,
    pub batches: u16,
    /// Each rank has a core, and is bound to it.
    pub pinned: bool,
}

impl Case {
    /// What this case has in common with the others that are drawn beside it.
    pub fn work(&self) -> String {
        match self.row {
            Row::Start => "start to exit".to_owned(),
            Row::Shared => "all_reduce in shared buffers".to_owned(),
            Row::Links => "all_reduce on shaped links".to_owned(),
            Row::EncryptedLinks => "encrypted all_reduce on shaped links".to_owned(),
            Row::Encrypted => "encrypted all_reduce".to_owned(),
            Row::Limit => "all_reduce against bare loops".to_owned(),
            Row::Rsmpi => "a program for rsmpi".to_owned(),
            row if row.times_patterns() => "patterns".to_owned(),
            _ => name(self.collective),
        }
    }

    /// What sets it apart from them.
    pub fn setting(&self) -> String {
        let world = format!("{} ranks, {}", self.ranks, name(self.transport));
        if self.row.times_patterns() { world } else { format!("{}, {world}", name(self.dtype)) }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.work(), self.setting())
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
