//! The plain data that all layers share: ids, members and groups, calls, errors and options.
//!
//! Nothing here owns a socket or a thread.

mod call;
mod cause;
mod error;
mod group;
mod id;
mod member;
mod message;
mod options;
mod site;

pub(crate) use call::{Call, ElementType, Fingerprint, Kind, RECENT};
pub(crate) use cause::{CallReport, Cause};
pub(crate) use error::zeroed_vec;
pub use error::{Error, ErrorKind, Party, Peer, Result};
pub(crate) use group::{Group, Meeting};
pub(crate) use id::{ContextId, Derived, ProcessId};
pub(crate) use member::{Connectivity, ExitReason, LocalSocket, Member};
pub(crate) use message::RecvSpec;
pub use message::{NULL_PEER, Status};
pub(crate) use options::LONGEST_TIMEOUT;
pub(crate) use options::RdmaOptions;
pub use options::{Fault, Options};
pub(crate) use site::Site;
