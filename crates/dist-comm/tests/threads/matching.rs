//! Posts, drops, cancels and waits at random, and compares who gets which message with a plain model of
//! MPI's order. Rank 0 receives. It has each envelope arrive before it goes on, which fixes their order,
//! while the bytes of long messages are still on their way.

use dist_comm::{
    ANY_SOURCE, ANY_TAG, Communicator, Message, Request, SourceFilter, Status, TagFilter,
};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::world::{Layout, run};

const RANKS: usize = 3;
const LENGTHS: [usize; 6] = [1, 2, 3, 200, 12_000, 100_000];
const ROOM: usize = 100_000;

/// A source and a tag, where `None` is a wildcard.
type Filter = (Option<usize>, Option<u32>);

#[derive(Clone, Copy, Debug)]
enum Step {
    Send {
        from: usize,
        tag: u32,
        len: usize,
        is_synchronous: bool,
    },
    Post {
        filter: Filter,
        has_buffer: bool,
    },
    Probe(Filter),
    Claim(Filter),
    /// These act on one of the receives that are under way.
    Drop(usize),
    Cancel(usize),
    Wait(usize),
}

/// Every element of a message is its number.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Sent {
    number: u32,
    source: usize,
    tag: u32,
    len: usize,
}

enum Handle {
    Request(Request<(Vec<u32>, Status)>),
    Message(Message),
}

#[derive(Default)]
struct Model {
    unexpected: Vec<Sent>,
    /// In the order of their posting, each with the message that it has matched.
    receives: Vec<(Filter, Option<Sent>, Handle)>,
}

fn accepts((source, tag): Filter, sent: &Sent) -> bool {
    source.is_none_or(|it| it == sent.source) && tag.is_none_or(|it| it == sent.tag)
}

impl Model {
    fn arrive(&mut self, sent: Sent) {
        match self.receives.iter_mut().find(|it| it.1.is_none() && accepts(it.0, &sent)) {
            Some(receive) => receive.1 = Some(sent),
            None => self.unexpected.push(sent),
        }
        self.unexpected.sort_by_key(|sent| sent.number);
    }

    fn take(&mut self, filter: Filter) -> Option<Sent> {
        let place = self.unexpected.iter().position(|sent| accepts(filter, sent))?;
        Some(self.unexpected.remove(place))
    }
}

fn check(received: Option<(Vec<u32>, Status)>, expected: Option<Sent>) {
    let described = received.map(|(data, Status { source, tag, count, .. })| {
        assert!(data[..count].iter().all(|&it| it == data[0]), "a message is garbled");
        Sent { number: data[0], source, tag, len: count }
    });
    assert_eq!(described, expected);
}

fn filters((source, tag): Filter) -> (SourceFilter, TagFilter) {
    (source.map_or(ANY_SOURCE, Into::into), tag.map_or(ANY_TAG, Into::into))
}

fn start_send(world: &Communicator, [number, tag, len, is_synchronous]: [u32; 4]) {
    let handle = if is_synchronous == 1 { &world.with_synchronous_sends() } else { world };
    drop(handle.nonblocking().send(vec![number; len as usize], 0, tag));
}

