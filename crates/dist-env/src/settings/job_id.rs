//! A job's name.

use std::fmt;
use std::str::FromStr;

use crate::error::ParseError;

/// A job's name, which is always safe as one component of a path or of a store's key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(String);

impl JobId {
    /// The longest id, in bytes.
    pub const MAX_LEN: usize = 200;

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Makes an id of a launcher's name for the job. The user cannot always choose that name, so
    /// forbidden characters are replaced and a long name is cut, rather than refused.
    pub(crate) fn lossy(name: &str) -> Option<Self> {
        let safe = name.replace(is_forbidden, "_");
        safe[..safe.floor_char_boundary(Self::MAX_LEN)].parse().ok()
    }
}

fn is_forbidden(c: char) -> bool {
    matches!(c, '/' | '\\') || c.is_control()
}

impl FromStr for JobId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        if matches!(text, "" | "." | "..") {
            Err(ParseError::new("a job id cannot be empty, `.` or `..`"))
        } else if text.contains(is_forbidden) {
            Err(ParseError::new("a job id cannot hold a path separator or a control character"))
        } else if text.len() > Self::MAX_LEN {
            Err(ParseError::new(format!("a job id has at most {} bytes", Self::MAX_LEN)))
        } else {
            Ok(Self(text.to_owned()))
        }
    }
}

impl AsRef<str> for JobId {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
