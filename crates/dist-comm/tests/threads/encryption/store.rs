//! The TCP store.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use dist_rdzv::{Access, Error, Store, TcpServer, TcpStore};

use super::{LONG, TEXT, key, payload};
use crate::proxy::{MEDDLINGS, Meddling, Proxy};

/// The bytes of the access handshake, from the client and to it.
const PREAMBLES: [u64; 2] = [143, 97];

fn later() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

fn access(encrypts: bool) -> Access {
    Access::job("job", Some(key())).encrypt(encrypts).unwrap()
}

fn serve(encrypts: bool) -> TcpServer {
    TcpServer::bind((Ipv4Addr::LOCALHOST, 0).into(), access(encrypts)).unwrap()
}

fn connect_through(server: &TcpServer, encrypts: bool) -> (Arc<Proxy>, TcpStore) {
    let proxy = Proxy::start(encrypts.then_some(PREAMBLES));
    proxy.real_port.store(server.local_addr().port(), Ordering::SeqCst);
    let client = TcpStore::connect(&proxy.address.into(), &access(encrypts), later()).unwrap();
    (proxy, client)
}

#[test]
fn it_shows_neither_keys_nor_values() {
    for encrypts in [false, true] {
        let server = serve(encrypts);
        let (proxy, mut client) = connect_through(&server, encrypts);
        client.set("a telling name", &payload(), later()).unwrap();
        assert!(client.get("a telling name", later()).unwrap() == Some(payload()));
        assert_eq!([TEXT, b"a telling name"].map(|text| proxy.has_seen(text)), [!encrypts; 2]);
    }
}

#[test]
fn meddling_with_a_request_or_a_reply_is_an_error_that_names_the_store() {
    let server = serve(true);
    let mut direct = server.connect(later()).unwrap();
    direct.set("kept", &payload(), later()).unwrap();
    for meddling in MEDDLINGS {
        for is_request in [false, true] {
            let (proxy, mut client) = connect_through(&server, true);
            *proxy.plan.lock().unwrap() = Some((meddling, LONG));
            let error = match is_request {
                true => client.set("forged", &payload(), later()).unwrap_err(),
                false => client.get("kept", later()).unwrap_err(),
            };
            assert!(error.to_string().contains(&proxy.address.to_string()), "{error}");
            let shows = !is_request && meddling != Meddling::Cut;
            assert_eq!(error.to_string().contains("altered"), shows, "{meddling:?}: {error}");
            assert_eq!(direct.get("forged", later()).unwrap(), None);
        }
    }
}

#[test]
fn a_request_that_was_put_behind_the_proof_is_never_served() {
    let (server, listener) = (serve(true), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let (address, real) = (listener.local_addr().unwrap(), server.local_addr());
    let client = std::thread::spawn(move || {
        TcpStore::connect(&address.into(), &access(true), Instant::now() + Duration::from_secs(2))
            .and_then(|mut store| store.get("any", later()))
    });
    let (mut caller, mut callee) =
        (listener.accept().unwrap().0, TcpStream::connect(real).unwrap());
    drop(listener);
    let pass = |from: &mut TcpStream, to: &mut TcpStream, len: usize, extra: &[u8]| {
        let mut bytes = vec![0; len];
        from.set_read_timeout(Some(Duration::from_secs(60)))?;
        from.read_exact(&mut bytes).and_then(|()| to.write_all(&[&bytes, extra].concat()))
    };
    pass(&mut caller, &mut callee, 34, b"").unwrap();
    pass(&mut callee, &mut caller, 57, b"").unwrap();
    // The beginning of a request to set a key, which the client's own bytes would complete.
    pass(&mut caller, &mut callee, 109, &[1]).unwrap();
    pass(&mut callee, &mut caller, 40, b"").unwrap();
    let _ = pass(&mut caller, &mut callee, 50, b"");
    assert!(pass(&mut callee, &mut caller, 50, b"").is_err(), "the server went on");
    drop(caller);
    assert!(client.join().unwrap().is_err());
}

#[test]
fn a_client_and_a_server_that_disagree_say_so() {
    for encrypts in [false, true] {
        let server = serve(encrypts);
        let error = TcpStore::connect(&server.local_addr().into(), &access(!encrypts), later())
            .unwrap_err();
        assert!(
            matches!(error, Error::EncryptionMismatch { store_encrypts, .. } if store_encrypts == encrypts),
            "{error}"
        );
    }
    for keyless in [Access::open(), Access::job("job", None)] {
        assert!(
            matches!(keyless.encrypt(true), Err(Error::Invalid(why)) if why.contains("DIST_KEY"))
        );
    }
}
