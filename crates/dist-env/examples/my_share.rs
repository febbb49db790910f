//! dist-env alone: each rank takes its share of the arguments, and talks to nobody.
//!
//! ```text
//! srun -n 4 my_share data/*.csv
//! ```

use dist_env::{Contract, Vars};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (rank, world) = match Contract::detect(&Vars::from_process())? {
        Some(contract) => (contract.rank, contract.world.ok_or("the launcher gave no world size")?),
        None => (0, 1),
    };
    for item in std::env::args_os().skip(1).skip(rank).step_by(world) {
        println!("rank {rank} of {world} takes {}", item.display());
    }
    Ok(())
}
