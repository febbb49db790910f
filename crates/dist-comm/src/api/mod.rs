//! What users call. Each operation is written once, in `caller`; the blocking and the nonblocking
//! faces differ only in who drives it.

mod arguments;
mod buffer;
mod caller;
mod collectives;
mod communicator;
#[cfg(feature = "nccl")]
mod device;
mod groups;
mod inter;
mod messages;
mod nonblocking;
mod operator;
mod request;
mod scope;
mod shards;
mod shrink;
pub mod spawning;
#[cfg(feature = "serde")]
mod values;

pub use buffer::SharedBuffer;
pub use communicator::{Communicator, Transport};
pub use groups::Mesh;
pub use inter::{InterCommunicator, Root};
pub use messages::{ANY_SOURCE, ANY_TAG, SourceFilter, TagFilter};
pub use nonblocking::{Nonblocking, OutputBuffer};
pub use operator::Operator;
pub use request::Request;
pub use shards::{Samples, ShardReducer, Shards};
pub use shrink::StepAgreement;
