//! dist-comm alone: four threads, each a rank, integrate their way to pi. No launcher is involved.

use dist_comm::{Communicator, Op, Options, Result};
use dist_rdzv::{MemoryStore, StoreExchange};

const RANKS: usize = 4;
const STRIPS: usize = 1_000_000;

fn main() -> Result<()> {
    let store = MemoryStore::new();
    let start = |rank| {
        let mut exchange = StoreExchange::new(store.clone(), rank, RANKS);
        std::thread::spawn(move || {
            integrate(&Communicator::join(&mut exchange, Options::default())?)
        })
    };
    for (rank, thread) in (0..RANKS).map(start).collect::<Vec<_>>().into_iter().enumerate() {
        println!("rank {rank} has {:.10}", thread.join().expect("no rank panics")?);
    }
    Ok(())
}

fn integrate(world: &Communicator) -> Result<f64> {
    let middles =
        (world.rank()..STRIPS).step_by(world.size()).map(|i| (i as f64 + 0.5) / STRIPS as f64);
    let mut area = [middles.map(|x| 4.0 / (1.0 + x * x)).sum::<f64>() / STRIPS as f64];
    world.all_reduce(&mut area, Op::Sum)?;
    Ok(area[0])
}
