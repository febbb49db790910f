//! A job's secret.

use std::fmt;
use std::sync::Arc;

/// A job's secret. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Arc<[u8]>);

impl Key {
    /// Takes any bytes as the secret. ASCII white space around them is removed, so that a key read
    /// from a file equals the same key in `DIST_KEY`. A key that is passed in that variable should
    /// be text.
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self(secret.as_ref().trim_ascii().into())
    }

    /// The secret itself.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(<hidden>)")
    }
}
