//! The stores, through their public interface, on real sockets and folders. Ranks are threads.

mod access;
mod conformance;
mod exchange;
mod folder;
mod joining;
mod pmi;
mod restarts;
mod server;

use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use dist_env::{Contract, Settings, Vars};
use dist_rdzv::{Access, Error, Exchange, TcpServer};

/// A deadline that a passing test never reaches.
fn later() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

/// A deadline that a test means to reach, with time for every thread to arrive first.
fn shortly() -> Instant {
    Instant::now() + Duration::from_secs(2)
}

fn loopback_server(access: Access) -> TcpServer {
    TcpServer::bind(([127, 0, 0, 1], 0).into(), access).unwrap()
}

/// An address that nothing listens on, and that no other socket will be given meanwhile.
fn free_address() -> SocketAddr {
    // A port in TIME_WAIT is not handed out again, but a listener that asks for it gets it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let _client = std::net::TcpStream::connect(address).unwrap();
    drop(listener.accept().unwrap());
    address
}

/// Runs `each` on a thread per rank, and returns the results in order.
fn on_ranks<T: Send>(
    ranks: impl IntoIterator<Item = usize>,
    each: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let each = &each;
        let threads: Vec<_> =
            ranks.into_iter().map(|rank| scope.spawn(move || each(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Joins as a process with these variables would.
fn join_with(vars: &Vars, deadline: Instant) -> dist_rdzv::Result<Box<dyn Exchange>> {
    let contract = Contract::detect(vars).unwrap().unwrap();
    let key = Settings::from_vars(vars).unwrap().key;
    dist_rdzv::join(&contract, key.as_ref(), deadline, |warning| panic!("unexpected: {warning}"))
}

fn rank_vars(rank: usize, size: usize, rendezvous: &str) -> Vars {
    Vars::from_iter([
        ("DIST_RANK", rank.to_string()),
        ("DIST_WORLD", size.to_string()),
        ("DIST_RENDEZVOUS", rendezvous.to_owned()),
    ])
}

fn join_error(vars: &Vars, deadline: Instant) -> Error {
    join_with(vars, deadline).err().expect("this join should fail")
}

/// Panics unless the error says that just `absent` of `world` ranks never came, and names each.
#[track_caller]
fn assert_missing(error: &Error, absent: &[usize], world: usize) {
    let Error::Missing { ranks, size, .. } = error else { panic!("{error}") };
    assert_eq!((&ranks[..], *size), (absent, world), "{error}");
    assert_blames(error, absent[0]);
    assert!(
        absent.iter().all(|rank| error.to_string().contains(&format!("rank {rank}"))),
        "{error}"
    );
}

/// Panics unless both the error's fields and its text name `culprit`.
#[track_caller]
fn assert_blames(error: &Error, culprit: usize) {
    assert_eq!(error.culprit(), Some(culprit), "{error}");
    assert!(error.to_string().contains(&format!("rank {culprit}")), "{error}");
}

/// Panics unless the error is [`Error::Invalid`], for a reason that mentions `part`.
#[track_caller]
fn assert_invalid(error: Error, part: &str) {
    assert!(matches!(&error, Error::Invalid(reason) if reason.contains(part)), "{error}");
}

/// Panics unless no store of the job answered, and what was there instead mentions `found`.
#[track_caller]
fn assert_no_store(error: Error, found: &str) {
    assert!(matches!(&error, Error::NoStore { cause, .. } if cause.contains(found)), "{error}");
}

/// Checks that all ranks are in one world, and that all of them pass `tag`.
fn assert_one_world(exchange: &mut dyn Exchange, tag: &str) {
    let value = |rank| format!("{tag} {rank}").into_bytes();
    let values = exchange.all_gather(&value(exchange.rank()), later()).unwrap();
    assert_eq!(values, (0..exchange.size()).map(value).collect::<Vec<_>>());
}
