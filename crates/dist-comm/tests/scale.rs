//! Very many requests. Nothing here is timed: work that grew with the square of their number would
//! outlast the deadline of a world many times over.
//!
//! These tests are a program of their own because they count what each thread allocates.

#[expect(dead_code, reason = "it needs only a part of the threaded tests' harness")]
#[path = "threads/world.rs"]
mod world;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dist_comm::{ErrorKind, Op, Request};
use world::{on_a_pair, run};

const MILLION: usize = 1_000_000;

thread_local!(static ALLOCATED: Cell<isize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        ALLOCATED.set(ALLOCATED.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs `post`, which makes `count` requests, and checks the memory that each takes, with its handle.
#[track_caller]
fn within_budget<T>(what: &str, count: usize, post: impl FnOnce() -> T) -> T {
    let before = ALLOCATED.get();
    let requests = post();
    let each = (ALLOCATED.get() - before) / count as isize;
    println!("a pending {what} takes {each} bytes");
    assert!((32..256).contains(&each), "a pending {what} takes {each} bytes");
    requests
}

#[test]
fn a_million_receives_are_small_and_slow_no_other_traffic() {
    on_a_pair(|world| {
        let (peer, mut words) = (1 - world.rank(), vec![0u32; MILLION]);
        let exchange =
            || world.send_recv(&[0u8], peer, u32::MAX, &mut [0u8], peer, u32::MAX).unwrap();
        if world.rank() == 1 {
            (0..20_000).for_each(|_| _ = exchange());
            // Each of these matches the last receive that is still posted.
            let send = |tag| world.nonblocking().send([tag], 0, tag);
            return (0..MILLION as u32).rev().for_each(|tag| drop(send(tag)));
        }
        let result = world.scope(|scope| {
            let receives = within_budget("receive", MILLION, || {
                let post = |(tag, word)| scope.recv(word, 1, tag as u32);
                let receives = Vec::from_iter(words.chunks_mut(1).enumerate().map(post));
                // The first message that passes them has them indexed.
                exchange();
                receives
            });
            (1..20_000).for_each(|_| _ = exchange());
            Request::wait_all(receives).map(drop)
        });
        result.unwrap();
        assert!(words.into_iter().eq(0..MILLION as u32));
    });
}

#[test]
fn a_receiver_may_ask_for_the_last_of_many_sends_first() {
    const SENDS: usize = 250_000;
    on_a_pair(|world| {
        if world.rank() == 1 {
            world.barrier().unwrap();
            let check = |tag| assert_eq!(world.recv_vec::<u32>(0, tag).unwrap().0, [tag]);
            check(SENDS as u32 - 1);
            let calls = world.nonblocking();
            let rest = (0..SENDS as u32 - 1).rev().map(|tag| calls.recv_vec::<u32>(0, tag));
            let mut rest = Request::wait_all(rest).unwrap().into_iter();
            return assert!(rest.all(|(words, status)| words == [status.tag]));
        }
        let words = Vec::from_iter(0..SENDS as u32);
        let result = world.scope(|scope| {
            let post = |word| scope.send(std::slice::from_ref(word), 1, *word);
            let sends = within_budget("send", SENDS, || Vec::from_iter(words.iter().map(post)));
            world.barrier()?;
            Request::wait_all(sends).map(drop)
        });
        result.unwrap();
    });
}

#[test]
fn past_the_limit_of_waiting_sends_an_error_names_it() {
    const LIMIT: usize = 1 << 21;
    run(world::Layout::Shm, 2, |world| {
        if world.rank() == 1 {
            return drop(world.recv(&mut [0u8], 0, 1).unwrap_err());
        }
        let (calls, nothing) = (world.with_synchronous_sends().nonblocking(), &[0u8; 0][..]);
        (0..LIMIT).for_each(|_| drop(calls.send(nothing, 1, 0)));
        let error = calls.send(nothing, 1, 0).wait().unwrap_err();
        let ErrorKind::InvalidArgument(reason) = error.kind() else { panic!("{error}") };
        assert!(reason.contains("2097152 sends to rank 1"), "{error}");
        world.health().unwrap();
        world.revoke("the test is over");
    });
}

#[test]
fn a_hundred_thousand_sums_are_small_and_finish() {
    const SUMS: usize = 100_000;
    on_a_pair(|world| {
        let mut buffers = Vec::from_iter((0..SUMS).map(|value| vec![value]));
        let mut post = || {
            Vec::from_iter(
                buffers
                    .iter_mut()
                    .map(|it| world.nonblocking().all_reduce(std::mem::take(it), Op::Sum)),
            )
        };
        let sums = if world.rank() == 0 {
            let sums = within_budget("collective", SUMS, post);
            world.send(&[0u8; 0], 1, 0).unwrap();
            sums
        } else {
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
            post()
        };
        let sums = Request::wait_all(sums).unwrap();
        assert!(sums.into_iter().flatten().eq((0..SUMS).map(|value| 2 * value)));
    });
}

#[test]
fn many_receives_can_be_dropped_in_any_order() {
    const COUNT: u32 = 200_000;
    run(world::Layout::Shm, 1, |world| {
        let scattered =
            || (0..COUNT).map(|index| (u64::from(index) * 7919 % u64::from(COUNT)) as usize);
        for has_messages in [false, true] {
            let post = |_| Some(world.nonblocking().recv(vec![0u32], 0, 0));
            let mut receives = Vec::from_iter((0..COUNT).map(post));
            (0..COUNT).filter(|_| has_messages).for_each(|it| world.send(&[it], 0, 0).unwrap());
            scattered().for_each(|index| receives[index] = None);
        }
        (0..COUNT).for_each(|it| assert_eq!(world.recv_vec::<u32>(0, 0).unwrap().0, [it]));
    });
}
