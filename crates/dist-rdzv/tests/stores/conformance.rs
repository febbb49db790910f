//! The one suite, on every store.

use std::net::IpAddr;
use std::time::Instant;

use dist_env::Key;
use dist_rdzv::conformance::check_store;
use dist_rdzv::{
    Access, Error, FileStore, MAX_KEY_LEN, MAX_VALUE_LEN, MemoryStore, PrefixStore, Result, Store,
    TcpServer,
};

use crate::{later, loopback_server};

fn check<S: Store>(connect: impl Fn() -> S + Sync) {
    check_store(&connect);

    let mut store = connect();
    let (key, value) = ("k".repeat(MAX_KEY_LEN), vec![7; MAX_VALUE_LEN]);
    for (key, value) in [(format!("{key}k"), &[][..]), ("k".into(), &[&value[..], &[0]].concat())] {
        assert!(matches!(store.set(&key, value, later()), Err(Error::Invalid(_))));
    }
    store.set(&key, &value, later()).unwrap();
    assert!(store.get(&key, later()).unwrap() == Some(value));
}

#[test]
fn memory() {
    let store = MemoryStore::new();
    check(|| store.clone());
}

#[test]
fn file() {
    let parent = tempfile::tempdir().unwrap();
    check(|| FileStore::open(&parent, "job").unwrap());
}

#[test]
fn tcp() {
    let server = loopback_server(Access::open());
    check(|| server.connect(later()).unwrap());
}

#[test]
fn tcp_with_a_key() {
    let server = loopback_server(Access::job("job", Some(Key::new("secret"))));
    check(|| server.connect(later()).unwrap());
}

#[test]
fn tcp_over_ipv6() {
    if let Err(error) = std::net::TcpListener::bind("[::1]:0") {
        use std::io::Write;
        return writeln!(std::io::stderr(), "skipped: no IPv6 loopback here ({error})").unwrap();
    }
    let server = TcpServer::bind("[::1]:0".parse().unwrap(), Access::open()).unwrap();
    check(|| server.connect(later()).unwrap());
    assert_eq!(server.connect(later()).unwrap().local_ip(), "::1".parse::<IpAddr>().ok());
}

#[test]
fn prefixes_keep_users_apart() {
    let store = MemoryStore::new();
    check_store(|| PrefixStore::new("one", store.clone()));

    PrefixStore::new("one", store.clone()).set("k", b"v", later()).unwrap();
    assert_eq!(PrefixStore::new("two", store.clone()).get("k", later()).unwrap(), None);
    assert_eq!(store.clone().get("one/k", later()).unwrap(), Some(b"v".to_vec()));
}

#[test]
#[should_panic(expected = "a wait times out")]
fn the_suite_catches_a_store_that_does_not_wait() {
    struct Hasty(MemoryStore);
    impl Store for Hasty {
        fn wait(&mut self, _: &[String], _: Instant) -> Result<()> {
            Ok(())
        }
        fn set(&mut self, key: &str, value: &[u8], at: Instant) -> Result<()> {
            self.0.set(key, value, at)
        }
        fn get(&mut self, key: &str, at: Instant) -> Result<Option<Vec<u8>>> {
            self.0.get(key, at)
        }
        fn add(&mut self, key: &str, amount: i64, at: Instant) -> Result<i64> {
            self.0.add(key, amount, at)
        }
        fn compare_set(
            &mut self,
            key: &str,
            old: &[u8],
            new: &[u8],
            at: Instant,
        ) -> Result<Vec<u8>> {
            self.0.compare_set(key, old, new, at)
        }
        fn delete(&mut self, key: &str, at: Instant) -> Result<bool> {
            self.0.delete(key, at)
        }
    }
    let store = MemoryStore::new();
    check_store(|| Hasty(store.clone()));
}
