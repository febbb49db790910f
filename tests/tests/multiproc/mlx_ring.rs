//! The mlx-ring backend among Rust ranks and plain sockets. `interop` has the rings with real MLX.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Barrier;
use std::time::Duration;

use dist_tests::errors::{Failure, blame, kind};
use dist_tests::joining::HostFile;
use dist_tests::{Process, Signal, eventually, rank, wait_all};
use distworld::{ANY_SOURCE, Backend, Comm, Complex, Config, ErrorKind, Op, init_with};

fn config() -> Config {
    // These ranks are threads of the test, which the harness's deadline does not reach.
    let ring = Config::new().backend(Backend::MlxRing);
    ring.init_timeout(Duration::from_secs(45)).op_timeout(Duration::from_secs(60))
}

/// Runs `body` on each rank of a ring of threads.
fn ring(ranks: usize, connections: usize, config: Config, body: impl Fn(Comm) + Sync) {
    let hosts = HostFile::new(ranks, connections).hosts();
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            let (hosts, config, body) = (&hosts, config.clone(), &body);
            scope.spawn(move || body(init_with(hosts, rank, config).unwrap()));
        }
    });
}

/// Rank 0 of two, and the sockets of a rank 1 that the test plays: the one that it dialled, and
/// the one that it accepted.
fn with_plain_peer(config: Config) -> (Comm, TcpStream, TcpStream) {
    let hosts = HostFile::new(2, 1).hosts();
    let listener = TcpListener::bind(&hosts[1]).unwrap();
    listener.set_nonblocking(true).unwrap();
    std::thread::scope(|scope| {
        let ours = scope.spawn(|| init_with(&hosts, 0, config).unwrap());
        let mut accepted = None;
        eventually("rank 0 dials", || {
            let has_ended = ours.is_finished();
            accepted = listener.accept().ok();
            accepted.is_some() || has_ended
        });
        let (accepted, _) = accepted.expect("rank 0 ended before it dialled");
        accepted.set_nonblocking(false).unwrap();
        // Rank 0 listens before it dials.
        let dialled = TcpStream::connect(&hosts[0]).unwrap();
        accepted.set_read_timeout(Some(Duration::from_secs(45))).unwrap();
        dialled.set_read_timeout(Some(Duration::from_secs(45))).unwrap();
        (ours.join().unwrap(), dialled, accepted)
    })
}

fn neighbours(world: &Comm) -> (usize, usize) {
    ((world.rank() + world.size() - 1) % world.size(), (world.rank() + 1) % world.size())
}

#[test]
fn collectives_and_messages_are_right_at_every_shape() {
    for (ranks, connections) in [(2, 1), (3, 2), (5, 3)] {
        ring(ranks, connections, config(), |world| {
            let (left, right) = neighbours(&world);
            for count in [0, 1, ranks - 1, ranks, ranks + 1, 1025, ranks * 100_003] {
                let of = |rank: usize| (0..count).map(move |index| (index * 31 + rank) as u64);
                let own: Vec<_> = of(world.rank()).collect();
                let mut data = own.clone();
                world.all_reduce(&mut data, Op::Sum).unwrap();
                let base = (0..ranks as u64).sum::<u64>();
                assert!(of(0).map(|first| first * ranks as u64 + base).eq(data.iter().copied()));
                let mut all = vec![0; count * ranks];
                world.all_gather(&own, &mut all).unwrap();
                assert!((0..ranks).flat_map(of).eq(all));
                for (to, from) in [(right, left), (left, right)] {
                    let status = world.send_recv(&own, to, 0, &mut data, from, 0).unwrap();
                    assert_eq!((status.source, status.count), (from, count));
                    assert!(of(from).eq(data.iter().copied()));
                }
            }
            let mut most = [Complex::new(1.0f32, world.rank() as f32)];
            world.all_reduce(&mut most, Op::Max).unwrap();
            assert_eq!(most[0].im, (ranks - 1) as f32);
            assert!(
                world.any(world.rank() == 1).unwrap() && !world.all(world.rank() == 1).unwrap()
            );
        });
    }
}

