//! Our TCP store against PyTorch's, in both directions.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dist_env::Endpoint;
use dist_rdzv::conformance::check_store;
use dist_rdzv::{Access, Store, TcpServer, TcpStore};
use dist_tests::{Process, run};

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
fn pytorch_server() -> Option<(Process, Endpoint)> {
    let server = Process::spawn(python("serve")?.stdin(Stdio::piped()));
    let address = server.wait_for_line("serving at ")["serving at ".len()..].parse().unwrap();
    Some((server, address))
}

fn our_server() -> TcpServer {
    TcpServer::bind(([127, 0, 0, 1], 0).into(), Access::open()).unwrap()
}

#[test]
fn our_client_conforms_on_pytorchs_server() {
    let (_server, endpoint) = need!(pytorch_server());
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
