//! Timeouts as people write them.

use std::time::Duration;

use crate::error::ParseError;

const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);

/// Parses a timeout: a bare number of seconds (`30`, `0.5`), or a time with units (`500ms`, `2m`).
///
/// # Errors
/// If it is malformed, not above zero, or over a year. The upper limit means that adding the result
/// to an `Instant` cannot overflow.
pub fn parse_timeout(text: &str) -> Result<Duration, ParseError> {
    let text = text.trim();
    let timeout = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => Some(with_units(text)?),
    };
    timeout
        .filter(|timeout| !timeout.is_zero() && *timeout <= YEAR)
        .ok_or_else(|| ParseError::new("a timeout must be above zero and at most a year"))
}

/// Parses a time such as `1m30s`. humantime's own sum of the terms can panic on overflow, so it is
/// given one term at a time.
fn with_units(text: &str) -> Result<Duration, ParseError> {
    // To humantime a capital M is a month, which nobody means by a timeout.
    let text = text.to_ascii_lowercase();
    let terms =
        text.as_bytes().chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
    terms
        .map(|term| humantime::parse_duration(str::from_utf8(term).ok()?).ok())
        .reduce(|sum, term| Some(sum?.saturating_add(term?)))
        .flatten()
        .ok_or_else(|| ParseError::new("expected seconds, or a time such as 500ms or 2m"))
}
