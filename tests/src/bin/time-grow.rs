//! For `cargo xtask bench-grow`: hosts join a job one after another, and its rank 0 times each admission.
//!
//! ```text
//! time-grow HOSTS RANKS_A_HOST DISTWORLD
//! ```

use std::time::{Duration, Instant};

use dist_tests::hosts::Network;
use dist_tests::{Process, finish_all};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rank", size] => rank(size.parse()?),
        [hosts, ranks, distworld] => job(hosts.parse()?, ranks.parse()?, distworld),
        _ => Err("expected HOSTS RANKS_A_HOST DISTWORLD".into()),
    }
}

fn job(hosts: u8, ranks: usize, distworld: &str) -> Result {
    let (network, this) =
        (Network::new(hosts).ok_or("cannot make hosts")?, std::env::current_exe()?);
    let mut started: Vec<Process> = Vec::new();
    for host in 0..hosts.into() {
        let mut node = if host == 0 {
            network.listener(0, distworld)
        } else {
            network.newcomer(host, distworld)
        };
        node.args(["run", "-n", &ranks.to_string(), "--"]).arg(&this);
        node.args(["rank", &(usize::from(hosts) * ranks).to_string()]);
        // The harness removes all our variables.
        started.push(Process::spawn(
            node.envs(std::env::var_os("DIST_ENCRYPT").map(|it| ("DIST_ENCRYPT", it))),
        ));
        started[0].wait_for_lines("ranks: ", host);
    }
    finish_all(started).iter().for_each(|node| print!("{}", node.assert_success().stdout));
    Ok(())
}

fn rank(size: usize) -> Result {
    let mut world = distworld::init()?;
    while world.size() < size {
        std::thread::sleep(Duration::from_millis(5));
        world.barrier()?;
        let (start, grown) = (Instant::now(), world.grow()?);
        if grown.size() > world.size() && world.rank() == 0 {
            println!("from {} to {} ranks: {:.1?}", world.size(), grown.size(), start.elapsed());
        }
        world = grown;
    }
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..2000 {
        let start = Instant::now();
        if round % 2 == 0 { world.barrier() } else { world.grow().map(drop) }?;
        times[round % 2].push(start.elapsed());
    }
    let [barrier, grow] = times.map(|mut times| *times.select_nth_unstable(500).1);
    if world.rank() == 0 {
        println!("with nobody waiting, a median of {grow:.1?}; a barrier takes {barrier:.1?}");
    }
    Ok(())
}
