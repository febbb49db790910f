//! Feeds arbitrary bytes to the control plane's decoders, for the fuzz targets. Not part of a normal build.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::panic::Location;

use super::connection::{Connection, encode};
use super::election::{Candidacy, Elections};
use super::handshake::{Greeting, Handshake, MAX_GREETING, Purpose, Secret, Step};
use super::overlay::{MAX_SIGNAL, Signal};
use super::{Answers, Fact, inspect};
use crate::call::{Call, Fingerprint, Kind};
use crate::group::Group;
use crate::id::ProcessId;
use crate::{Options, process};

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
            while let Some(greeting) = connection.receive::<Greeting>(MAX_GREETING).ok()? {
                match side.advance(greeting, &secret) {
                    Step::Reply(Greeting::Challenge { .. }) => {}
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
    let ((roster, _lease), site) = (process::alone(Options::default()), Location::caller());
    let group = Group::form(roster, Call::unnumbered(Kind::Join, site), None).0;
    let call = || group.refuse(Fingerprint::new(Kind::Barrier), site, String::new()).to_string();
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    call();
    deliver(&framed, |connection| {
        match connection.receive(MAX_SIGNAL).ok()? {
            Some(Signal::Fact(Fact::Departed(_, how))) => {
                drop(how.blame(group.roster.peer(0)).to_string())
            }
            Some(Signal::Fact(Fact::Failed(_, cause))) => drop(group.on_failure(&cause)),
            Some(Signal::Fact(Fact::Waiting(_, report))) => {
                drop(group.contradict(&report).map(|cause| group.on_failure(&cause)));
            }
            Some(Signal::Fact(Fact::Vote(ballot, note))) => {
                let (node, mut elections) = (&group.roster.node, Elections::default());
                let (members, (verdict, _heard)) =
                    (vec![node.me.clone(); 3], crossbeam_channel::bounded(1));
                elections.enter(Candidacy { ballot, rank: 1, members, deadline: None, verdict });
                elections.hear(node, ballot, note);
                elections.advance(node);
            }
            Some(Signal::Answer { positions, .. }) => {
                let me = &*group.roster.node.me;
                inspect::describe(&[me], &Answers::from([(me.id, positions)]), "");
            }
            _ => {}
        }
        Some(())
    });
    call();
}
