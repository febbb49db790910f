//! From a contract to an exchange over TCP, and what each failure says.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use dist_env::{Contract, Endpoint, Key, Meeting, Vars};
use dist_rdzv::conformance::check_exchange;
use dist_rdzv::{Access, Error, Store, TcpServer, declare_exited};

use crate::{
    assert_blames, assert_missing, assert_no_store, assert_one_world, free_address, join_error,
    join_with, later, loopback_server, on_ranks, rank_vars, shortly,
};

fn served_by_rank_0() -> String {
    format!("tcp://{}", free_address())
}

#[test]
fn ranks_may_start_in_any_order() {
    for late in 0..3 {
        let at = served_by_rank_0();
        on_ranks(0..3, |rank| {
            thread::sleep(Duration::from_millis(if rank == late { 100 } else { 0 }));
            let mut exchange = join_with(&rank_vars(rank, 3, &at), later()).unwrap();
            assert_eq!(exchange.local_ip(), Some(Ipv4Addr::LOCALHOST.into()));
            check_exchange(&mut *exchange);
        });
    }
}

#[test]
fn a_world_of_256_joins() {
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        crate::server::most_descriptors(),
    )
    .unwrap();
    let at = served_by_rank_0();
    on_ranks(0..256, |rank| {
        assert_one_world(&mut *join_with(&rank_vars(rank, 256, &at), later()).unwrap(), "many");
    });
}

#[test]
fn each_join_of_a_job_is_a_new_generation() {
    let supervisor = loopback_server(Access::job("", None));
    for at in [served_by_rank_0(), format!("store://{}", supervisor.local_addr())] {
        on_ranks(0..4, |rank| {
            for round in 0..25 {
                let mut exchange = join_with(&rank_vars(rank, 4, &at), later()).unwrap();
                assert_one_world(&mut *exchange, &round.to_string());
            }
        });
    }
}

#[test]
fn every_rank_names_those_that_never_came() {
    let (at, deadline) = (served_by_rank_0(), shortly());
    // Rank 4 would wait on, but hears from rank 0 before the store goes away.
    let errors = on_ranks([0, 2, 4], |rank| {
        join_error(&rank_vars(rank, 5, &at), if rank == 4 { later() } else { deadline })
    });
    for error in errors {
        assert_missing(&error, &[1, 3], 5);
    }
}

#[test]
fn an_absent_rank_0_is_named() {
    let supervisor = loopback_server(Access::job("", None));
    let places = [served_by_rank_0(), format!("store://{}", supervisor.local_addr())];
    let deadline = shortly();
    let errors = on_ranks(0..4, |i| join_error(&rank_vars(1 + i % 2, 3, &places[i / 2]), deadline));
    errors.iter().for_each(|error| assert_blames(error, 0));
    assert!(matches!(errors[0], Error::NoStore { .. }), "{}", errors[0]);
    assert_missing(&errors[3], &[0], 3);
}

#[test]
fn ranks_that_disagree_on_the_size_all_say_so() {
    let at = served_by_rank_0();
    for error in on_ranks(0..3, |rank| join_error(&rank_vars(rank, [3, 3, 4][rank], &at), later()))
    {
        assert!(matches!(error, Error::SizeMismatch { theirs: 4, size: 3, .. }), "{error}");
        assert_blames(&error, 2);
    }
}

#[test]
fn another_program_holds_the_port() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let chatty = TcpListener::bind("127.0.0.1:0").unwrap();
    let plain_store = loopback_server(Access::open());
    let other_job = loopback_server(Access::job("other", None));
    let cases = [
        (silent.local_addr().unwrap(), "stayed silent"),
        (chatty.local_addr().unwrap(), "some other program"),
        (plain_store.local_addr(), "such as PyTorch's"),
        (other_job.local_addr(), "a job with another id"),
    ];
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    let greeter = chatty.try_clone().unwrap();
    let greeter = thread::spawn(move || {
        // Rank 0 dials too, to see whether its twin holds the port, so every caller is greeted.
        for mut stream in greeter.incoming().flatten().take_while(|_| !IS_DONE.load(SeqCst)) {
            let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
            let _ = std::io::copy(&mut stream, &mut std::io::sink());
        }
    });

    let deadline = shortly();
    on_ranks(0..cases.len(), |case| {
        let (address, found) = cases[case];
        let at = format!("tcp://{address}");
        let busy = join_error(&rank_vars(0, 2, &at), later());
        assert!(matches!(busy, Error::PortBusy { .. }), "{busy}");
        assert!(busy.to_string().contains(&address.to_string()), "{busy}");
        assert_no_store(join_error(&rank_vars(1, 2, &at), deadline), found);
    });
    IS_DONE.store(true, SeqCst);
    std::net::TcpStream::connect(chatty.local_addr().unwrap()).unwrap();
    greeter.join().unwrap();
}

#[test]
fn a_derived_meeting_passes_over_busy_ports() {
    let other_step = loopback_server(Access::job("/slurm-7.0", None));
    let ports = vec![other_step.local_addr().port(), free_address().port()];
    on_ranks(0..3, |rank| {
        let mut contract = Contract::detect(&rank_vars(rank, 3, "/unused")).unwrap().unwrap();
        // Under srun the rank that serves need not be rank 0.
        contract.meeting = Meeting::derived("localhost", "slurm-7.1", rank == 2);
        let Meeting::Derived { ports: derived, .. } = &mut contract.meeting else { unreachable!() };
        derived.clone_from(&ports);
        assert_one_world(&mut *dist_rdzv::join(&contract, None, later(), drop).unwrap(), "step");
    });
}

