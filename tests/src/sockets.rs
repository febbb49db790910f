//! Finds where a process listens, from the tables in `/proc/net`.

use std::net::{IpAddr, SocketAddr};

use crate::{Process, eventually};

/// Waits until `process` listens for TCP, and returns every address on which it does.
#[track_caller]
pub fn tcp_listeners(process: &Process) -> Vec<SocketAddr> {
    const LISTENING: &str = "0A";
    find(process, &["tcp", "tcp6"], 9, |row| (row[3] == LISTENING).then(|| address(row[1])))
}

/// Waits until a rank has the local socket on which it takes calls, and returns its abstract name.
#[track_caller]
pub fn door(rank: &Process) -> String {
    let name = |row: &[&str]| {
        row.get(7)?.strip_prefix('@').filter(|name| name.ends_with(".door")).map(str::to_owned)
    };
    find(rank, &["unix"], 6, name).swap_remove(0)
}

/// What `wanted` makes of the rows that are sockets of `process`, by the column `inode`. Never empty.
#[track_caller]
fn find<T>(
    process: &Process,
    tables: &[&str],
    inode: usize,
    wanted: impl Fn(&[&str]) -> Option<T>,
) -> Vec<T> {
    let mut found = Vec::new();
    // The kernel can skip a row when the table changes under a reader.
    eventually("the process's listener is listed", || {
        let descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", process.pid())).expect("the process exists");
        let own: Vec<_> =
            descriptors.filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok()).collect();
        for table in tables.iter().flat_map(|table| std::fs::read(format!("/proc/net/{table}"))) {
            found.extend(String::from_utf8_lossy(&table).lines().filter_map(|row| {
                let row: Vec<_> = row.split_whitespace().collect();
                own.contains(&format!("socket:[{}]", row.get(inode)?).into())
                    .then(|| wanted(&row))?
            }));
        }
        !found.is_empty()
    });
    found
}

/// The kernel writes `HOST:PORT` in hex, and the host as 32-bit words in this machine's byte order.
fn address(text: &str) -> SocketAddr {
    let number = |hex| u32::from_str_radix(hex, 16).expect("the kernel writes hex");
    let (host, port) = text.split_once(':').expect("an address has a port");
    let word = |index: usize| number(&host[8 * index..][..8]).to_ne_bytes();
    let host = match host.len() {
        8 => IpAddr::from(word(0)),
        _ => IpAddr::from(std::array::from_fn::<u8, 16, _>(|byte| word(byte / 4)[byte % 4])),
    };
    SocketAddr::new(host, number(port) as u16)
}
