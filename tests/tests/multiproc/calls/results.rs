//! Right results, to the bit, on every transport.

use dist_tests::calls::Layout;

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
    [3, 6, 9].into_iter().for_each(|ranks| _ = Layout::Mixed.check(ranks, &["calls-bits"]));
}

#[test]
fn buckets_give_the_bits_of_one_buffer() {
    for layout in Layout::ALL {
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
    for layout in Layout::ALL {
        layout.check(5, &scenario);
    }
}
