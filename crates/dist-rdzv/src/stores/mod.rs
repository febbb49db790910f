//! The [`Store`] trait, a full key-value map; the limits and helpers that its implementations
//! share; and the implementations.

mod file;
mod memory;
mod prefix;
pub(crate) mod tcp;

use std::net::IpAddr;
use std::time::Instant;

pub use self::file::FileStore;
pub use self::memory::MemoryStore;
pub use self::prefix::PrefixStore;
use crate::error::{Error, Result};

/// The longest key, in bytes. This is PyTorch's limit, and all our stores keep to it.
pub const MAX_KEY_LEN: usize = 8192;
/// The longest value, in bytes. This is PyTorch's limit, and all our stores keep to it.
pub const MAX_VALUE_LEN: usize = 8 << 20;

/// One process's handle on a map that several processes share.
///
/// Each call is atomic, and its effect is visible to every handle once it returns. No call blocks
/// for long past its `deadline`; one that need not wait for anybody succeeds even if the deadline
/// has passed, so that a caller can still find out what went wrong.
pub trait Store: Send {
    /// Stores `value`, which may be empty, replacing any earlier one.
    fn set(&mut self, key: &str, value: &[u8], deadline: Instant) -> Result<()>;

    /// The value of `key` now, without waiting for it to be set.
    fn get(&mut self, key: &str, deadline: Instant) -> Result<Option<Vec<u8>>>;

    /// Waits until all of `keys` are set. Fails with [`Error::Timeout`] at the deadline, and the
    /// handle stays usable.
    fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()>;

    /// Adds to a counter that is kept as decimal text and starts at 0. Returns the sum.
    ///
    /// # Errors
    /// If the key holds other text, or the sum overflows. The handle may then be unusable: a TCP
    /// store can refuse a request only by closing the connection, which gives [`Error::Closed`].
    fn add(&mut self, key: &str, amount: i64, deadline: Instant) -> Result<i64>;

    /// Stores `desired` if the value equals `expected`, and returns the value afterwards. As in
    /// PyTorch, an absent key compares, and is returned, as empty.
    fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>>;

    /// Removes `key`, and says whether it was there.
    fn delete(&mut self, key: &str, deadline: Instant) -> Result<bool>;

    /// [`get`](Self::get) for each key, not necessarily at one instant. A store on a network
    /// should override it to make one request.
    fn get_many(&mut self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>> {
        keys.iter().map(|key| self.get(key, deadline)).collect()
    }

    /// The local address that reached the store, where the store is on a network.
    fn local_ip(&self) -> Option<IpAddr> {
        None
    }
}

/// Implements [`Store`] for a pointer to one.
macro_rules! forward_store {
    ($pointer:ty) => {
        impl<S: Store + ?Sized> Store for $pointer {
            fn set(&mut self, key: &str, value: &[u8], deadline: Instant) -> Result<()> {
                (**self).set(key, value, deadline)
            }
            fn get(&mut self, key: &str, deadline: Instant) -> Result<Option<Vec<u8>>> {
                (**self).get(key, deadline)
            }
            fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()> {
                (**self).wait(keys, deadline)
            }
            fn add(&mut self, key: &str, amount: i64, deadline: Instant) -> Result<i64> {
                (**self).add(key, amount, deadline)
            }
            fn compare_set(
                &mut self,
                key: &str,
                expected: &[u8],
                desired: &[u8],
                deadline: Instant,
            ) -> Result<Vec<u8>> {
                (**self).compare_set(key, expected, desired, deadline)
            }
            fn delete(&mut self, key: &str, deadline: Instant) -> Result<bool> {
                (**self).delete(key, deadline)
            }
            fn get_many(
                &mut self,
                keys: &[String],
                deadline: Instant,
            ) -> Result<Vec<Option<Vec<u8>>>> {
                (**self).get_many(keys, deadline)
            }
            fn local_ip(&self) -> Option<IpAddr> {
                (**self).local_ip()
            }
        }
    };
}

forward_store!(Box<S>);
forward_store!(&mut S);

pub(crate) fn check_limits(key: &str, value: &[u8]) -> Result<()> {
    for (what, length, limit) in
        [("key", key.len(), MAX_KEY_LEN), ("value", value.len(), MAX_VALUE_LEN)]
    {
        if length > limit {
            return Err(Error::Invalid(format!(
                "a {what} of {length} bytes is over the store's limit of {limit}"
            )));
        }
    }
    Ok(())
}

/// A counter after adding `amount`, or `None` if it holds no number or would overflow.
pub(crate) fn counter_sum(current: Option<&[u8]>, amount: i64) -> Option<i64> {
    let current = current.map_or(Some(0), |text| str::from_utf8(text).ok()?.parse::<i64>().ok())?;
    current.checked_add(amount)
}

pub(crate) fn not_a_counter(key: &str) -> Error {
    Error::Invalid(format!("cannot add to key {key:?}: it holds no number, or the sum overflows"))
}

pub(crate) fn wait_timed_out(keys: &[String]) -> Error {
    Error::Timeout(match keys {
        [key] => format!("key {key:?}"),
        _ => format!("{} keys", keys.len()),
    })
}
