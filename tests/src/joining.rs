//! What the tests of joining share: a port to meet at, and the check that a world formed.

use std::net::{TcpListener, TcpStream};

/// A loopback port that nothing listens on, and that no other socket will be given for a minute.
pub fn free_port() -> u16 {
    // A port in TIME_WAIT is not handed out again, but a listener that asks for it gets it.
    let listener = TcpListener::bind("127.0.0.1:0").expect("loopback has a free port");
    let address = listener.local_addr().expect("the listener is bound");
    let _client = TcpStream::connect(address).expect("the listener accepts");
    drop(listener.accept());
    address.port()
}

/// Panics unless `output` has the line that scenario `join-sum` prints, exactly `times` for each
/// rank of one world of `size`, and for no other.
#[track_caller]
pub fn assert_sums(output: &str, size: usize, times: usize) {
    let sum = size * (size + 1) / 2;
    let line = |rank| format!("joined as rank {rank} of {size}, sum {sum}");
    let mut expected: Vec<_> = (0..size).flat_map(|rank| vec![line(rank); times]).collect();
    // Launchers add prefixes of their own, and a terminal adds a carriage return.
    let found = output.lines().filter_map(|line| Some(line[line.find("joined as ")?..].trim_end()));
    let mut found: Vec<_> = found.collect();
    found.sort_unstable();
    expected.sort_unstable();
    assert_eq!(found, expected, "in this output:\n{output}");
}
