//! The handshake by which two processes prove to each other that they know the job's secret. Opens
//! no socket.
//!
//! The *client*, which dialled, sends a hello. The *server* replies with a challenge and its own
//! proof, the client sends its proof, and the server says whether it admits the connection. A proof
//! is a keyed hash of the prover's role, both identities, both nonces, the purpose and the protocol
//! version, so it is of no use in another handshake or in the other direction.

use std::io;

use dist_env::Key;
use dist_rdzv::dial::{Encryptable, Role};
use serde::{Deserialize, Serialize};

use super::PROTOCOL_VERSION;
use crate::types::{ContextId, Member, ProcessId};
use crate::util::digest;

/// No handshake message is longer, so an unauthenticated connection costs almost no memory.
pub(super) const MAX_HANDSHAKE_MESSAGE: usize = 256;

/// The roles, as they are hashed into proofs.
const CLIENT_ROLE: &str = "caller";
const SERVER_ROLE: &str = "callee";

type Nonce = [u8; 32];

/// What every process of the job knows, and nobody else.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Secret([u8; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Purpose {
    /// The connection joins two neighbours of the overlay.
    Control,
    /// The connection becomes the transport of a link, or sets that up.
    Link,
    /// The connection passes the descriptor of a communicator's shared memory, and closes.
    Segment(ContextId),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    version: u8,
    pub from: ProcessId,
    to: ProcessId,
    pub purpose: Purpose,
    /// Tells this connection from the pair's earlier ones for the same purpose.
    pub epoch: u32,
    nonce: Nonce,
}

/// The server's decision about an authenticated client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Admission {
    Accepted,
    /// The pair has another connection for this purpose, or is making one, and that one stays.
    Duplicate,
    /// The server has given the client up, and makes no link with it.
    GivenUp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum HandshakeMessage {
    /// Sent by a tool in place of a hello: asks for the job's status.
    JobStatus,
    Hello(Hello),
    Challenge {
        nonce: Nonce,
        proof: [u8; 32],
    },
    Proof([u8; 32]),
    Admission(Admission),
}

/// One side's state, named after the message that it waits for.
pub(super) enum Handshake {
    Hello { own: ProcessId, nonce: Nonce },
    Challenge(Hello),
    Proof(Hello, Nonce),
    Admission(Hello),
}

/// What to do after a handshake message.
#[derive(Debug)]
pub(super) enum Action {
    Reply(HandshakeMessage),
    /// On the server: the client's proof is good, and it waits for its admission.
    Authenticated(Hello),
    /// On the client: the server has decided about the connection of this epoch.
    Finished(Admission, u32),
    JobStatus,
    /// The message was out of turn or its proof was wrong, so the connection must be closed.
    Reject,
}

impl Secret {
    /// Whoever can read the store knows the nonce. So with no `key` the secret is only as private
    /// as the store, and with one the nonce is only a salt.
    pub(crate) fn derive(nonce: &Nonce, key: Option<&Key>) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("distworld job secret");
        Self(*hasher.update(nonce).update(key.map_or(&[], Key::as_bytes)).finalize().as_bytes())
    }

    /// A value that ranks may publish to learn whether their secrets are the same.
    pub(crate) fn check(&self) -> u64 {
        digest(&blake3::derive_key("distworld key check", &self.0))
    }

    /// The secret of the world that has exactly these `members`. They were read from a store that others
    /// may be able to write, and ranks that were told different things must not connect. Addresses are
    /// left out: a false one leads only to a failed handshake.
    pub(crate) fn bind_to(&self, members: &[Member]) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("distworld world secret");
        hasher.update(&self.0);
        for Member { id, pid, host_name, host, shares_memory, connectivity, .. } in members {
            hasher.update(&super::connection::encode(&(
                id,
                pid,
                host_name,
                host,
                shares_memory,
                connectivity,
            )));
        }
        Self(*hasher.finalize().as_bytes())
    }

    /// Has a new connection encrypt all that it carries, this module's handshake included.
    pub(super) fn encrypt<S>(&self, stream: &mut Encryptable<S>, role: Role) -> io::Result<()> {
        stream.encrypt(role, &self.0, b"distworld member")
    }

    /// Returns a `Hash` and not an array, because a `Hash` compares in constant time.
    fn prove(&self, role: &str, hello: &Hello, nonce: &Nonce) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &super::connection::encode(&(role, hello, nonce)))
    }
}

impl Handshake {
    pub(super) fn client(
        from: ProcessId,
        to: ProcessId,
        purpose: Purpose,
        epoch: u32,
        nonce: Nonce,
    ) -> (Self, HandshakeMessage) {
        let hello = Hello { version: PROTOCOL_VERSION, from, to, purpose, epoch, nonce };
        (Self::Challenge(hello), HandshakeMessage::Hello(hello))
    }

