//! Right results, to the bit, on every transport.

use dist_tests::layout::Layout;
use distworld::testing::World;
use distworld::{Backend, Comm, Op};

#[test]
fn shared_memory_gives_the_bits_of_a_single_process() {
    (1..=9).for_each(|ranks| _ = Layout::Shm.check(ranks, &["calls-bits"]));
}

#[test]
fn tcp_gives_the_bits_of_a_single_process() {
    (1..=9).for_each(|ranks| _ = Layout::Tcp.check(ranks, &["calls-bits"]));
}

#[test]
fn a_mix_gives_the_bits_of_a_single_process() {
    [3, 6, 9].into_iter().for_each(|ranks| _ = Layout::UNEVEN.check(ranks, &["calls-bits"]));
}

#[test]
fn buckets_give_the_bits_of_one_buffer() {
    for layout in Layout::FOR_CALLS {
        [3, 4, 7].into_iter().for_each(|ranks| _ = layout.check(ranks, &["calls-buckets"]));
    }
}

/// `PROGRAM_SEEDS="7 8 9"` runs other programs.
#[test]
fn random_programs_match_their_model() {
    let seeds = std::env::var("PROGRAM_SEEDS").unwrap_or_else(|_| "1 2 3".into());
    let scenario: Vec<_> = ["calls-program"].into_iter().chain(seeds.split_whitespace()).collect();
    Layout::Shm.check(2, &scenario);
    Layout::Tcp.check(2, &scenario);
    for layout in Layout::FOR_CALLS {
        layout.check(5, &scenario);
    }
}

/// Each thread has a duplicate for its collectives, and a tag of its own on the shared world.
#[test]
fn threads_of_one_rank_call_at_once() {
    let work = |world: &Comm, own: Comm, tag: u32| {
        let (rank, size) = (world.rank(), world.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        for round in 0..60 {
            let len = [1, 3000, 40_000][round % 3];
            let data = |rank: usize| vec![rank + round * tag as usize; len];
            let mut found = vec![0; len];
            world.send_recv(&data(rank), next, tag, &mut found, previous, tag).unwrap();
            assert!(found == data(previous), "round {round} of thread {tag}");
            own.all_reduce(&mut found, Op::Max).unwrap();
            assert!(found == data(size - 1), "round {round} of thread {tag}");
        }
    };
    for backend in [Backend::Shm, Backend::Tcp] {
        World::new(3).backend(backend).processes(|world| {
            std::thread::scope(|threads| {
                for tag in 1..=3 {
                    let (world, own) = (&world, world.duplicate().unwrap());
                    threads.spawn(move || work(world, own, tag));
                }
            });
        });
    }
}
