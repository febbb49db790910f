//! One send, receive or probe: as its caller describes it, as the table keeps it, and as it ends.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::{Claim, Envelope, Key, LinkError, MessageBuf, ScopeId};
use crate::types::{Call, ContextId, ErrorKind, Kind, Member, ProcessId, Site, Status};

/// Names a request until its outcome is taken, or it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(pub(super) u32);

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Send,
    /// A send that completes only once a receive has matched it.
    SynchronousSend,
    /// A receive whose message must fill its buffer, unless that is yet to be allocated.
    Receive,
    /// A receive whose message may be shorter than its buffer.
    PartialReceive,
    /// Learns a message's envelope, and leaves the message to a receive.
    Probe,
    /// Learns a message's envelope, and keeps the message from all other receives.
    MatchedProbe,
}

/// A send, a receive or a probe, as its caller describes it.
pub(crate) struct Post<'a> {
    pub context: ContextId,
    pub mode: Mode,
    /// As the user gave it; `None` for a receive from any rank.
    pub rank: Option<usize>,
    /// That rank, if there is one.
    pub peer: Option<&'a Arc<Member>>,
    pub key: Key,
    /// An encoded `ElementType`.
    pub element: u64,
    pub buffer: MessageBuf,
    pub kind: Kind,
    pub site: Site,
    pub timeout: Option<Duration>,
    pub scope: Option<&'a ScopeId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// The slot holds no request.
    Vacant,
    /// A receive in the posted queue.
    Posted,
    /// A receive whose message is on its way.
    Matched,
    /// A send that waits for its turn on the link, or is being written.
    Sending,
    AwaitingCts,
    /// It has let go of its buffer, and a notice asks the runtime for its error.
    Interrupted,
    Succeeded,
    Failed,
}

pub(super) struct Request {
    pub context: ContextId,
    pub state: State,
    pub mode: Mode,
    /// Meaningless while the key has no rank.
    pub peer: ProcessId,
    /// A receive's key, element and order are its own until it matches, and then its message's.
    pub key: Key,
    pub element: u64,
    pub order: u64,
    pub buffer: MessageBuf,
    /// What a receive has matched, and the site in that message's envelope.
    pub message: u32,
    pub message_site: u16,
    pub kind: Kind,
    pub site: Site,
    /// 0 outside a scope.
    pub scope: u32,
    /// In nanoseconds since the table was made; 0 for none.
    pub deadline: u64,
    /// The tick of the process's clock at which a sweep first saw it; 0 before that.
    pub first_seen: u32,
    /// The last wait for it that went to sleep; 0 for none.
    pub wait: u32,
    pub waker: Option<Waker>,
    /// Its handle is gone, so nobody will take its outcome.
    pub is_detached: bool,
    /// Its caller has given up on it, so its error is of no interest.
    pub is_abandoned: bool,
}

/// Why a request cannot complete.
pub(crate) enum Interruption {
    /// The first matching message has another type or length. It stays in the queue.
    Mismatch(ProcessId, Envelope),
    /// Nothing more will come from this rank.
    PeerGone(usize, LinkError),
    /// A receive or a probe has outlasted this timeout of its own.
    TimedOut(Duration),
    OutOfMemory,
}

/// What errors say of a request.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub id: RequestId,
    pub context: ContextId,
    pub mode: Mode,
    pub key: Key,
    pub element: u64,
    /// The length of its buffer, unless any length will do.
    pub bytes: Option<usize>,
    pub call: Call,
}

/// How a request failed.
#[derive(Clone)]
pub(crate) struct Failure {
    /// `None` stands for the failure of its communicator.
    pub kind: Option<ErrorKind>,
    pub request: Summary,
}

/// What a request that succeeded gives its caller.
pub(crate) struct Delivery {
    /// For a receive or a probe.
    pub status: Status,
    /// For a receive that allocated it.
    pub buffer: Option<MessageBuf>,
    /// For a matched probe.
    pub claim: Option<Claim>,
}

pub(crate) type Outcome = Result<(), Box<Failure>>;

impl Delivery {
    /// What the null peer delivers to a receive with this tag.
    #[inline]
    pub(crate) fn none(tag: Option<u32>) -> Self {
        Self { status: Status::of_null_peer(tag), buffer: None, claim: None }
    }
}

impl Post<'_> {
    pub(crate) fn call(&self) -> Call {
        Call::unnumbered(self.kind, self.site)
    }
}

impl Mode {
    #[inline]
    pub(crate) fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SynchronousSend)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Send | Self::SynchronousSend => "send",
            Self::Receive | Self::PartialReceive => "recv",
            Self::Probe | Self::MatchedProbe => "probe",
        }
    }
}

impl Request {
    pub(super) fn vacant(site: Site) -> Self {
        Self {
            context: ContextId(0),
            state: State::Vacant,
            mode: Mode::Send,
            peer: ProcessId(0),
            key: Key::new(None, None),
            element: 0,
            order: 0,
            buffer: MessageBuf::NONE,
            message: 0,
            message_site: 0,
            kind: Kind::Send,
            site,
            scope: 0,
            deadline: 0,
            first_seen: 0,
            wait: 0,
            waker: None,
            is_detached: false,
            is_abandoned: false,
        }
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        matches!(self.state, State::Succeeded | State::Failed)
    }

    /// Whether it holds its buffer, and waits for a peer.
    pub(super) fn is_waiting(&self) -> bool {
        !self.is_over() && self.state != State::Interrupted
    }

    /// The message of a receive that has matched one.
    #[inline]
    pub(super) fn envelope(&self) -> Envelope {
        let (key, element, site) = (self.key, self.element, self.message_site);
        Envelope { key, element, bytes: self.buffer.len(), site }
    }

    pub(super) fn has_deadline(&self) -> bool {
        self.deadline != 0
    }

    pub(super) fn summary(&self, id: RequestId) -> Summary {
        let Self { context, mode, key, element, .. } = *self;
        let bytes = (!self.buffer.is_allocated()).then_some(self.buffer.len());
        Summary {
            id,
            context,
            mode,
            key,
            element,
            bytes,
            call: Call::unnumbered(self.kind, self.site),
        }
    }
}
