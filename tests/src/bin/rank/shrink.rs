//! The scenario of a world that shrinks.

use std::time::Duration;

use distworld::{Comm, Op};

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[("survive", survive)];

/// `survive LEFT [RANK]`: sums, and shrinks after each failure, until `LEFT` ranks are left. The rank
/// named last dies where it would have shrunk.
fn survive(args: &[String]) -> Outcome {
    let mut world = distworld::init()?;
    let (first_rank, left) = (world.rank(), args[0].parse()?);
    println!("rank {first_rank} is ready, pid {}", std::process::id());
    let step = |world: &Comm| {
        let mut ones = vec![1f32; 100_000];
        world.all_reduce(&mut ones, Op::Sum)?;
        assert!(ones.iter().all(|&sum| sum == world.size() as f32));
        let mut ranks = vec![0; world.size()];
        world.all_gather(&[first_rank], &mut ranks).map(|()| ranks)
    };
    loop {
        match step(&world) {
            Ok(ranks) if ranks.len() <= left => {
                println!("{} of {ranks:?}", world.rank());
                return Ok(());
            }
            Ok(_) => std::thread::sleep(Duration::from_millis(1)),
            Err(_) if args.get(1) == Some(&first_rank.to_string()) => std::process::abort(),
            Err(_) => world = world.shrink()?,
        }
    }
}
