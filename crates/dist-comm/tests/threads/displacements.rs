//! `exchange`: the variable-count collectives with parts in places of each rank's choosing.

use std::ops::Range;

use dist_comm::{Communicator, Pattern};

use crate::errors::{assert_invalid, assert_mismatch};
use crate::world::everywhere;

const GAP: u32 = u32::MAX;

/// Uneven, with some empty.
fn count(from: usize, to: usize, scale: usize) -> usize {
    (from * 2 + to + 1) % 4 * scale
}

fn part(from: usize, to: usize, scale: usize) -> Vec<u32> {
    (0..count(from, to, scale)).map(|index| (index * 64 + from * 8 + to) as u32).collect()
}

/// A buffer with a part for each rank.
struct Placed {
    values: Vec<u32>,
    counts: Vec<usize>,
    ranges: Vec<Range<usize>>,
}

impl Placed {
    /// Style 0 is what the `_v` calls take. Style 1 is reversed with gaps, and 2 is rotated with none.
    fn new(style: usize, size: usize, part: impl Fn(usize) -> Vec<u32>) -> Self {
        let (mut values, mut ranges) = (Vec::new(), vec![0..0; size]);
        for place in 0..size {
            let rank = [place, size - 1 - place, (place + 2) % size][style];
            let start = values.len();
            values.extend(part(rank));
            ranges[rank] = start..values.len();
            values.extend([GAP; 3].into_iter().filter(|_| style == 1));
        }
        Self { values, counts: ranges.iter().map(Range::len).collect(), ranges }
    }

    fn blank(&self) -> Vec<u32> {
        vec![GAP; self.values.len()]
    }
}

/// Ranks of style 1 block, and the others do not.
fn exchange(
    world: &Communicator,
    style: usize,
    input: &[u32],
    mut output: Vec<u32>,
    pattern: Pattern,
) -> Vec<u32> {
    if style == 1 {
        world.exchange(input, &mut output, &pattern).unwrap();
        return output;
    }
    world.nonblocking().exchange(input.to_vec(), output, &pattern).wait().unwrap().1
}

#[test]
fn each_rank_places_its_parts_as_it_likes_or_makes_the_v_call() {
    everywhere(&[1, 2, 3, 6], |world| {
        let (rank, size, root) = (world.rank(), world.size(), world.size() / 2);
        for (scale, turn) in
            [0, 1, 23_011].into_iter().flat_map(|it| [0, 1, 2].map(|turn| (it, turn)))
        {
            let style = (rank + turn) % 3;
            let (own, all) =
                (part(rank, 0, scale), Placed::new(style, size, |from| part(from, 0, scale)));
            let sent = Placed::new(style, size, |to| part(rank, to, scale));
            let received = Placed::new(style, size, |from| part(from, rank, scale));
            let mut outputs = [all.blank(), all.blank(), vec![GAP; own.len()], received.blank()];
            if style == 0 {
                let [everyones, roots, share, swapped] = &mut outputs;
                world.all_gather_v(&own, everyones, &all.counts).unwrap();
                world.gather_v(&own, roots, &all.counts, root).unwrap();
                world.scatter_v(&all.values, &all.counts, share, root).unwrap();
                world.all_to_all_v(&sent.values, &sent.counts, swapped, &received.counts).unwrap();
            } else {
                let at_root = if rank == root { all.ranges.clone() } else { Vec::new() };
                let calls = [
                    (&own, Pattern::AllGather { output: all.ranges.clone() }),
                    (&own, Pattern::Gather { output: at_root.clone(), root }),
                    (&all.values, Pattern::Scatter { input: at_root, root }),
                    (
                        &sent.values,
                        Pattern::AllToAll { input: sent.ranges, output: received.ranges },
                    ),
                ];
                for (output, (input, pattern)) in outputs.iter_mut().zip(calls) {
                    *output = exchange(&world, style, input, output.clone(), pattern);
                }
            }
            let gathered = if rank == root { all.values.clone() } else { all.blank() };
            assert!(
                outputs == [all.values, gathered, own, received.values],
                "{scale}, style {style}"
            );
        }
    });
}

#[test]
fn input_parts_may_overlap_and_empty_parts_lie_anywhere() {
    everywhere(&[3], |world| {
        let (rank, mut window) = (world.rank(), [0; 2]);
        let pattern = Pattern::Scatter { input: vec![0..2, 1..3, 0..2], root: 1 };
        world.exchange(&[5, 6, 7], &mut window, &pattern).unwrap();
        assert_eq!(window, [[5, 6], [6, 7], [5, 6]][rank]);

        let pattern = Pattern::AllGather { output: vec![usize::MAX..usize::MAX, 0..2, 1..1] };
        world.exchange(if rank == 1 { &[8, 9][..] } else { &[] }, &mut window, &pattern).unwrap();
        assert_eq!(window, [8, 9]);
    });
}

#[test]
fn bad_ranges_are_refused_and_change_nothing() {
    everywhere(&[2], |world| {
        let (mut output, root) = ([0u32; 4], world.rank());
        let backwards = Range { start: 4, end: 2 };
        for (pattern, text) in [
            (
                Pattern::AllGather { output: vec![1..3, 0..2] },
                "rank 1, 0..2, and rank 0, 1..3, overlap",
            ),
            (Pattern::Gather { output: vec![0..2, 3..5], root }, "3..5, is out of range for its 4"),
            (Pattern::Gather { output: vec![0..2, 2..usize::MAX], root }, "out of range"),
            (Pattern::Gather { output: vec![0..2, 2..4], root: 2 }, "root 2"),
            (Pattern::AllGather { output: vec![0..2, backwards] }, "ends before it starts"),
            (Pattern::AllGather { output: vec![0..1, 1..2] }, "this rank's count is 1"),
            (Pattern::Scatter { input: Vec::new(), root }, "there are 0 ranges for the input"),
            (
                Pattern::AllToAll { input: vec![0..2, 1..3], output: vec![0..2, 2..4] },
                "of the input",
            ),
            (Pattern::AllToAll { input: vec![0..2; 2], output: vec![0..2; 2] }, "overlap"),
        ] {
            assert_invalid(world.exchange(&[1, 2], &mut output, &pattern), text);
        }
        assert_eq!(output, [0; 4]);
        world.barrier().unwrap();
    });
}

#[test]
fn lengths_that_differ_are_a_mismatch() {
    everywhere(&[2], |world| {
        let pattern = Pattern::Gather { output: vec![3..4, 0..2], root: 0 };
        let error = world.exchange(&[1u32], &mut [0; 4], &pattern).unwrap_err();
        assert_mismatch(&error, ["receive 2 x u32", "send 1 x u32"]);
    });
}
