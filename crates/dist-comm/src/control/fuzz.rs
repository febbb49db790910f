//! Feeds arbitrary bytes to the control plane's decoders, for the fuzz targets. Not part of a normal build.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::panic::Location;

use super::connection::{Connection, encode};
use super::consensus::{Elections, ShrinkRequest};
use super::handshake::{Handshake, HandshakeMessage, MAX_GREETING, Purpose, Secret, Step};
use super::overlay::{ControlMessage, MAX_SIGNAL};
use super::{Answers, Event, job_status};
use crate::runtime;
use crate::runtime::CommState;
use crate::types::{Call, Fingerprint, Kind, Options, ProcessId};

/// Has `take` read a connection after each piece of `bytes`, until it returns `None`.
fn deliver(bytes: &[u8], mut take: impl FnMut(&mut Connection) -> Option<()>) {
    let (ours, mut theirs) = UnixStream::pair().expect("a socket pair");
    ours.set_nonblocking(true).expect("a socket");
    let poll = mio::Poll::new().expect("a poller");
    let connection = Connection::new(OwnedFd::from(ours).into(), poll.registry(), mio::Token(1));
    let mut connection = connection.expect("a socket");
    bytes[..bytes.len().min(4096)].chunks(bytes.len() / 3 + 1).try_for_each(|piece| {
        theirs.write_all(piece).expect("room for the piece");
        take(&mut connection)
    });
}

/// What a stranger says, as caller and as callee.
pub fn greetings(bytes: &[u8]) {
    let (own, secret) = (ProcessId(1), Secret::derive(&[7; 32], None));
    let (calling, _) = Handshake::call(own, ProcessId(2), Purpose::Control, [1; 32]);
    let (_, hello) = Handshake::call(ProcessId(2), own, Purpose::Control, [2; 32]);
    let answering = || Handshake::answer(own, [3; 32]);
    let after_hello = [&encode(&hello), bytes].concat();
    for (mut side, bytes) in [(calling, bytes), (answering(), bytes), (answering(), &after_hello)] {
        deliver(bytes, |connection| {
            while let Some(greeting) = connection.receive::<HandshakeMessage>(MAX_GREETING).ok()? {
                match side.advance(greeting, &secret) {
                    Step::Reply(HandshakeMessage::Challenge { .. }) => {}
                    Step::HangUp | Step::Inspect => return None,
                    step => panic!("a stranger got as far as {step:?}"),
                }
            }
            Some(())
        });
    }
}

/// What a neighbour says, as far as the errors and reports that are worded from it.
pub fn signals(bytes: &[u8]) {
    let ((group, _lease), site) = (runtime::alone(Options::default()), Location::caller());
    let comm = CommState::form(group, Call::unnumbered(Kind::Join, site), None).0;
    let call = || comm.refuse(Fingerprint::new(Kind::Barrier), site, String::new()).to_string();
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    call();
    deliver(&framed, |connection| {
        match connection.receive(MAX_SIGNAL).ok()? {
            Some(ControlMessage::Event(Event::Departed(_, how))) => {
                drop(how.blame(comm.group.peer(0)).to_string())
            }
            Some(ControlMessage::Event(Event::Failed(_, cause))) => drop(comm.on_failure(&cause)),
            Some(ControlMessage::Event(Event::Waiting(_, report))) => {
                drop(comm.contradict(&report).map(|cause| comm.on_failure(&cause)));
            }
            Some(ControlMessage::Event(Event::Vote(ballot, note))) => {
                let (process, mut elections) = (&comm.group.process, Elections::default());
                let (members, (verdict, _heard)) =
                    (vec![process.me.clone(); 3], crossbeam_channel::bounded(1));
                elections.enter(ShrinkRequest {
                    ballot,
                    rank: 1,
                    members,
                    deadline: None,
                    verdict,
                });
                elections.hear(process, ballot, note);
                elections.advance(process);
            }
            Some(ControlMessage::Answer { positions, .. }) => {
                let me = &*comm.group.process.me;
                job_status::describe(&[me], &Answers::from([(me.id, positions)]), "");
            }
            _ => {}
        }
        Some(())
    });
    call();
}
