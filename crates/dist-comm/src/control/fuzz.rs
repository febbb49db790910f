//! Feeds arbitrary bytes to the control plane's decoders, for the fuzz targets. Not part of a
//! normal build.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use dist_rdzv::dial::Encryptable;
use dist_rdzv::guest::CloseOnFork;

use super::connection::{Connection, encode};
use super::consensus::{Instances, Observation, PeerStatus, ShrinkRequest};
use super::driver::SocketStream;
use super::handshake::{
    Action, Handshake, HandshakeMessage, MAX_HANDSHAKE_MESSAGE, Purpose, Secret,
};
use super::overlay::{ControlMessage, MAX_MESSAGE};
use super::{Control, Event, Runtime};
use crate::types::{Member, Peer, ProcessId};

/// Has `take` read a connection after each piece of `bytes`, until it returns `None`.
fn deliver(bytes: &[u8], mut take: impl FnMut(&mut Connection) -> Option<()>) {
    let (ours, mut theirs) = CloseOnFork::open_with(UnixStream::pair).expect("a socket pair");
    ours.set_nonblocking(true).expect("a socket");
    let stream =
        Box::new(SocketStream(Encryptable::plain(ours.map(|it| OwnedFd::from(it).into()))));
    let mut connection = Connection::new(stream, mio::Token(1));
    bytes[..bytes.len().min(4096)].chunks(bytes.len() / 3 + 1).try_for_each(|piece| {
        theirs.write_all(piece).expect("room for the piece");
        take(&mut connection)
    });
}

/// What an unauthenticated peer sends, to a client and to a server.
pub fn handshake(bytes: &[u8]) {
    let (own, secret) = (ProcessId(1), Secret::derive(&[7; 32], None));
    let (client, _) = Handshake::client(own, ProcessId(2), Purpose::Control, 0, [1; 32]);
    let (_, hello) = Handshake::client(ProcessId(2), own, Purpose::Control, 0, [2; 32]);
    let server = || Handshake::server(own, [3; 32]);
    let after_hello = [&encode(&hello), bytes].concat();
    for (mut side, bytes) in [(client, bytes), (server(), bytes), (server(), &after_hello)] {
        deliver(bytes, |connection| {
            while let Some(message) =
                connection.receive::<HandshakeMessage>(MAX_HANDSHAKE_MESSAGE).ok()?
            {
                match side.advance(message, &secret) {
                    Action::Reply(HandshakeMessage::Challenge { .. }) => {}
                    Action::Reject | Action::JobStatus => return None,
                    step => panic!("an unauthenticated peer got as far as {step:?}"),
                }
            }
            Some(())
        });
    }
}

/// What a neighbour sends, as far as consensus and the job's status. Events also go to `runtime`.
pub(crate) fn control_messages(bytes: &[u8], runtime: &dyn Runtime) {
    let (me, control) = (Arc::new(Member::default()), Control::default());
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    deliver(&framed, |connection| {
        match connection.receive(MAX_MESSAGE).ok()? {
            Some(ControlMessage::Event(Event::Exited(_, reason))) => {
                drop(reason.blame(Peer::new(0, "a host")).to_string())
            }
            Some(ControlMessage::Event(Event::Failed(_, cause))) => {
                runtime.on_event(&Event::Failed(me.id.world_context(), cause));
            }
            Some(ControlMessage::Event(Event::Waiting(_, report))) => {
                let context = me.id.world_context();
                let mismatch = runtime.on_event(&Event::Waiting(context, report));
                mismatch.map(|cause| runtime.on_event(&Event::Failed(context, cause)));
            }
            Some(ControlMessage::Event(Event::Paxos(instance, message))) => {
                let (members, mut instances) = (vec![me.clone(); 3], Instances::default());
                let (decision, _receiver) = crossbeam_channel::bounded(1);
                let request = ShrinkRequest {
                    instance,
                    rank: 1,
                    members,
                    admits: true,
                    deadline: None,
                    decision,
                };
                instances.start(request);
                instances.on_message(&control, instance, message);
                let present = Observation { status: PeerStatus::Present, is_usable: Some(true) };
                instances.advance(&control, Default::default(), |_| present);
            }
            Some(ControlMessage::Status(message)) => super::status::fuzz(message, &me),
            _ => {}
        }
        Some(())
    });
}
