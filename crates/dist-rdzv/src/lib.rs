//! Stores through which the processes of a job find each other.

mod error;
mod exchange;
mod memory;
mod prefix;
mod store;

pub use error::{Error, Result};
pub use exchange::{Exchange, StoreExchange};
pub use memory::MemoryStore;
pub use prefix::PrefixStore;
pub use store::{MAX_KEY_LEN, MAX_VALUE_LEN, Store};
