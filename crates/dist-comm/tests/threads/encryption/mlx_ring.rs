//! MLX's ring among ranks that have a key.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use dist_comm::{Communicator, Error, ErrorKind, Op, Options};
use dist_env::{Endpoint, Key};

use super::{LONG, TEXT, assert_caught, options, transfer};
use crate::proxy::{MEDDLINGS, Proxy};
use crate::world::on_threads;

/// An address that nothing listens on, and that no other socket will be given meanwhile.
fn free_address() -> SocketAddr {
    // A port in TIME_WAIT is not handed out again, but a listener that asks for it gets it.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    drop(listener.accept());
    listener.local_addr().unwrap()
}

fn hosts(ranks: usize, connections: usize) -> Vec<Vec<Endpoint>> {
    (0..ranks).map(|_| (0..connections).map(|_| free_address().into()).collect()).collect()
}

/// A ring of two, in which rank 0 reaches rank 1 through `proxy`.
fn ring_through(proxy: &Arc<Proxy>, options: Options) -> Vec<Communicator> {
    let real = hosts(2, 1);
    proxy.real_port.store(real[1][0].port, Ordering::SeqCst);
    let views = [vec![real[0].clone(), vec![proxy.address.into()]], real];
    on_threads(2, move |rank| {
        Communicator::join_mlx_ring(&views[rank], rank, options.clone()).unwrap()
    })
}

/// How each rank's join and first sum end, where some are meant to reach the deadline.
fn attempt(options: Vec<Options>) -> Vec<Result<(), Error>> {
    let hosts = hosts(options.len(), 1);
    on_threads(options.len(), move |rank| {
        let options = options[rank].clone().deadline(Instant::now() + Duration::from_secs(4));
        Communicator::join_mlx_ring(&hosts, rank, options)?.all_reduce(&mut [1_u8], Op::Sum)
    })
}

#[test]
fn sums_are_right_and_strangers_take_no_ranks_place() {
    for encrypts in [false, true] {
        let hosts = hosts(3, 2);
        on_threads(3, move |rank| {
            // Before it joins, rank 0 plays a silent stranger and a garbled one to rank 1.
            let call = || loop {
                match TcpStream::connect((Ipv4Addr::LOCALHOST, hosts[1][0].port)) {
                    Ok(stream) => break stream,
                    Err(_) => std::thread::sleep(Duration::from_millis(5)),
                }
            };
            let _strangers = (rank == 0).then(|| (call(), call().write_all(&[0; 100])));
            let world = Communicator::join_mlx_ring(&hosts, rank, options(encrypts)).unwrap();
            for len in [1, 1000, 1 << 21] {
                let mut data = Vec::from_iter((0..len).map(|index| index + rank as u32));
                world.all_reduce(&mut data, Op::Sum).unwrap();
                assert!((0..len).map(|index| 3 * index + 3).eq(data));
            }
        });
    }
}

#[test]
fn a_key_alone_hides_nothing_and_encryption_does() {
    for encrypts in [false, true] {
        let proxy = Proxy::start(None);
        transfer(&ring_through(&proxy, options(encrypts))).unwrap();
        assert_eq!(proxy.has_seen(TEXT), !encrypts);
    }
}

#[test]
fn meddling_is_an_error_that_names_the_sender() {
    for meddling in MEDDLINGS {
        let proxy = Proxy::start(Some([0, u64::MAX]));
        *proxy.plan.lock().unwrap() = Some((meddling, LONG));
        assert_caught(&transfer(&ring_through(&proxy, options(true))).unwrap_err(), meddling);
    }
}

#[test]
fn neighbours_that_disagree_on_encrypting_name_each_other() {
    for (rank, outcome) in attempt(vec![options(true), options(false)]).into_iter().enumerate() {
        let error = outcome.unwrap_err();
        let theirs = ["DIST_ENCRYPT=off", "DIST_ENCRYPT=on"][rank];
        assert!(error.culprit() == Some(1 - rank) && error.to_string().contains(theirs), "{error}");
    }
}

#[test]
fn a_rank_with_another_key_or_none_gets_no_data() {
    for (other, why) in [
        (options(false).key(Key::new("another")), "did not prove this rank's key"),
        (Options::default(), "has no key"),
    ] {
        let [Err(ours), Err(theirs)] = &attempt(vec![options(false), other])[..] else {
            panic!("a sum succeeded")
        };
        assert!(
            matches!(ours.kind(), ErrorKind::PeerUnreachable { reason, .. } if reason.contains(why)),
            "{ours}"
        );
        assert_eq!([ours.culprit(), theirs.culprit()], [Some(1), Some(0)], "{theirs}");
    }
    let error = attempt(vec![Options::default().encrypt(true); 2]).remove(0).unwrap_err();
    assert!(error.to_string().contains("the same long random DIST_KEY"), "{error}");
}

#[test]
fn a_peer_that_takes_any_byte_for_data_is_sent_none() {
    let (own, listener) = (free_address(), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let hosts = [own, listener.local_addr().unwrap()].map(|address| vec![address.into()]);
    let listener = Arc::new(listener);
    on_threads(2, move |rank| {
        if rank == 0 {
            let options = options(true).deadline(Instant::now() + Duration::from_secs(3));
            let error = Communicator::join_mlx_ring(&hosts, 0, options).unwrap_err();
            return assert!(
                error.culprit() == Some(1) && error.to_string().contains("MLX itself cannot"),
                "{error}"
            );
        }
        // Rank 0 listens before it dials.
        let mut streams = [listener.accept().unwrap().0, TcpStream::connect(own).unwrap()];
        for stream in &mut streams {
            let mut received = Vec::new();
            let _ = stream.read_to_end(&mut received);
            assert_eq!(received, []);
        }
    });
}
