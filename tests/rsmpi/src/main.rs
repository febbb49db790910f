//! Correct MPI programs for rsmpi's interface, which give the same output on rsmpi and on us.
//!
//! usage: rsmpi-programs cases | generated FIRST_SEED SEEDS | timing | spawn

mod cases;
mod generated;
mod spawn;
mod timing;

use mpi::traits::*;

/// It has padding and a `bool`, and Rust reorders its fields.
#[derive(Clone, Copy, Debug, Default, Equivalence, PartialEq)]
struct Particle {
    is_alive: bool,
    position: [f64; 2],
    kind: u16,
}

impl Particle {
    fn new(seed: i32) -> Self {
        Self { is_alive: seed % 2 == 0, position: [seed.into(), 0.5], kind: seed as u16 }
    }
}

fn main() {
    let args = Vec::from_iter(std::env::args().skip(1));
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    let world = universe.world();
    match Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["cases"] => cases::run(universe),
        ["generated", first, seeds] => {
            let first: u64 = first.parse().unwrap();
            (first..first + seeds.parse::<u64>().unwrap())
                .for_each(|seed| generated::run(&world, seed));
        }
        ["timing"] => timing::run(&world),
        ["spawn", ..] => spawn::run(&universe),
        _ => panic!("unknown arguments {args:?}"),
    }
}
