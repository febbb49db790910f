//! The buffered sends that no receive has taken yet. Each owns a copy of its data.

use std::collections::VecDeque;
use std::sync::Mutex;

use distworld::Request;

use crate::{check, lock};

static SENDS: Mutex<VecDeque<Request<Vec<u8>>>> = Mutex::new(VecDeque::new());

/// Keeps a send, and frees those of the oldest few that are over. One that is not goes to the back, so that
/// it holds up no others.
#[track_caller]
pub(super) fn add(send: Request<Vec<u8>>) {
    let mut sends = lock(&SENDS);
    sends.push_back(send);
    for _ in 0..3 {
        match sends.pop_front() {
            Some(send) if send.test() => drop(check(send.wait())),
            unfinished => sends.extend(unfinished),
        }
    }
}

#[track_caller]
pub(crate) fn flush() {
    let sends = std::mem::take(&mut *lock(&SENDS));
    check(Request::wait_all(sends));
}
