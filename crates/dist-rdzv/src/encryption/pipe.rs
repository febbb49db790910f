//! A connection in memory, on which tests and the fuzzer play the network.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use super::{Encryptable, Role};

/// One end. It would block when it has nothing to give, and when it holds `room` written bytes.
pub(crate) struct Pipe {
    pub arrived: VecDeque<u8>,
    pub written: Vec<u8>,
    pub room: usize,
}

pub(crate) type End = Encryptable<Pipe>;

pub(crate) fn end(role: Role, secret: &str, context: &str) -> End {
    let pipe = Pipe { arrived: VecDeque::new(), written: Vec::new(), room: usize::MAX };
    let mut end = Encryptable::plain(pipe);
    end.encrypt(role, secret.as_bytes(), context.as_bytes()).expect("the protocol is built in");
    end
}

/// A client and a server that have finished their handshake.
pub(crate) fn pair() -> [End; 2] {
    let [mut client, mut server] = [Role::Client, Role::Server].map(|role| end(role, "key", ""));
    assert!(client.handshake().is_err() && client.awaits_handshake());
    carry(&mut client, &mut server);
    server.handshake().expect("the keys are equal");
    carry(&mut server, &mut client);
    client.handshake().expect("the keys are equal");
    [client, server]
}

pub(crate) fn carry(from: &mut End, to: &mut End) {
    to.inner_mut().arrived.extend(from.inner_mut().written.drain(..));
}

/// All that `end` gives, `step` bytes at a time, and the error that follows.
pub(crate) fn drain(end: &mut End, step: usize) -> (Vec<u8>, io::Error) {
    let (mut all, mut piece) = (Vec::new(), vec![0; step]);
    loop {
        match end.read(&mut piece) {
            Ok(len) => all.extend(&piece[..len]),
            Err(error) => return (all, error),
        }
    }
}

impl Read for Pipe {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.arrived.is_empty() {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            self.arrived.read(into)
        }
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match bytes.len().min(self.room.saturating_sub(self.written.len())) {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            len => self.written.write(&bytes[..len]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
