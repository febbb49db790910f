//! Finds the steady temperature of a square plate with one hot edge, by Jacobi iteration.
//!
//! ```text
//! cargo run --release --example stencil -- [-n RANKS] [--size CELLS]
//! ```
//!
//! Each rank has a strip of rows. While its edge rows travel to its neighbours, it updates the
//! rows that need nothing from them. Rank 0 then solves the plate alone, and compares every bit.

use std::ops::Range;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use distworld::{Comm, Config, Op};

const HOT: f64 = 100.0;
/// Agreeing whether to stop takes a collective, so it is done only once in this many sweeps.
const ROUND: usize = 10;

/// Solves for a plate's temperature on several ranks, and checks the result against a serial one.
#[derive(Parser)]
struct Args {
    /// How many ranks to start [default: the launcher's, or 4]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// The cells along each side
    #[arg(long, default_value_t = 101, value_parser = clap::value_parser!(u16).range(1..=16384))]
    size: u16,
    /// Stop once a sweep changes no cell by more than this
    #[arg(long, default_value_t = 1e-5)]
    tolerance: f64,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let config = Config::new().default_ranks(4).ranks(args.ranks);
    distworld::launch(config, |world| run(&world, args.size.into(), args.tolerance))
}

fn run(world: &Comm, size: usize, tolerance: f64) -> Result<()> {
    let ranks = world.size();
    ensure!(ranks <= size, "{size} row(s) are too few for {ranks} ranks");
    ensure!(tolerance >= 1e-12, "the tolerance must be at least 1e-12");
    let cells = |rank: usize| (size * (rank + 1) / ranks - size * rank / ranks) * size;
    let counts: Vec<usize> = (0..ranks).map(cells).collect();

    let (strip, sweeps) = solve(world, size, counts[world.rank()] / size, tolerance)?;
    let mut plate = vec![0.0; if world.rank() == 0 { size * size } else { 0 }];
    world.gather_v(&strip, &mut plate, &counts, 0)?;
    if world.rank() == 0 {
        let centre = plate[size / 2 * size + size / 2];
        println!("{sweeps} sweeps on {ranks} rank(s); the centre is at {centre:.2} degrees");
        ensure!(plate == solve_serially(size, tolerance), "the serial answer differs");
        println!("equal to the serial answer");
    }
    Ok(())
}

/// This rank's rows of the answer, and the number of sweeps.
fn solve(world: &Comm, width: usize, rows: usize, tolerance: f64) -> Result<(Vec<f64>, usize)> {
    let rank = world.rank();
    let neighbours = [rank.checked_sub(1), Some(rank + 1).filter(|&next| next < world.size())];
    // The rows just above and below the strip. Where there is no neighbour, they are the plate's edge.
    let mut halos = [vec![HOT; width], vec![0.0; width]];
    let (mut old, mut new) = (vec![0.0; rows * width], vec![0.0; rows * width]);
    let mut sweeps = 0;
    loop {
        let edges = [&old[..width], &old[(rows - 1) * width..]];
        let mut change = world.scope(|scope| {
            for ((neighbour, halo), edge) in neighbours.iter().zip(&mut halos).zip(edges) {
                if let Some(neighbour) = *neighbour {
                    scope.recv(halo, neighbour, 0);
                    scope.send(edge, neighbour, 0);
                }
            }
            Ok(relax(&old, &mut new, width, 1..rows - 1, [&[], &[]]))
        })?;
        for row in [0, rows - 1] {
            change = change.max(relax(&old, &mut new, width, row..row + 1, [&halos[0], &halos[1]]));
        }
        std::mem::swap(&mut old, &mut new);
        sweeps += 1;
        if sweeps % ROUND == 0 {
            world.all_reduce(std::slice::from_mut(&mut change), Op::Max)?;
            if change <= tolerance {
                return Ok((old, sweeps));
            }
        }
    }
}

fn solve_serially(size: usize, tolerance: f64) -> Vec<f64> {
    let (top, bottom) = (vec![HOT; size], vec![0.0; size]);
    let (mut old, mut new) = (vec![0.0; size * size], vec![0.0; size * size]);
    for sweeps in 1.. {
        let change = relax(&old, &mut new, size, 0..size, [&top, &bottom]);
        std::mem::swap(&mut old, &mut new);
        if sweeps % ROUND == 0 && change <= tolerance {
            break;
        }
    }
    old
}

/// Makes each cell of `rows` the mean of its four neighbours, and returns the largest change.
fn relax(
    old: &[f64],
    new: &mut [f64],
    width: usize,
    rows: Range<usize>,
    halos: [&[f64]; 2],
) -> f64 {
    let old_row = |row: usize| old.get(row * width..(row + 1) * width);
    let mut change = 0.0f64;
    for row in rows {
        let above = row.checked_sub(1).and_then(old_row).unwrap_or(halos[0]);
        let below = old_row(row + 1).unwrap_or(halos[1]);
        let here = &old[row * width..][..width];
        for (i, cell) in new[row * width..][..width].iter_mut().enumerate() {
            let left = if i > 0 { here[i - 1] } else { 0.0 };
            let right = here.get(i + 1).unwrap_or(&0.0);
            *cell = (above[i] + below[i] + left + right) / 4.0;
            change = change.max((*cell - here[i]).abs());
        }
    }
    change
}
