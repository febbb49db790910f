//! A tokio server whose workers are ranks. A client sends a line with a number, and learns how many
//! primes lie below it.
//!
//! ```text
//! cargo run --release --example server -- [-n RANKS] [--port PORT]
//! ```
//!
//! With a port it serves until it is stopped; try `nc localhost PORT`. Without one it plays a few clients
//! itself, while one worker stalls and another is killed.
//!
//! A death fails every communicator that has the dead rank. So the server shares a communicator of two
//! with each worker, and loses only that one.

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use distworld::{ANY_TAG, Comm, Config, ErrorKind};
use rustix::process::{Signal, getpid, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinSet;

/// The ranks within a pair.
const SERVER: usize = 0;
const WORKER: usize = 1;
/// What an order tells a worker to do, beside its job.
const WORK: u64 = 0;
const STALL: u64 = 1;
const DIE: u64 = 2;
const STOP: u64 = 3;
const MAX_LIMIT: u64 = 100_000_000;

/// Serves prime counts from a pool of worker ranks.
#[derive(Parser)]
struct Args {
    /// How many ranks to start: the server and its workers [default: the launcher's, or 4]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// Serve on this port of the loopback interface, and play no clients
    #[arg(long)]
    port: Option<u16>,
    /// How many milliseconds a worker has for a job
    #[arg(long, default_value_t = 1000)]
    deadline: u64,
}

struct Job {
    limit: u64,
    answer: oneshot::Sender<String>,
}

/// The jobs that no worker has taken.
#[derive(Clone)]
struct Queue {
    sender: mpsc::UnboundedSender<Option<Job>>,
    receiver: Arc<Mutex<mpsc::UnboundedReceiver<Option<Job>>>>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let config = Config::new().default_ranks(4).ranks(args.ranks).min_ranks(2);
    distworld::launch(config, |world| run(&world, &args))
}

fn run(world: &Comm, args: &Args) -> Result<()> {
    ensure!(world.size() >= 3, "start at least 3 ranks: a server, and a worker to spare");
    let (deadline, mut pairs) = (Duration::from_millis(args.deadline), Vec::new());
    for worker in 1..world.size() {
        pairs.extend(world.split([0, worker].contains(&world.rank()).then_some(0), 0)?);
    }
    if world.rank() > 0 {
        return work(&pairs[0], deadline);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(serve(pairs, args.port, deadline))
}

/// A worker is a plain blocking program. Each reply has the tag of its order.
fn work(pair: &Comm, deadline: Duration) -> Result<()> {
    loop {
        let mut order = [0u64; 2];
        let tag = pair.recv(&mut order, SERVER, ANY_TAG)?.tag;
        match order[0] {
            STALL => std::thread::sleep(2 * deadline),
            DIE => kill_process(getpid(), Signal::KILL)?,
            STOP => return Ok(()),
            _ => {}
        }
        let is_prime = |&n: &u64| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
        pair.send(&Vec::from_iter((2..order[1]).filter(is_prime)), SERVER, tag)?;
    }
}

async fn serve(pairs: Vec<Comm>, port: Option<u16>, deadline: Duration) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.unwrap_or(0))).await?;
    let (address, (sender, receiver)) = (listener.local_addr()?, mpsc::unbounded_channel());
    let (queue, mut workers) =
        (Queue { sender, receiver: Arc::new(receiver.into()) }, JoinSet::new());
    for (index, pair) in pairs.into_iter().enumerate() {
        let fault = [STALL, DIE].get(index).filter(|_| port.is_none()).copied();
        workers.spawn(manage(pair, index + 1, queue.clone(), deadline, fault.unwrap_or(WORK)));
    }
    println!("listening on {address}");

    let mut clients = JoinSet::new();
    for limit in (1..=8).filter(|_| port.is_none()).map(|step| step * 20_000) {
        clients.spawn(async move {
            let (mut socket, mut answer) = (TcpStream::connect(address).await?, String::new());
            socket.write_all(format!("{limit}\n").as_bytes()).await?;
            BufReader::new(socket).read_line(&mut answer).await.map(|_| print!("{answer}"))
        });
    }
    while port.is_some() || !clients.is_empty() {
        tokio::select! {
            client = listener.accept() => drop(tokio::spawn(talk(client?.0, queue.clone()))),
            Some(played) = clients.join_next() => played??,
            _ = workers.join_next() => ensure!(!workers.is_empty(), "no worker is left"),
        }
    }
    (0..workers.len()).for_each(|_| drop(queue.sender.send(None)));
    workers.join_all().await;
    Ok(())
}

/// Answers one client's line.
async fn talk(mut socket: TcpStream, queue: Queue) -> Result<()> {
    let (mut line, (answer, answered)) = (String::new(), oneshot::channel());
    BufReader::new((&mut socket).take(100)).read_line(&mut line).await?;
    let text = match line.trim().parse() {
        Ok(limit @ ..=MAX_LIMIT) => {
            let _ = queue.sender.send(Some(Job { limit, answer }));
            answered.await?
        }
        _ => format!("send a number up to {MAX_LIMIT}"),
    };
    Ok(socket.write_all(format!("{text}\n").as_bytes()).await?)
}

/// Feeds one worker until it is lost, or the queue says `None`. Its first order is `first`.
async fn manage(pair: Comm, rank: usize, queue: Queue, deadline: Duration, mut first: u64) {
    for tag in (0..u32::MAX).cycle() {
        let job = tokio::select! {
            job = async { queue.receiver.lock().await.recv().await.flatten() } => job,
            // No message has this tag, so the receive ends only if the worker is lost. Dropping a
            // receive, as `select!` does with the branch that loses, never loses a message.
            Err(error) = pair.nonblocking().recv_vec::<u8>(WORKER, u32::MAX) => {
                return println!("worker {rank} was lost while idle: {error}");
            }
        };
        let Some(Job { limit, answer }) = job else { break };
        match ask(&pair, [std::mem::replace(&mut first, WORK), limit], tag, deadline).await {
            Ok(Some(count)) => _ = answer.send(format!("{count} primes below {limit}")),
            Ok(None) => _ = answer.send(format!("no answer for {limit} within {deadline:?}")),
            Err(error) => {
                let _ = queue.sender.send(Some(Job { limit, answer }));
                return println!("worker {rank} was lost, so another takes its job: {error}");
            }
        }
    }
    // Wait until the worker has taken this, or one that is late would reply to a server that has gone.
    let _ = pair.with_synchronous_sends().nonblocking().send([STOP, 0], WORKER, 0).await;
}

/// How many primes the worker finds, or `None` if it misses the deadline.
async fn ask(
    pair: &Comm,
    order: [u64; 2],
    tag: u32,
    deadline: Duration,
) -> distworld::Result<Option<usize>> {
    // This send is over once the worker has taken the order, so an earlier job that is still running
    // does not count against the deadline.
    pair.with_synchronous_sends().nonblocking().send(order, WORKER, tag).await?;
    match pair.with_timeout(deadline).nonblocking().recv_vec::<u64>(WORKER, tag).await {
        Ok((primes, _)) => Ok(Some(primes.len())),
        Err(error) if matches!(error.kind(), ErrorKind::Timeout { .. }) => {
            // The worker cannot go on until its long reply has been taken.
            pair.nonblocking().recv_vec::<u64>(WORKER, tag).discard();
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
