//! For `cargo xtask bench`: runs one measurement on hosts whose links carry 1 Gbit/s each way.
//!
//! ```text
//! shaped-links world HOSTS RANKS_A_HOST DISTWORLD ARGS...   prints what rank 0's host printed
//! shaped-links stream BYTES                                 prints one TCP stream's microseconds
//! ```

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use dist_tests::hosts::Network;
use dist_tests::{Process, run};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PORT: u16 = 29_400;

fn main() -> Result {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["world", hosts, ranks, distworld, ref args @ ..] => {
            world(hosts.parse()?, ranks, distworld, args)
        }
        ["stream", bytes] => stream(bytes),
        ["sink", bytes] => sink(bytes.parse()?),
        ["source", bytes, host] => source(bytes.parse()?, host),
        _ => Err("expected `world HOSTS RANKS_A_HOST DISTWORLD ARGS...` or `stream BYTES`".into()),
    }
}

fn network(hosts: u8) -> Result<Network> {
    let network = Network::new(hosts).ok_or("cannot make hosts")?;
    (0..hosts.into()).for_each(|host| network.host(host).limit_rate("1gbit"));
    Ok(network)
}

fn world(hosts: u8, ranks: &str, distworld: &str, args: &[&str]) -> Result {
    let network = network(hosts)?;
    let store = format!("{}:{PORT}", network.host(0).address());
    let start = |host: usize| {
        let mut node = network.host(host).command(distworld);
        node.args(["run", "-n", ranks, "--store", &store, "--nodes", &hosts.to_string()]);
        node.args(["--node-rank", &host.to_string(), "--", distworld]).args(args);
        // The harness removes all our variables.
        node.envs(std::env::var_os("DIST_ENCRYPT").map(|setting| ("DIST_ENCRYPT", setting)));
        Process::spawn(node.env("DIST_KEY", "shaped links")).deadline(Duration::from_secs(600))
    };
    for node in (0..hosts.into()).map(start).collect::<Vec<_>>() {
        print!("{}", node.finish().assert_success().stdout);
    }
    Ok(())
}

fn stream(bytes: &str) -> Result {
    let (network, this) = (network(2)?, std::env::current_exe()?);
    let sink = Process::spawn(network.host(0).command(&this).args(["sink", bytes]));
    sink.wait_for_line("listening");
    let address = network.host(0).address().to_string();
    let source = run(network.host(1).command(&this).args(["source", bytes, &address]));
    print!("{}", source.assert_success().stdout);
    Ok(())
}

/// Acknowledges every `bytes` that it gets, twice.
fn sink(bytes: usize) -> Result {
    let listener = TcpListener::bind(("0.0.0.0", PORT))?;
    println!("listening");
    let (mut stream, mut buffer) = (listener.accept()?.0, vec![0; bytes]);
    for _ in 0..2 {
        stream.read_exact(&mut buffer)?;
        stream.write_all(&[0])?;
    }
    Ok(())
}

/// Times the second of two transfers, since a collective too is timed on warm connections.
fn source(bytes: usize, host: &str) -> Result {
    let (mut stream, buffer) = (TcpStream::connect((host, PORT))?, vec![1; bytes]);
    stream.set_nodelay(true)?;
    let mut transfer = || -> Result<Duration> {
        let start = Instant::now();
        stream.write_all(&buffer)?;
        stream.read_exact(&mut [0])?;
        Ok(start.elapsed())
    };
    transfer()?;
    println!("{}", transfer()?.as_micros());
    Ok(())
}
