//! Contracts from real launchers' environments, and from hand-made ones.

mod captures;
mod files;
mod rdma;
mod typed;

use dist_env::Error;

/// Panics unless the error is [`Error::Invalid`], and its text mentions its variable and `part`.
#[track_caller]
fn assert_invalid(error: &Error, part: &str) {
    let text = error.to_string();
    assert!(matches!(error, Error::Invalid { .. }), "{error:?}");
    assert!(text.contains(error.variable()) && text.contains(part), "expected {part:?}: {text}");
}