#[test]
fn the_first_of_a_names_addresses_may_be_dead() {
    // "localhost" is 127.0.0.1 and then ::1.
    let Ok(server) = TcpServer::bind(
        format!("[::1]:{}", free_address().port()).parse().unwrap(),
        Access::job("", None),
    ) else {
        return writeln!(std::io::stderr(), "skipped: no IPv6 loopback here").unwrap();
    };
    let at = format!("store://localhost:{}", server.local_addr().port());
    on_ranks(0..2, |rank| {
        assert_one_world(&mut *join_with(&rank_vars(rank, 2, &at), later()).unwrap(), "v6")
    });
}

#[test]
fn a_loopback_address_binds_only_loopback() {
    for host in ["127.0.0.1", "localhost", "LOCALHOST"] {
        let server =
            TcpServer::serve(&Endpoint { host: host.into(), port: 0 }, Access::open()).unwrap();
        assert!(server.local_addr().ip().is_loopback(), "{host}");
        assert_eq!(server.warning(), None);
    }
}

#[test]
fn rank_0_serves_under_an_alias_that_it_does_not_know_and_warns_without_a_key() {
    for (key, expected) in [(None, 1), (Some(Key::new(" ")), 1), (Some(Key::new("secret")), 0)] {
        let port = free_address().port();
        let warnings = on_ranks(0..2, |rank| {
            // The alias is no valid DNS name, so a lookup would fail without asking any server.
            let at = format!("tcp://{}:{port}", ["front..door", "127.0.0.1"][rank]);
            let contract = Contract::detect(&rank_vars(rank, 2, &at)).unwrap().unwrap();
            let mut warnings = 0;
            let exchange = dist_rdzv::join(&contract, key.as_ref(), later(), |_| warnings += 1);
            assert_one_world(&mut *exchange.unwrap(), "alias");
            warnings
        });
        assert_eq!(warnings, [expected, 0]);
    }
}

#[test]
fn ranks_are_all_clients_of_torchruns_store() {
    let agent = loopback_server(Access::open());
    on_ranks(0..3, |rank| {
        let vars = Vars::from_iter([
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", "3".into()),
            ("MASTER_ADDR", "localhost".into()),
            ("MASTER_PORT", agent.local_addr().port().to_string()),
            ("TORCHELASTIC_USE_AGENT_STORE", "True".into()),
            ("TORCHELASTIC_RESTART_COUNT", rank.to_string()),
            ("DIST_KEY", "which that store cannot check".into()),
        ]);
        assert_one_world(&mut *join_with(&vars, later()).unwrap(), "agent");
    });
    assert_eq!(agent.connect(later()).unwrap().add("init/", 0, later()).unwrap(), 3);
}

#[test]
fn a_declared_exit_fails_pending_and_later_joins_at_once() {
    let server = loopback_server(Access::job("", Some(Key::new("secret"))));
    let at = format!("store://{}", server.local_addr());
    let join = |rank| join_error(rank_vars(rank, 4, &at).set("DIST_KEY", "secret"), later());
    let mut supervisor = server.connect(later()).unwrap();

    let mut errors = thread::scope(|scope| {
        let pending = scope.spawn(|| on_ranks(0..2, join));
        while supervisor.add("init/", 0, later()).unwrap() < 2 {
            thread::sleep(Duration::from_millis(5));
        }
        declare_exited(&mut supervisor, 2, "exit code 3", later()).unwrap();
        declare_exited(&mut supervisor, 1, "only a consequence", later()).unwrap();
        pending.join().unwrap()
    });
    errors.push(join(3));
    for error in errors {
        assert!(matches!(&error, Error::Exited { how, .. } if how == "exit code 3"), "{error}");
        assert_blames(&error, 2);
    }
    let own_wait = supervisor.wait(&["supervisor's own".into()], Instant::now());
    assert!(matches!(own_wait, Err(Error::Timeout(_))), "{own_wait:?}");
}

#[test]
fn a_rank_that_dies_between_rounds_is_named_at_once() {
    let at = served_by_rank_0();
    on_ranks(0..4, |rank| {
        let mut exchange = join_with(&rank_vars(rank, 4, &at), later()).unwrap();
        assert_one_world(&mut *exchange, "first");
        if rank != 2 {
            let error = exchange.barrier(later()).unwrap_err();
            // Rank 0 takes the store with it, perhaps before a slow rank has asked.
            let named = matches!(error, Error::Exited { rank: 2, .. });
            assert!(named || (rank != 0 && matches!(error, Error::Closed(_))), "{error}");
        }
    });
}

#[test]
fn a_rank_that_gave_up_waiting_is_not_blamed() {
    let server = loopback_server(Access::job("", None));
    let at = format!("store://{}", server.local_addr());
    let errors = on_ranks(0..2, |rank| {
        let error =
            join_error(&rank_vars(rank, 3, &at), if rank == 0 { later() } else { shortly() });
        declare_exited(&mut server.connect(later()).unwrap(), rank, "exit code 1", later())
            .unwrap();
        error
    });
    assert!(errors.iter().all(|error| error.culprit() == Some(2)), "{errors:?}");
}

#[test]
fn ranks_with_later_deadlines_learn_whom_rank_0_gave_up_on() {
    let (at, all_know) = (served_by_rank_0(), std::sync::Barrier::new(3));
    let errors = on_ranks(0..3, |rank| {
        let mut exchange = join_with(&rank_vars(rank, 3, &at), later()).unwrap();
        let deadline = if rank == 0 { Instant::now() + Duration::from_secs(2) } else { later() };
        let error = (rank != 2).then(|| exchange.barrier(deadline).unwrap_err());
        let exchange = (rank == 2).then_some(exchange);
        all_know.wait();
        drop(exchange);
        error.map(|error| error.culprit())
    });
    assert_eq!(errors, [Some(Some(2)), Some(Some(2)), None]);
}
