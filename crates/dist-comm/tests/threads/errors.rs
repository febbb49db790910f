//! Checks of an error's kind and fields, which stay the same when its wording changes.

use dist_comm::{Error, ErrorKind, Party};

/// Panics unless a call was refused for its arguments, for a reason that mentions `part`.
#[track_caller]
pub fn assert_invalid<T>(result: Result<T, Error>, part: &str) {
    let error = result.err().expect("the call should be refused");
    assert!(
        matches!(error.kind(), ErrorKind::InvalidArgument(reason) if reason.contains(part)),
        "{error}"
    );
}

/// Returns the two sides of a mismatch, the lower rank first. Its text must show what each did.
#[track_caller]
pub fn parties(error: &Error) -> [&Party; 2] {
    let ErrorKind::Mismatch { theirs, ours, .. } = error.kind() else { panic!("{error}") };
    let mut parties = [&**theirs, &**ours];
    parties.sort_by_key(|party| party.peer.rank);
    assert!(parties.iter().all(|party| error.to_string().contains(&party.action)), "{error}");
    parties
}

/// Panics unless the error is a mismatch whose lower and higher rank did these `actions`.
#[track_caller]
pub fn assert_mismatch(error: &Error, actions: [&str; 2]) {
    for (party, action) in parties(error).into_iter().zip(actions) {
        assert!(party.action.contains(action), "expected {action:?}: {error}");
    }
}
