//! Random bytes from the operating system, for nonces, secrets and unique names.

use crate::error::{Error, Result};

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        Error::io("drawing random bytes", std::io::Error::other(error.to_string()))
    })?;
    Ok(bytes)
}
