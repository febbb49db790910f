//! Our TCP store against PyTorch's, in both directions.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dist_env::Endpoint;
use dist_rdzv::conformance::check_store;
use dist_rdzv::{Access, Store, TcpServer, TcpStore};
use dist_tests::joining::{assert_sums, bare};
use dist_tests::{Process, rank, run};

use crate::peers::{need, peer};

fn later() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

fn python(role: &str) -> Option<Command> {
    let mut python = peer("torch-2.14", "python")?;
    python.args(["-u", "-c", include_str!("tcp_store.py"), role]);
    Some(python)
}

/// PyTorch's server, which lasts as long as the process.
fn pytorch_server(role: &str) -> Option<(Process, Endpoint)> {
    let server = Process::spawn(python(role)?.stdin(Stdio::piped()));
    let address = server.wait_for_line("serving at ")["serving at ".len()..].parse().unwrap();
    Some((server, address))
}

fn our_server() -> TcpServer {
    TcpServer::bind(([127, 0, 0, 1], 0).into(), Access::open()).unwrap()
}

#[test]
fn our_client_conforms_on_pytorchs_server() {
    let (_server, endpoint) = need!(pytorch_server("serve"));
    let connect = || TcpStore::connect(&endpoint, &Access::open(), later()).unwrap();
    check_store(connect);
    assert_eq!(connect().get("/from-python", later()).unwrap(), Some(b"hello".to_vec()));
}

/// The script makes every kind of request to its own server and to ours, and compares the replies.
#[test]
fn pytorchs_client_cannot_tell_our_server_from_its_own() {
    let server = our_server();
    let job = run(need!(python("compare")).arg(server.local_addr().port().to_string()));
    job.assert_success().assert_stdout("replies agree");
    let written = server.connect(later()).unwrap().get("/text", later()).unwrap();
    assert_eq!(written, Some(b"hello, world".to_vec()));
}

#[test]
#[ignore = "--full"]
fn a_gloo_process_group_forms_on_our_server() {
    let server = our_server();
    let mut ranks = Vec::new();
    for rank in ["0", "1"] {
        let mut python = need!(python("gloo"));
        python
            .env("GLOO_SOCKET_IFNAME", "lo")
            .args([&server.local_addr().port().to_string(), rank]);
        ranks.push(Process::spawn(&mut python));
    }
    for rank in ranks {
        rank.finish().assert_success().assert_stdout("gloo sum 3");
    }
}

/// As under Ray Train, whose workers have called `init_process_group`.
#[test]
fn ranks_meet_in_a_store_of_pytorchs_that_holds_their_port() {
    let (_server, endpoint) = need!(pytorch_server("serve"));
    let start = |index| Process::spawn(&mut bare(rank("join-twice"), index, 3, endpoint.port));
    let ranks = [0, 1, 2].map(start).map(|rank| rank.finish().assert_success().to_string());
    assert_sums(&ranks.concat(), 3, 2);
}

#[test]
#[ignore = "--full"]
fn pytorchs_store_without_libuv_is_refused_at_once() {
    let (_server, endpoint) = need!(pytorch_server("serve_without_libuv"));
    let mut rank = bare(rank("join-sum"), 1, 2, endpoint.port);
    run(rank.env("TORCHELASTIC_USE_AGENT_STORE", "True"))
        .assert_failure()
        .assert_stderr("with libuv");
}
