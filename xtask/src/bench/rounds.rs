//! The times of contestants that take turns. A *column* is one thing that each turn measures: a size,
//! or a pattern.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::case::Case;
use super::contestant::Contestant;

/// Microseconds by contestant, round and column. Some contestants may sit out the last rounds.
#[derive(Default)]
pub struct Rounds(BTreeMap<Contestant, Vec<Vec<f64>>>);

impl Rounds {
    /// Gives distworld and each rival a turn in each of `count` rounds, with another going first
    /// each time. After a round, only those that `stays` accepts play on.
    pub fn play(
        case: &Case,
        rivals: &[Contestant],
        count: usize,
        mut time: impl FnMut(Contestant) -> Result<Vec<f64>>,
        stays: impl Fn(&Rounds, Contestant) -> bool,
    ) -> Result<Rounds> {
        let mut playing = [&[Contestant::Distworld], rivals].concat();
        let mut rounds = Rounds::default();
        for round in 0..count {
            for &contestant in &playing {
                eprintln!("{case}, round {} of {count}: {contestant}", round + 1);
                let times = time(contestant).with_context(|| format!("{case}: {contestant}"))?;
                rounds.record(contestant, times);
            }
            playing.retain(|&contestant| stays(&rounds, contestant));
            playing.rotate_left(1);
        }
        Ok(rounds)
    }

    /// Adds a contestant's next round.
    pub fn record(&mut self, contestant: Contestant, times: Vec<f64>) {
        self.0.entry(contestant).or_default().push(times);
    }

    /// Distworld comes first.
    pub fn contestants(&self) -> impl Iterator<Item = Contestant> {
        self.0.keys().copied()
    }

    pub fn rivals(&self) -> Vec<Contestant> {
        self.contestants().filter(|&who| who != Contestant::Distworld).collect()
    }

    /// How many rounds a contestant has played.
    pub fn played(&self, contestant: Contestant) -> usize {
        self.0[&contestant].len()
    }

    pub fn median_time(&self, contestant: Contestant, column: usize) -> f64 {
        median(self.0[&contestant].iter().map(|times| times[column]))
    }

    /// The median over rounds of the time of the fastest of `rivals`, divided by ours.
    pub fn ratio(&self, rivals: &[Contestant], column: usize) -> f64 {
        let ours = self.0[&Contestant::Distworld].iter().enumerate();
        median(ours.map(|(round, times)| self.fastest(rivals, round, column) / times[column]))
    }

    /// The closest that a contestant has ever come to the fastest rival, as a ratio of times.
    /// For distworld, which is no rival, it is 0.
    pub fn least_lag(&self, contestant: Contestant) -> f64 {
        if contestant == Contestant::Distworld {
            return 0.0;
        }
        let rivals = &self.rivals();
        minimum(self.0[&contestant].iter().enumerate().flat_map(|(round, times)| {
            let lag = move |(column, time)| time / self.fastest(rivals, round, column);
            times.iter().enumerate().map(lag)
        }))
    }

    fn fastest(&self, rivals: &[Contestant], round: usize, column: usize) -> f64 {
        minimum(rivals.iter().filter_map(|rival| Some(self.0[rival].get(round)?[column])))
    }
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

pub fn minimum(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::INFINITY, f64::min)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
