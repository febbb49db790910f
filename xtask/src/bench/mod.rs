//! `cargo xtask bench`: distworld against its peers, on this host.
//!
//! A machine's speed drifts, so the contestants take turns, and a time is only
//! ever divided by another from the same round.

mod case;
mod contestant;
mod plot;
mod programs;
mod row;
mod score;
mod survey;
mod table;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::case::{Case, Collective, Dtype, Transport, or_all};
use self::contestant::{Contestant, Peer};
use self::programs::Programs;
use self::row::Row;
use self::score::Score;

/// A peer this many times slower than another, at every size, sits out later rounds.
const HOPELESS: f64 = 3.0;

/// Times distworld and its peers in turn, and prints how many times faster distworld is.
///
/// Most options take a list, as in `--ranks 2,4`. The peers are installed on first use.
#[derive(clap::Args)]
pub struct Args {
    /// The rows of the table to measure [default: all]
    #[arg(ignore_case = true)]
    rows: Vec<Row>,
    /// Keep to these transports
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    transport: Vec<Transport>,
    /// Keep to these collectives
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    collective: Vec<Collective>,
    /// Keep to these element types
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    dtype: Vec<Dtype>,
    /// Keep to these peers
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    peers: Vec<Peer>,
    /// Replace each row's numbers of ranks
    #[arg(short = 'n', long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(2..))]
    ranks: Vec<u16>,
    /// Replace each row's sizes
    #[arg(long, value_delimiter = ',', value_parser = case::parse_size)]
    sizes: Vec<u64>,
    /// Replace each row's number of batches in a turn
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    batches: Option<u16>,
    /// How many turns each contestant gets
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Where the plot goes [default: bench.svg in the target folder]
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<()> {
    let rows = or_all(&args.rows);
    let mut programs = Programs::build(rows)?;
    let (mut scores, mut tried, mut failed) = (Vec::new(), 0, 0);
    // One case that fails costs none of the others.
    let mut show = |result: Result<String>| {
        tried += 1;
        match result {
            Ok(table) => println!("{table}"),
            Err(error) => {
                eprintln!("xtask: {error:#}");
                failed += 1;
            }
        }
    };
    for &row in rows {
        let cases = row.cases(&args)?;
        if matches!(row, Row::Scale | Row::Memory) {
            for cases in cases.chunk_by(|a, b| a.transport == b.transport) {
                show(survey::survey(&programs, cases));
            }
            continue;
        }
        for case in cases {
            let rivals = Contestant::rivals(&case, &args.peers);
            if rivals.is_empty() {
                eprintln!("skipped {case}: none of the chosen peers has it");
                continue;
            }
            let score = contest(&mut programs, case, rivals, args.rounds.get());
            show(score.map(|score| scores.push_mut(score).to_string()));
        }
    }
    if !scores.is_empty() {
        println!("{}", score::summary(&scores));
        let path = args.plot.unwrap_or(crate::command::target()?.join("bench.svg"));
        let written = std::fs::write(&path, plot::svg(&scores)?);
        written.with_context(|| format!("cannot write the plot to {}", path.display()))?;
        eprintln!("the plot is in {}", path.display());
    }
    ensure!(tried > 0, "the options leave nothing to measure");
    ensure!(failed == 0, "{failed} of {tried} measurements failed");
    Ok(())
}

fn contest(
    programs: &mut Programs,
    case: Case,
    rivals: Vec<Contestant>,
    rounds: usize,
) -> Result<Score> {
    let mut playing = [vec![Contestant::Distworld], rivals].concat();
    let mut score = Score::new(case);
    for round in 0..rounds {
        for &contestant in &playing {
            eprintln!("{}, round {} of {rounds}: {contestant}", score.case, round + 1);
            let times = programs.time(contestant, &score.case);
            let times = times.with_context(|| format!("{}: {contestant}", score.case))?;
            score.record(contestant, times);
        }
        playing.retain(|&contestant| score.least_lag(contestant) < HOPELESS);
        playing.rotate_left(1);
    }
    Ok(score)
}

/// An option's value, as it is typed.
fn name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}