    pub(super) fn server(own: ProcessId, nonce: Nonce) -> Self {
        Self::Hello { own, nonce }
    }

    pub(super) fn advance(&mut self, message: HandshakeMessage, secret: &Secret) -> Action {
        match (&*self, message) {
            (Self::Hello { .. }, HandshakeMessage::JobStatus) => Action::JobStatus,
            (&Self::Hello { own, nonce }, HandshakeMessage::Hello(hello))
                if hello.to == own && hello.from != own && hello.version == PROTOCOL_VERSION =>
            {
                *self = Self::Proof(hello, nonce);
                let proof = secret.prove(SERVER_ROLE, &hello, &nonce).into();
                Action::Reply(HandshakeMessage::Challenge { nonce, proof })
            }
            (&Self::Challenge(hello), HandshakeMessage::Challenge { nonce, proof })
                if secret.prove(SERVER_ROLE, &hello, &nonce) == proof =>
            {
                *self = Self::Admission(hello);
                let proof = secret.prove(CLIENT_ROLE, &hello, &nonce).into();
                Action::Reply(HandshakeMessage::Proof(proof))
            }
            (Self::Proof(hello, nonce), HandshakeMessage::Proof(proof))
                if secret.prove(CLIENT_ROLE, hello, nonce) == proof =>
            {
                Action::Authenticated(*hello)
            }
            (Self::Admission(hello), HandshakeMessage::Admission(admission)) => {
                Action::Finished(admission, hello.epoch)
            }
            _ => Action::Reject,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: ProcessId = ProcessId(1);
    const SERVER: ProcessId = ProcessId(2);

    fn secret(job: u8) -> Secret {
        Secret::derive(&[job; 32], None)
    }

    fn reply(
        side: &mut Handshake,
        message: &HandshakeMessage,
        secret: &Secret,
    ) -> HandshakeMessage {
        match side.advance(message.clone(), secret) {
            Action::Reply(message) => message,
            step => panic!("expected a reply, got {step:?}"),
        }
    }

    /// The hello, challenge and proof of a good handshake, and the server that awaits that proof.
    fn transcript() -> ([HandshakeMessage; 3], Handshake) {
        let (mut client, hello) = Handshake::client(CLIENT, SERVER, Purpose::Link, 0, [1; 32]);
        let mut server = Handshake::server(SERVER, [2; 32]);
        let challenge = reply(&mut server, &hello, &secret(7));
        let proof = reply(&mut client, &challenge, &secret(7));
        ([hello, challenge, proof], server)
    }

    #[test]
    fn members_of_one_job_prove_themselves() {
        let ([hello, challenge, proof], mut server) = transcript();
        for message in [&hello, &challenge, &proof] {
            assert!(super::super::connection::encode(message).len() < MAX_HANDSHAKE_MESSAGE);
        }
        let step = server.advance(proof, &secret(7));
        assert!(
            matches!(
                step,
                Action::Authenticated(Hello { from: CLIENT, purpose: Purpose::Link, .. })
            ),
            "{step:?}"
        );
    }

    #[test]
    fn another_jobs_secret_fails_on_both_sides() {
        let ([_, challenge, proof], mut server) = transcript();
        let (mut client, _) = Handshake::client(CLIENT, SERVER, Purpose::Link, 0, [1; 32]);
        assert!(matches!(client.advance(challenge, &secret(8)), Action::Reject));
        assert!(matches!(server.advance(proof, &secret(8)), Action::Reject));
    }

    #[test]
    fn a_replayed_or_reflected_proof_fails() {
        let ([hello, challenge, proof], mut server) = transcript();
        let mut later = Handshake::server(SERVER, [3; 32]);
        reply(&mut later, &hello, &secret(7));
        assert!(matches!(later.advance(proof, &secret(7)), Action::Reject));

        let HandshakeMessage::Challenge { proof: reflected, .. } = challenge else {
            panic!("not a challenge")
        };
        assert!(matches!(
            server.advance(HandshakeMessage::Proof(reflected), &secret(7)),
            Action::Reject
        ));
    }

    #[test]
    fn a_proof_binds_identity_purpose_and_version() {
        let ([HandshakeMessage::Hello(hello), _, proof], _) = transcript() else {
            panic!("not a hello")
        };
        for altered in
            [Hello { from: ProcessId(3), ..hello }, Hello { purpose: Purpose::Control, ..hello }]
        {
            let mut server = Handshake::server(SERVER, [2; 32]);
            reply(&mut server, &HandshakeMessage::Hello(altered), &secret(7));
            assert!(matches!(server.advance(proof.clone(), &secret(7)), Action::Reject));
        }
        for altered in [Hello { to: ProcessId(3), ..hello }, Hello { version: 0, ..hello }] {
            let step = Handshake::server(SERVER, [2; 32])
                .advance(HandshakeMessage::Hello(altered), &secret(7));
            assert!(matches!(step, Action::Reject));
        }
    }
}
