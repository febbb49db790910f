//! `cargo xtask bench`: distworld against its peers, on this host.
//!
//! A machine's speed drifts, so the contestants take turns, and a time is only
//! ever divided by another from the same round.

mod case;
mod contestant;
mod plot;
mod score;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::case::{Case, Collective, Dtype, Transport};
use self::contestant::{Contestant, Peer, Programs};
use self::score::Score;

/// A peer this many times slower than another, at every size, sits out later rounds.
const HOPELESS: f64 = 5.0;

/// Times distworld and its peers in turn, and prints how many times faster distworld is.
///
/// Each option takes a list, as in `--ranks 2,4`. The peers are installed on first use.
#[derive(clap::Args)]
pub struct Args {
    /// [default: 2; for an f32 all_reduce, also 4 and 8]
    #[arg(short = 'n', long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(2..))]
    ranks: Vec<u16>,
    /// [default: both]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    transport: Vec<Transport>,
    /// [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    collective: Vec<Collective>,
    /// The peers lack half types, so those are compared with distworld's own f32
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "f32")]
    dtype: Vec<Dtype>,
    /// [default: 8,1KiB,64KiB,1MiB,16MiB; and 128MiB if each rank has a core]
    #[arg(long, value_delimiter = ',', value_parser = case::parse_size)]
    sizes: Vec<u64>,
    /// [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    peers: Vec<Peer>,
    /// How many turns each contestant gets
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// Where the plot goes [default: bench.svg in the target folder]
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<()> {
    let cases = Case::selected(&args)?;
    let mut programs = Programs::build()?;
    let mut scores = Vec::new();
    for case in cases {
        let rivals = Contestant::rivals(&case, &args.peers);
        if rivals.is_empty() {
            eprintln!("skipped {case}: none of the chosen peers has it");
            continue;
        }
        let score = contest(&mut programs, case, rivals, args.rounds.get())?;
        println!("{score}");
        scores.push(score);
    }
    ensure!(!scores.is_empty(), "nothing was measured");
    println!("{}", score::summary(&scores));

    let path = args.plot.unwrap_or_else(|| programs.folder().join("bench.svg"));
    let written = std::fs::write(&path, plot::svg(&scores)?);
    written.with_context(|| format!("cannot write the plot to {}", path.display()))?;
    eprintln!("the plot is in {}", path.display());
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
            let times = programs.time(contestant, &score.case)?;
            score.record(contestant, times);
        }
        // Two rounds, so that one unlucky turn puts nobody out.
        playing.retain(|&contestant| round == 0 || score.least_lag(contestant) < HOPELESS);
        playing.rotate_left(1);
    }
    Ok(score)
}

/// An option's value, as it is typed.
fn name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}
