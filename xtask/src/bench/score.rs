//! The ratios of a case at each of its sizes.

use std::fmt;

use super::case::{Case, show_size};
use super::contestant::Contestant;
use super::rounds::{Rounds, geometric_mean, minimum};
use super::table::{figure, row, table};

pub struct Score {
    pub case: Case,
    /// It has a column for each of the case's sizes.
    pub rounds: Rounds,
}

impl Score {
    /// For each size, the median over rounds of the fastest rival's time divided by ours.
    pub fn ratios(&self) -> Vec<f64> {
        let rivals = self.rounds.rivals();
        self.sizes().map(|size| self.rounds.ratio(&rivals, size)).collect()
    }

    pub fn geometric_mean(&self) -> f64 {
        geometric_mean(&self.ratios())
    }

    fn sizes(&self) -> std::ops::Range<usize> {
        0..self.case.sizes.len()
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounds = self.rounds.played(Contestant::Distworld);
        let mut rows = vec![row("Microseconds", self.case.sizes.iter().copied().map(show_size))];
        for contestant in self.rounds.contestants() {
            let played = self.rounds.played(contestant);
            let note =
                if played < rounds { format!(" ({played} of {rounds})") } else { String::new() };
            let medians = self.sizes().map(|size| self.rounds.median_time(contestant, size));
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
        let worst = minimum(score.ratios());
        rows.push(row(&score.case, [score.geometric_mean(), worst].map(figure)));
    }
    table(&rows)
}

#[cfg(test)]
mod tests {
    use super::super::case::{Collective, Dtype, Transport};
    use super::super::contestant::Peer;
    use super::super::row::Row;
    use super::*;

    #[test]
    fn ratios_pair_each_round_with_its_own_fastest_peer() {
        let case = Case {
            row: Row::Pair,
            batches: 9,
            collective: Collective::AllReduce,
            dtype: Dtype::F32,
            transport: Transport::Tcp,
            ranks: 2,
            sizes: vec![8, 1024],
            pinned: true,
        };
        let mut rounds = Rounds::default();
        let [open_mpi, gloo, mlx] = [Peer::OpenMpi, Peer::Gloo, Peer::Mlx].map(Contestant::Peer);
        // The ratios at 8 B are 2, 3 and 1.
        for (ours, first, second) in [(1.0, 2.0, 9.0), (4.0, 20.0, 12.0), (8.0, 8.0, 9.0)] {
            rounds.record(Contestant::Distworld, vec![ours, 10.0]);
            rounds.record(open_mpi, vec![first, 90.0]);
            rounds.record(gloo, vec![second, 80.0]);
        }
        rounds.record(mlx, vec![100.0, 480.0]);
        let score = Score { case, rounds };
        assert_eq!(score.ratios(), [2.0, 8.0]);
        assert!((score.geometric_mean() - 4.0).abs() < 1e-9);
        assert_eq!([gloo, mlx].map(|peer| score.rounds.least_lag(peer)), [1.0, 6.0]);
        assert!(
            score.to_string().contains("| MLX (1 of 3)              |  100 |   480 |"),
            "{score}"
        );
    }
}