#[test]
fn the_wire_is_bare_payload_however_it_is_cut_up() {
    let (world, mut dialled, mut accepted) = with_plain_peer(config());
    let request = world.nonblocking().all_reduce(vec![1u32, 2, 3], Op::Sum);
    // Rank 1's own segment, and then the finished first one.
    accepted.set_nodelay(true).unwrap();
    for byte in [30u32, 11, 22].map(u32::to_le_bytes).concat() {
        accepted.write_all(&[byte]).unwrap();
        std::thread::sleep(Duration::from_millis(2));
    }
    assert_eq!(request.wait().unwrap(), [11, 22, 33]);
    world.close();
    let mut written = Vec::new();
    dialled.read_to_end(&mut written).unwrap();
    assert_eq!(written, [1u32, 2, 33].map(u32::to_le_bytes).concat());
    assert_eq!(accepted.read(&mut [0]).unwrap(), 0);
}

#[test]
fn nonblocking_calls_keep_their_order_and_an_untouched_receive_can_be_cancelled() {
    ring(3, 2, config(), |world| {
        let (calls, (left, right)) = (world.nonblocking(), neighbours(&world));
        world.any(true).unwrap();
        let sums: Vec<_> =
            (1..5).map(|n| calls.all_reduce(vec![n; 70_000 * n as usize], Op::Sum)).collect();
        let received = calls.recv(vec![0; 1 << 20], left, 0);
        world.send(&vec![world.rank(); 1 << 20], right, 0).unwrap();
        assert_eq!(received.wait().unwrap().0, vec![left; 1 << 20]);
        for (n, sum) in (1..5u32).zip(sums) {
            assert_eq!(sum.wait().unwrap(), vec![3 * n; 70_000 * n as usize]);
        }
    });
    let (world, mut dialled, _accepted) = with_plain_peer(config());
    assert!(world.nonblocking().recv(vec![0u8], 1, 0).cancel().unwrap().is_none());
    dialled.write_all(&[7]).unwrap();
    assert_eq!(world.nonblocking().recv(vec![0u8], 1, 0).wait().unwrap().0, [7]);
}

#[test]
fn what_mlx_lacks_is_unsupported_and_the_ring_goes_on() {
    ring(4, 1, config(), |world| {
        let ((left, right), far) = (neighbours(&world), (world.rank() + 2) % 4);
        let (one, mut four) = ([1.0f32], [0.0f32; 4]);
        let refusals = [
            world.barrier(),
            world.broadcast(&mut four, 0),
            world.reduce(&mut four, Op::Sum, 0),
            world.all_reduce(&mut four, Op::Mean),
            world.all_reduce(&mut four, |a: f32, b: f32| a + b),
            world.all_reduce(&mut [Complex::new(0.0f64, 0.0)], Op::Sum),
            world.with_order(distworld::Order::Ascending).all_reduce(&mut four, Op::Sum),
            world.all_reduce(&mut [distworld::Located::new(1.0f32, 0)], Op::Min),
            world.scan(&mut four, Op::Sum),
            world.all_gather_v(&one, &mut four, &[1; 4]),
            world.all_to_all_v(&[0.0; 4], &[1; 4], &mut four, &[1; 4]),
            world.split(Some(0), 0).map(drop),
            world.duplicate().map(drop),
            world.shrink().map(drop),
            world.spawn(0, rank("idle"), 1).map(drop),
            world.send(&one, far, 0),
            world.send(&one, world.rank(), 0),
            world.send(&one, right, 1),
            world.recv(&mut four, ANY_SOURCE, 0).map(drop),
            world.recv_vec::<u8>(left, 0).map(drop),
            world.probe(left, 0).map(drop),
            world.try_probe(left, 0).map(drop),
            world.nonblocking().barrier().wait(),
        ];
        for (index, refusal) in refusals.into_iter().enumerate() {
            let error = refusal.unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Unsupported(_)), "call {index}: {error}");
        }
        assert!(world.all(true).unwrap());
    });
}

#[test]
fn a_closed_rank_fails_every_other_and_they_stay_failed() {
    // Nobody's exit may be what tells the rank beyond.
    let end = Barrier::new(5);
    ring(5, 2, config(), |world| {
        if world.rank() == 2 {
            world.close();
        }
        let results = [(); 2].map(|()| world.all_reduce(&mut vec![0u8; 8 << 20], Op::Sum));
        end.wait();
        let errors = results.map(Result::unwrap_err);
        if world.rank() != 2 {
            assert!(
                errors.iter().all(|error| matches!(error.kind(), ErrorKind::PeerLeft { .. })),
                "{errors:?}"
            );
            assert_eq!(errors[0].culprit(), errors[1].culprit());
        }
    });
}

