//! dist-rdzv alone: rank 0 hands an id to every rank, as one does with NCCL's, under any launcher.
//!
//! ```text
//! torchrun --nproc-per-node 4 --no-python share_id
//! ```

use std::time::{Duration, Instant};

use dist_rdzv::dist_env::{Contract, Settings, Vars};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let vars = Vars::from_process();
    let contract = Contract::detect(&vars)?.ok_or("start this with a launcher")?;
    let settings = Settings::from_vars(&vars)?;
    let deadline = Instant::now() + Duration::from_secs(60);
    let warn = |warning| eprintln!("{warning}");
    let mut exchange = dist_rdzv::join_with(&contract, &settings, deadline, warn)?;

    let mine =
        if exchange.rank() == 0 { format!("id-{}", std::process::id()) } else { String::new() };
    let id = exchange.all_gather(mine.as_bytes(), deadline)?.swap_remove(0);
    println!("rank {} has {}", exchange.rank(), String::from_utf8(id)?);
    Ok(())
}
