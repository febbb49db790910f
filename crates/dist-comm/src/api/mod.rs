//! What users call. It checks arguments, describes a call in bytes, and hands it to the runtime.
//!
//! Each collective is described once, as a future in `describe`. A blocking call polls that future on
//! its own thread, and a nonblocking one makes a task of it.

mod arguments;
mod buffer;
mod caller;
mod collectives;
mod communicator;
mod describe;
#[cfg(feature = "nccl")]
mod device;
mod groups;
pub mod grow;
mod inter;
mod matched;
mod message_calls;
mod messages;
mod nonblocking;
mod operator;
mod pattern;
mod request;
mod scope;
mod settings;
mod shards;
mod shrink;
pub mod spawning;
#[cfg(feature = "serde")]
mod values;

pub use buffer::SharedBuffer;
pub use communicator::Communicator;
pub use groups::Mesh;
pub use inter::{InterCommunicator, Root};
pub use matched::Message;
pub use messages::{ANY_SOURCE, ANY_TAG, SourceFilter, TagFilter};
pub use nonblocking::{Nonblocking, OutputBuffer};
pub use operator::{Operator, SliceOp};
pub use pattern::Pattern;
pub use request::{AnyRequest, Request, wait_some};
pub use shards::{Samples, ShardReducer, Shards};
pub use shrink::StepAgreement;