#[test]
fn a_send_to_a_closed_rank_fails() {
    let (world, _dialled, accepted) = with_plain_peer(config());
    // Closing is not enough: a child that another test is starting has a copy until its exec.
    accepted.shutdown(Shutdown::Both).unwrap();
    drop(accepted);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(world.send(&[1u8], 1, 0).unwrap_err().culprit(), Some(1));
}

#[test]
fn both_timeouts_name_the_silent_neighbour() {
    let second = Duration::from_secs(1);
    let (world, _dialled, _accepted) = with_plain_peer(config().op_timeout(second));
    let error = world.any(true).unwrap_err();
    Failure::of(&error).assert(&blame("Timeout", 1));

    let (world, _dialled, _accepted) = with_plain_peer(config().peer_timeout(second));
    let error = world.send(&vec![0u8; 64 << 20], 1, 0).unwrap_err();
    Failure::of(&error).assert(&blame("PeerSilent", 1).mentioning("no heartbeat"));
}

#[test]
fn a_rank_of_another_backend_is_never_read_as_data() {
    // It greets only after the ring has formed.
    let (world, mut dialled, _accepted) = with_plain_peer(config());
    dialled.write_all(&dist_rdzv::dial::handshake_request()).unwrap();
    let error = world.recv(&mut [0u8], 1, 0).unwrap_err();
    Failure::of(&error).assert(&kind("Rendezvous::Protocol").mentioning("different backends"));
}

#[test]
fn a_ring_that_cannot_form_says_why() {
    let hosts = HostFile::new(3, 1).hosts();
    let [first, second, third] = [0, 1, 2].map(|rank| hosts[rank].as_str());
    let (two, brief) =
        (format!("{second},{third}"), config().init_timeout(Duration::from_millis(300)));
    let _busy = TcpListener::bind(third).unwrap();
    let (invalid, unreachable) =
        (|| kind("InvalidArgument"), || blame("PeerUnreachable", 1).with("host", "127.0.0.1"));
    for (hosts, config, expected, why) in [
        ([first, &two], config(), invalid(), "rank 1 has 2 address(es), but rank 0 has 1".into()),
        ([first, first], config(), invalid(), format!("{first} is listed for rank 1")),
        ([third, first], config(), kind("System"), third.into()),
        ([first, second], brief.clone(), unreachable(), second.into()),
        ([first, third], brief, unreachable(), first.into()),
    ] {
        Failure::of(&init_with(hosts, 0, config).unwrap_err()).assert(&expected.mentioning(why));
    }
}

fn start_summing(peer_timeout: &str) -> [Process; 4] {
    let hosts = HostFile::new(4, 1);
    let vars = [("DIST_BACKEND", "mlx-ring"), ("DIST_PEER_TIMEOUT", peer_timeout)];
    let ranks = [0, 1, 2, 3].map(|index| {
        Process::spawn(rank("backend-loop").arg("64").envs(hosts.vars(index)).envs(vars))
    });
    wait_all(&ranks, "ready");
    ranks
}

fn errors_of(ranks: [Process; 3]) -> Vec<Failure> {
    ranks.into_iter().flat_map(|rank| rank.finish().assert_code(1).errors()).collect()
}

#[test]
fn a_killed_process_ends_the_ring() {
    let [victim, others @ ..] = start_summing("300");
    victim.signal(Signal::KILL);
    let errors = errors_of(others);
    assert!(errors.iter().any(|error| error.is(&blame("PeerLeft", 0))), "{errors:?}");
}

#[test]
fn suspending_the_whole_ring_is_harmless_and_stopping_one_rank_is_not() {
    let ranks = start_summing("3");
    ranks.iter().for_each(|process| process.signal(Signal::STOP));
    eventually("all are stopped", || {
        ranks.iter().all(|process| dist_tests::is_stopped(process.pid()))
    });
    std::thread::sleep(Duration::from_secs(4));
    ranks.iter().for_each(|process| process.signal(Signal::CONT));
    std::thread::sleep(Duration::from_millis(500));
    assert!(ranks.iter().all(|process| process.status().is_none()));

    let [stopped, others @ ..] = ranks;
    stopped.signal(Signal::STOP);
    let errors = errors_of(others);
    let silent = kind("PeerSilent").with("silence_ms", 3000);
    assert!(errors.iter().any(|error| error.is(&silent)), "{errors:?}");
}
