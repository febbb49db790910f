//! Times the exchange with which a large job joins. Each rank is a thread.
//!
//! usage: joiners RANKS [HOST:PORT of PyTorch's store]

use std::thread;
use std::time::{Duration, Instant};

use dist_rdzv::dist_env::{Contract, Key, Vars};
use dist_rdzv::{Access, TcpServer};

/// About the lengths of the two records that a real rank gives.
const VALUES: [usize; 2] = [140, 40];

type Error = Box<dyn std::error::Error + Send + Sync>;

fn main() -> Result<(), Error> {
    let size: usize = std::env::args().nth(1).ok_or("give a number of ranks")?.parse()?;
    dist_rdzv::dial::reserve_descriptors(2 * size);
    let key = Key::new("key");
    let server = TcpServer::bind("127.0.0.1:0".parse()?, Access::job("", Some(key.clone())))?;
    let theirs = std::env::args().nth(2);
    let address = theirs.clone().unwrap_or(server.local_addr().to_string());
    let rendezvous = format!("store://{address}");
    let key = theirs.is_none().then_some(&key);

    let (start, bytes_before) = (Instant::now(), loopback_bytes()?);
    let deadline = start + Duration::from_secs(300);
    let join = |rank: usize| -> Result<(), Error> {
        let vars = Vars::from_iter([
            ("DIST_RANK", rank.to_string()),
            ("DIST_WORLD", size.to_string()),
            ("DIST_RENDEZVOUS", rendezvous.clone()),
        ]);
        let contract = Contract::detect(&vars)?.ok_or("these variables describe a rank")?;
        let mut exchange = dist_rdzv::join(&contract, key, deadline, drop)?;
        for length in VALUES {
            let values = exchange.all_gather(&vec![rank as u8; length], deadline)?;
            assert!((0..size).all(|rank| values[rank][length - 1] == rank as u8));
        }
        Ok(())
    };
    thread::scope(|scope| {
        let ranks = Vec::from_iter((0..size).map(|rank| scope.spawn(move || join(rank))));
        ranks.into_iter().try_for_each(|rank| rank.join().expect("no rank panics"))
    })?;
    let megabytes = (loopback_bytes()? - bytes_before) as f64 / 1e6;
    println!("{size} ranks: {:.2} s, {megabytes:.0} MB", start.elapsed().as_secs_f64());
    Ok(())
}

/// Only Linux counts them there.
fn loopback_bytes() -> Result<u64, Error> {
    Ok(std::fs::read_to_string("/sys/class/net/lo/statistics/rx_bytes")?.trim().parse()?)
}