fn play(world: &Communicator, orders: &Communicator, steps: &[Step]) {
    let (mut model, calls) = (Model::default(), world.with_partial_receives().nonblocking());
    for (number, &step) in (0..).zip(steps) {
        match step {
            Step::Send { from, tag, len, is_synchronous } => {
                let order = [number, tag, len as u32, is_synchronous.into()];
                if from == 0 {
                    start_send(world, order);
                } else {
                    orders.send(&order, from, 0).unwrap();
                    (0..2).for_each(|_| _ = orders.recv(&mut [0u8; 0], from, 0).unwrap());
                }
                model.arrive(Sent { number, source: from, tag, len });
            }
            Step::Post { filter, has_buffer } => {
                let ((source, tag), matched) = (filters(filter), model.take(filter));
                let request = match has_buffer {
                    true => calls.recv(vec![0; ROOM], source, tag),
                    false => calls.recv_vec(source, tag),
                };
                model.receives.push((filter, matched, Handle::Request(request)));
            }
            Step::Probe(filter) => {
                let found = world.try_probe(filters(filter).0, filters(filter).1).unwrap();
                let expected = model.unexpected.iter().find(|sent| accepts(filter, sent));
                assert_eq!(
                    found.map(|it| (it.source, it.tag, it.count)),
                    expected.map(|it| (it.source, it.tag, it.len))
                );
            }
            Step::Claim(filter) => {
                let found = world.try_probe_matched(filters(filter).0, filters(filter).1).unwrap();
                let expected = model.take(filter);
                assert_eq!(found.is_some(), expected.is_some());
                model.receives.extend(found.map(|it| (filter, expected, Handle::Message(it))));
            }
            Step::Drop(which) | Step::Cancel(which) | Step::Wait(which) => {
                let Some(place) = which.checked_rem(model.receives.len()) else { continue };
                if let (Step::Wait(_), (_, None, Handle::Request(request))) =
                    (step, &model.receives[place])
                {
                    assert!(!request.test());
                    continue;
                }
                let (_, matched, handle) = model.receives.remove(place);
                match (step, handle) {
                    (Step::Drop(_), handle) => {
                        drop(handle);
                        matched.into_iter().for_each(|sent| model.arrive(sent));
                    }
                    (Step::Cancel(_), Handle::Request(it)) => check(it.cancel().unwrap(), matched),
                    (_, Handle::Request(it)) => check(Some(it.wait().unwrap()), matched),
                    (_, Handle::Message(it)) => {
                        check(Some(calls.recv_matched(vec![0; ROOM], it).wait().unwrap()), matched)
                    }
                }
            }
        }
    }
    while let Some((_, matched, handle)) = model.receives.pop() {
        drop(handle);
        matched.into_iter().for_each(|sent| model.arrive(sent));
    }
    for sent in model.unexpected {
        check(Some(world.recv_vec(ANY_SOURCE, ANY_TAG).unwrap()), Some(sent));
    }
    assert_eq!(world.try_probe(ANY_SOURCE, ANY_TAG).unwrap(), None);
}

/// Some scripts mostly send and others mostly post, so that both queues grow long.
fn scripts() -> impl Strategy<Value = Vec<Step>> {
    (1..12u32, 1..12u32).prop_flat_map(|(sends, posts)| {
        let filter = || (prop::option::weighted(0.8, 0..RANKS), prop::option::weighted(0.8, 0..6u32));
        let send = (0..RANKS, 0..6u32, prop::sample::select(&LENGTHS[..]), prop::bool::weighted(0.2));
        let step = prop_oneof![
            sends => send.prop_map(|(from, tag, len, is_synchronous)| Step::Send { from, tag, len, is_synchronous }),
            posts => (filter(), any::<bool>()).prop_map(|(filter, has_buffer)| Step::Post { filter, has_buffer }),
            1 => filter().prop_map(Step::Probe),
            1 => filter().prop_map(Step::Claim),
            3 => any::<usize>().prop_map(Step::Drop),
            1 => any::<usize>().prop_map(Step::Cancel),
            2 => any::<usize>().prop_map(Step::Wait),
        ];
        prop::collection::vec(step, 0..200)
    })
}

#[test]
fn matching_follows_mpis_order_whatever_is_dropped_or_cancelled() {
    for layout in [Layout::Shm, Layout::Tcp] {
        run(layout, RANKS, |world| {
            let orders = world.duplicate().unwrap();
            if world.rank() == 0 {
                let mut runner = TestRunner::deterministic();
                for _ in 0..40 {
                    play(&world, &orders, &scripts().new_tree(&mut runner).unwrap().current());
                }
                return (1..RANKS).for_each(|rank| orders.send(&[0u32; 4], rank, 1).unwrap());
            }
            let mut order = [0u32; 4];
            while orders.recv(&mut order, 0, ANY_TAG).unwrap().tag == 0 {
                start_send(&world, order);
                // Communicators take turns on a link, so the envelope is ahead of the second of these.
                (0..2).for_each(|_| orders.send(&[0u8; 0], 0, 0).unwrap());
            }
        });
    }
}
