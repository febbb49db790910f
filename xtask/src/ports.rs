//! Finds loopback ports for programs that must be told theirs.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};

/// The first of `count` free ports in a row: above the tests' own, below those of the system.
pub fn free_ports(count: u16) -> Result<u16> {
    // Each call moves on, since connections may linger on the last one's ports.
    static USED: AtomicU32 = AtomicU32::new(0);
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let first = (0..100).find_map(|_| {
        let used = USED.fetch_add(count.into(), Ordering::Relaxed);
        // The process id keeps two runs at once from choosing the same ports.
        let first = 20_000 + ((std::process::id() * 128 + used) % 9_000) as u16;
        (first..first.checked_add(count)?).all(is_free).then_some(first)
    });
    first.with_context(|| format!("loopback has no {count} free ports in a row"))
}
