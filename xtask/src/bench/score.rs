//! Turns the times of several rounds into ratios.

use std::collections::BTreeMap;
use std::fmt;

use super::case::{Case, show_size};
use super::contestant::Contestant;
use super::table::{figure, row, table};

pub struct Score {
    pub case: Case,
    /// Microseconds by contestant, round and size. Some may sit out the last rounds.
    times: BTreeMap<Contestant, Vec<Vec<f64>>>,
}

impl Score {
    pub fn new(case: Case) -> Score {
        Score { case, times: BTreeMap::new() }
    }

    /// Adds a contestant's next round.
    pub fn record(&mut self, contestant: Contestant, times: Vec<f64>) {
        self.times.entry(contestant).or_default().push(times);
    }

    /// For each size, the median over rounds of the fastest rival's time divided by ours.
    pub fn ratios(&self) -> Vec<f64> {
        let ours = &self.times[&Contestant::Distworld];
        let ratio = |round: usize, size: usize| self.fastest_rival(round, size) / ours[round][size];
        self.sizes().map(|size| median((0..ours.len()).map(|round| ratio(round, size)))).collect()
    }

    pub fn geometric_mean(&self) -> f64 {
        let logs: f64 = self.ratios().into_iter().map(f64::ln).sum();
        (logs / self.case.sizes.len() as f64).exp()
    }

    /// The closest that a contestant has ever come to the fastest rival, as a ratio of times.
    /// For distworld, which is no rival, it is 0.
    pub fn least_lag(&self, contestant: Contestant) -> f64 {
        if contestant == Contestant::Distworld {
            return 0.0;
        }
        let lags = self.times[&contestant].iter().enumerate().flat_map(|(round, times)| {
            self.sizes().map(move |size| times[size] / self.fastest_rival(round, size))
        });
        lags.fold(f64::INFINITY, f64::min)
    }

    fn fastest_rival(&self, round: usize, size: usize) -> f64 {
        let rivals = self.times.iter().filter(|&(&who, _)| who != Contestant::Distworld);
        rivals
            .filter_map(|(_, rounds)| Some(rounds.get(round)?[size]))
            .fold(f64::INFINITY, f64::min)
    }

    fn sizes(&self) -> std::ops::Range<usize> {
        0..self.case.sizes.len()
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounds = self.times[&Contestant::Distworld].len();
        let mut rows = vec![row("Microseconds", self.case.sizes.iter().copied().map(show_size))];
        for (contestant, times) in &self.times {
            let played = times.len();
            let note =
                if played < rounds { format!(" ({played} of {rounds})") } else { String::new() };
            let medians = self.sizes().map(|size| median(times.iter().map(|round| round[size])));
            rows.push(row(format!("{contestant}{note}"), medians.map(figure)));
        }
        rows.push(row("Fastest other / distworld", self.ratios().into_iter().map(figure)));
        writeln!(f, "{}; medians of {rounds} round(s)\n\n{}", self.case, table(&rows))?;
        writeln!(f, "Geometric mean: {:.2}", self.geometric_mean())
    }
}

/// One line for each case.
pub fn summary(scores: &[Score]) -> String {
    let mut rows = vec![row("Fastest other / distworld", ["Geometric mean", "Worst size"])];
    for score in scores {
        let worst = score.ratios().into_iter().fold(f64::INFINITY, f64::min);
        rows.push(row(&score.case, [score.geometric_mean(), worst].map(figure)));
    }
    table(&rows)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

#[cfg(test)]
mod tests {
    use super::super::case::{Collective, Dtype, Transport};
    use super::super::contestant::Peer;
    use super::super::row::Row;
    use super::*;

    #[test]
    fn ratios_pair_each_round_with_its_own_fastest_peer() {
        let mut score = Score::new(Case {
            row: Row::Pair,
            batches: 9,
            collective: Collective::AllReduce,
            dtype: Dtype::F32,
            transport: Transport::Tcp,
            ranks: 2,
            sizes: vec![8, 1024],
            pinned: true,
        });
        let [open_mpi, gloo, mlx] = [Peer::OpenMpi, Peer::Gloo, Peer::Mlx].map(Contestant::Peer);
        // The ratios at 8 B are 2, 3 and 1.
        for (ours, first, second) in [(1.0, 2.0, 9.0), (4.0, 20.0, 12.0), (8.0, 8.0, 9.0)] {
            score.record(Contestant::Distworld, vec![ours, 10.0]);
            score.record(open_mpi, vec![first, 90.0]);
            score.record(gloo, vec![second, 80.0]);
        }
        score.record(mlx, vec![100.0, 480.0]);
        assert_eq!(score.ratios(), [2.0, 8.0]);
        assert!((score.geometric_mean() - 4.0).abs() < 1e-9);
        assert_eq!([gloo, mlx].map(|peer| score.least_lag(peer)), [1.0, 6.0]);
        assert!(
            score.to_string().contains("| MLX (1 of 3)              |  100 |   480 |"),
            "{score}"
        );
    }
}
