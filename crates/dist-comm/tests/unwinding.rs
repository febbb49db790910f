//! The user's code can panic while borrowed buffers are posted: in a waker, an operator, a destructor or
//! a log subscriber. Once the call or scope has ended, however it did, nothing may touch those buffers.
//!
//! These tests are a program of their own because one of them sets the process's log subscriber.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::pin::Pin;
use std::sync::{Arc, Once};
use std::task::{Context, Wake, Waker};

use dist_comm::{Communicator, ErrorKind, Nonblocking, OutputBuffer, Request};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

const TAG: u32 = 7;

struct PanicsWhenDropped;

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("in a destructor");
    }
}

impl Wake for PanicsWhenDropped {
    fn wake(self: Arc<Self>) {}
}

struct PanicsWhenWoken;

impl Wake for PanicsWhenWoken {
    fn wake(self: Arc<Self>) {
        // The payload panics again wherever it is dropped.
        panic_any(PanicsWhenDropped);
    }
}

/// Polls `request` once, and leaves it the only owner of the waker, if it keeps it at all.
fn poll_with<T>(request: &mut Request<T>, waker: impl Wake + Send + Sync + 'static) {
    let _ = Pin::new(request).poll(&mut Context::from_waker(&Waker::from(Arc::new(waker))));
}

/// Runs `work` in a scope that has a receive pending, and returns whether the scope unwound. Checks that
/// the receive is over by then: its message, if it can still be sent, stays out of the buffer.
fn unwinds(work: impl FnOnce(&Nonblocking<'_>)) -> bool {
    let (world, mut buffer) = (world(), vec![0u8; 4096]);
    let ended = catch_unwind(AssertUnwindSafe(|| {
        world.scope(|scope| {
            scope.recv(&mut buffer[..], 0, TAG);
            work(scope);
            // Ends the scope with an error, which cancels the receive.
            Err::<(), _>(ErrorKind::Cancelled.into())
        })
    }));
    let sent = world.send(&[1u8; 4096], 0, TAG);
    assert!(buffer.iter().all(|&byte| byte == 0), "a receive outlived its scope");
    assert_eq!(
        sent.is_err(),
        ended.is_err(),
        "exactly a scope that unwinds fails its communicator"
    );
    ended.is_err()
}

#[test]
fn a_finished_request_keeps_no_waker_for_the_scope_to_drop() {
    assert!(unwinds(|scope| poll_with(&mut scope.barrier(), PanicsWhenDropped)));
}

#[test]
fn a_waker_that_is_replaced_panics_in_the_code_that_replaces_it() {
    assert!(unwinds(|scope| {
        let mut pending = scope.recv(vec![0u8], 0, 0);
        poll_with(&mut pending, PanicsWhenDropped);
        poll_with(&mut pending, PanicsWhenWoken);
    }));
}

#[test]
fn a_waker_that_panics_as_the_scope_ends_its_request_is_contained() {
    assert!(!unwinds(|scope| {
        poll_with(&mut scope.recv(vec![0u8], 0, 0), PanicsWhenDropped);
        poll_with(&mut scope.recv(vec![0u8], 0, 0), PanicsWhenWoken);
    }));
}

#[test]
fn a_buffer_that_panics_when_it_is_lent_or_dropped_is_contained() {
    struct Buffer(Option<PanicsWhenDropped>);

    impl AsMut<[u8]> for Buffer {
        fn as_mut(&mut self) -> &mut [u8] {
            assert!(self.0.is_some(), "in `as_mut`");
            &mut []
        }
    }

    impl OutputBuffer<u8> for Buffer {}

    assert!(!unwinds(|scope| {
        scope.recv(Buffer(None), 0, 0);
        scope.recv(Buffer(Some(PanicsWhenDropped)), 0, 0);
    }));
}

#[test]
fn a_subscriber_that_panics_in_a_blocking_receive_fails_the_communicator() {
    let (world, mut buffer) = (world(), [0u8; 64]);
    // A receive that has waited a while logs that it does.
    LOGGING_PANICS.set(true);
    assert!(catch_unwind(AssertUnwindSafe(|| world.recv(&mut buffer, 0, TAG))).is_err());
    let error = world.send(&[1u8; 64], 0, TAG).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::PeerPanicked { .. }), "{error}");
    assert_eq!(buffer, [0; 64]);
}

fn world() -> Communicator {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| tracing::subscriber::set_global_default(Logger).unwrap());
    Communicator::alone()
}

thread_local!(static LOGGING_PANICS: Cell<bool> = const { Cell::new(false) });

struct Logger;

impl Subscriber for Logger {
    fn event(&self, _: &Event<'_>) {
        assert!(!LOGGING_PANICS.take(), "in a subscriber");
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
