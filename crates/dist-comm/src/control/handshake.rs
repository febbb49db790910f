//! How two processes prove to each other that they belong to the job. Opens no socket.
//!
//! The caller says hello, the callee answers with a challenge and its proof, the caller proves
//! itself, and the callee gives its verdict. A proof is a keyed hash of the prover's role, both
//! identities, both nonces, the purpose and the protocol version, so none can be replayed.

use dist_env::Key;
use serde::{Deserialize, Serialize};

use super::PROTOCOL_VERSION;
use crate::types::{ContextId, ProcessId};
use crate::util::digest;

/// No greeting is longer, so a stranger costs almost no memory.
pub(super) const MAX_GREETING: usize = 256;

type Nonce = [u8; 32];

/// What every process of the job knows, and nobody else.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Secret([u8; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Purpose {
    Control,
    /// The connection becomes the transport of a link, or sets that up.
    Link,
    /// It carries the memory of a communicator, and closes.
    Segment(ContextId),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    version: u8,
    pub from: ProcessId,
    to: ProcessId,
    pub purpose: Purpose,
    nonce: Nonce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Verdict {
    Accepted,
    /// Both dialled at once, and the other connection stays.
    Duplicate,
    /// The caller has been declared lost.
    Fenced,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum HandshakeMessage {
    /// From a tool rather than a rank: asks where everybody is.
    Inspect,
    Hello(Hello),
    Challenge {
        nonce: Nonce,
        proof: [u8; 32],
    },
    Proof([u8; 32]),
    Verdict(Verdict),
}

/// What one side waits for.
pub(super) enum Handshake {
    Hello { own: ProcessId, nonce: Nonce },
    Challenge(Hello),
    Proof(Hello, Nonce),
    Verdict,
}

/// What to do about a greeting.
#[derive(Debug)]
pub(super) enum Step {
    Reply(HandshakeMessage),
    /// The caller is who it says. It waits for a verdict.
    Proven(Hello),
    Judged(Verdict),
    Inspect,
    HangUp,
}

impl Secret {
    /// The nonce is public to whoever can read the store, so with a key it only salts.
    pub(crate) fn derive(nonce: &Nonce, key: Option<&Key>) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("distworld job secret");
        Self(*hasher.update(nonce).update(key.map_or(&[], Key::as_bytes)).finalize().as_bytes())
    }

    /// A value that ranks may publish to learn whether their secrets are the same.
    pub(crate) fn check(&self) -> u64 {
        digest(&blake3::derive_key("distworld key check", &self.0))
    }

    /// The result compares in constant time.
    fn prove(&self, role: &str, hello: &Hello, nonce: &Nonce) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &super::connection::encode(&(role, hello, nonce)))
    }
}

impl Handshake {
    pub(super) fn call(
        from: ProcessId,
        to: ProcessId,
        purpose: Purpose,
        nonce: Nonce,
    ) -> (Self, HandshakeMessage) {
        let hello = Hello { version: PROTOCOL_VERSION, from, to, purpose, nonce };
        (Self::Challenge(hello), HandshakeMessage::Hello(hello))
    }

    pub(super) fn answer(own: ProcessId, nonce: Nonce) -> Self {
        Self::Hello { own, nonce }
    }

    pub(super) fn advance(&mut self, greeting: HandshakeMessage, secret: &Secret) -> Step {
        match (&*self, greeting) {
            (Self::Hello { .. }, HandshakeMessage::Inspect) => Step::Inspect,
            (&Self::Hello { own, nonce }, HandshakeMessage::Hello(hello))
                if hello.to == own && hello.from != own && hello.version == PROTOCOL_VERSION =>
            {
                *self = Self::Proof(hello, nonce);
                Step::Reply(HandshakeMessage::Challenge {
                    nonce,
                    proof: secret.prove("callee", &hello, &nonce).into(),
                })
            }
            (&Self::Challenge(hello), HandshakeMessage::Challenge { nonce, proof })
                if secret.prove("callee", &hello, &nonce) == proof =>
            {
                *self = Self::Verdict;
                Step::Reply(HandshakeMessage::Proof(secret.prove("caller", &hello, &nonce).into()))
            }
            (Self::Proof(hello, nonce), HandshakeMessage::Proof(proof))
                if secret.prove("caller", hello, nonce) == proof =>
            {
                Step::Proven(*hello)
            }
            (Self::Verdict, HandshakeMessage::Verdict(verdict)) => Step::Judged(verdict),
            _ => Step::HangUp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALLER: ProcessId = ProcessId(1);
    const CALLEE: ProcessId = ProcessId(2);

    fn secret(job: u8) -> Secret {
        Secret::derive(&[job; 32], None)
    }

    fn reply(
        side: &mut Handshake,
        greeting: &HandshakeMessage,
        secret: &Secret,
    ) -> HandshakeMessage {
        match side.advance(greeting.clone(), secret) {
            Step::Reply(greeting) => greeting,
            step => panic!("expected a reply, got {step:?}"),
        }
    }

    /// The hello, challenge and proof of a good handshake, and the callee that awaits that proof.
    fn transcript() -> ([HandshakeMessage; 3], Handshake) {
        let (mut caller, hello) = Handshake::call(CALLER, CALLEE, Purpose::Link, [1; 32]);
        let mut callee = Handshake::answer(CALLEE, [2; 32]);
        let challenge = reply(&mut callee, &hello, &secret(7));
        let proof = reply(&mut caller, &challenge, &secret(7));
        ([hello, challenge, proof], callee)
    }

    #[test]
    fn members_of_one_job_prove_themselves() {
        let ([hello, challenge, proof], mut callee) = transcript();
        for greeting in [&hello, &challenge, &proof] {
            assert!(super::super::connection::encode(greeting).len() < MAX_GREETING);
        }
        let step = callee.advance(proof, &secret(7));
        assert!(
            matches!(step, Step::Proven(Hello { from: CALLER, purpose: Purpose::Link, .. })),
            "{step:?}"
        );
    }

    #[test]
    fn another_jobs_secret_fails_on_both_sides() {
        let ([_, challenge, proof], mut callee) = transcript();
        let (mut caller, _) = Handshake::call(CALLER, CALLEE, Purpose::Link, [1; 32]);
        assert!(matches!(caller.advance(challenge, &secret(8)), Step::HangUp));
        assert!(matches!(callee.advance(proof, &secret(8)), Step::HangUp));
    }

    #[test]
    fn a_replayed_or_reflected_proof_fails() {
        let ([hello, challenge, proof], mut callee) = transcript();
        let mut later = Handshake::answer(CALLEE, [3; 32]);
        reply(&mut later, &hello, &secret(7));
        assert!(matches!(later.advance(proof, &secret(7)), Step::HangUp));

        let HandshakeMessage::Challenge { proof: reflected, .. } = challenge else {
            panic!("not a challenge")
        };
        assert!(matches!(
            callee.advance(HandshakeMessage::Proof(reflected), &secret(7)),
            Step::HangUp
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
            let mut callee = Handshake::answer(CALLEE, [2; 32]);
            reply(&mut callee, &HandshakeMessage::Hello(altered), &secret(7));
            assert!(matches!(callee.advance(proof.clone(), &secret(7)), Step::HangUp));
        }
        for altered in [Hello { to: ProcessId(3), ..hello }, Hello { version: 0, ..hello }] {
            let step = Handshake::answer(CALLEE, [2; 32])
                .advance(HandshakeMessage::Hello(altered), &secret(7));
            assert!(matches!(step, Step::HangUp));
        }
    }
}
