//! `cargo xtask bench`: distworld against its peers, on this host.
//!
//! A machine's speed drifts, so the contestants take turns, and a time is only
//! ever divided by another from the same round.

mod case;
mod contestant;
pub mod grow;
pub mod join;
mod patterns;
mod plot;
mod programs;
mod rounds;
mod row;
mod score;
mod survey;
mod table;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::case::{Case, Collective, Dtype, Transport, or_all};
use self::contestant::{Contestant, Peer};
use self::patterns::Group;
use self::programs::Programs;
use self::rounds::Rounds;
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
    /// Keep to these groups of patterns
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    groups: Vec<Group>,
    /// Replace each row's numbers of ranks
    #[arg(short = 'n', long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(2..))]
    ranks: Vec<u16>,
    /// Replace each row's sizes
    #[arg(long, value_delimiter = ',', value_parser = case::parse_size)]
    sizes: Vec<u64>,
    /// Replace each row's number of batches in a turn
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    batches: Option<u16>,
    /// How many turns each contestant gets [default: 5 for limit and the patterns, otherwise 3]
    #[arg(long)]
    rounds: Option<NonZeroUsize>,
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
        let rounds = args.rounds.map_or(row.rounds(), NonZeroUsize::get);
        for case in cases {
            let rivals = Contestant::rivals(&case, &args.peers);
            if rivals.is_empty() {
                eprintln!("skipped {case}: none of the chosen peers has it");
                continue;
            }
            if row.times_patterns() {
                show(patterns::contest(&mut programs, &case, &rivals, rounds, &args.groups));
                continue;
            }
            let score = contest(&mut programs, case, &rivals, rounds);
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
    rivals: &[Contestant],
    count: usize,
) -> Result<Score> {
    let time = |contestant| programs.time(contestant, &case);
    let has_hope = |rounds: &Rounds, contestant| rounds.least_lag(contestant) < HOPELESS;
    let rounds = Rounds::play(&case, rivals, count, time, has_hope)?;
    Ok(Score { case, rounds })
}

/// An option's value, as it is typed.
fn name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}
