//! The collectives whose parts lie in separate buffers.

use dist_comm::{Communicator, Op, SliceOp};

use crate::errors::{assert_invalid, assert_mismatch};
use crate::world::{everywhere, on_a_pair};

/// Uneven, with some empty.
fn part(from: usize, to: usize, scale: usize) -> Vec<u32> {
    let count = (from * 2 + to + 1) % 4 * scale;
    (0..count).map(|index| (index * 64 + from * 8 + to) as u32).collect()
}

fn list(world: &Communicator, part: impl Fn(usize) -> Vec<u32>) -> Vec<Vec<u32>> {
    (0..world.size()).map(part).collect()
}

fn blank(list: &[Vec<u32>]) -> Vec<Vec<u32>> {
    list.iter().map(|part| vec![u32::MAX; part.len()]).collect()
}

#[test]
fn each_part_reaches_its_own_buffer() {
    everywhere(&[1, 3, 4], |world| {
        let (calls, rank, root) = (world.nonblocking(), world.rank(), world.size() - 1);
        for scale in [1, 50_000] {
            let all = list(&world, |from| part(from, 0, scale));
            let gathered = calls.all_gather_list(Some(all[rank].clone()), blank(&all));
            assert_eq!(gathered.wait().unwrap().1, all);
            let mut in_place = blank(&all);
            in_place[rank].clone_from(&all[rank]);
            let gathered = calls.all_gather_list(None::<Vec<u32>>, in_place);
            assert_eq!(gathered.wait().unwrap().1, all);

            let at_root = if rank == root { all.clone() } else { Vec::new() };
            let gathered = calls.gather_list(all[rank].clone(), blank(&at_root), root);
            assert_eq!(gathered.wait().unwrap().1, at_root);
            let scattered = calls.scatter_list(at_root, vec![0; all[rank].len()], root);
            assert_eq!(scattered.wait().unwrap().1, all[rank]);

            let incoming = list(&world, |from| part(from, rank, scale));
            let outgoing = list(&world, |to| part(rank, to, scale));
            let exchanged = calls.all_to_all_list(outgoing, blank(&incoming));
            assert_eq!(exchanged.wait().unwrap().1, incoming);

            let sums = Vec::from_iter(all[rank].iter().map(|it| it * world.size() as u32));
            let reduced = calls.reduce_scatter_list(all, vec![0; sums.len()], Op::Sum);
            assert_eq!(reduced.wait().unwrap().1, sums);
        }
    });
}

#[test]
fn an_even_list_matches_the_call_on_one_buffer() {
    on_a_pair(|world| {
        let add = SliceOp::new(1000, |left: &mut [u32], right: &[u32]| {
            left.iter_mut().zip(right).for_each(|(left, right)| *left += right)
        });
        let (mut all, mut sum) = (vec![0; 2], vec![0; 1000]);
        if world.rank() == 0 {
            world.all_gather(&[5], &mut all).unwrap();
            world.reduce_scatter(&[1; 2000], &mut sum, add).unwrap();
        } else {
            let calls = world.nonblocking();
            all = calls.all_gather_list(Some([6]), vec![vec![0]; 2]).wait().unwrap().1.concat();
            sum = calls.reduce_scatter_list(vec![[2; 1000]; 2], sum, add).wait().unwrap().1;
        }
        assert_eq!((all, sum), (vec![5, 6], vec![3; 1000]));
    });
}

#[test]
fn a_wrong_list_is_refused_and_ranks_that_disagree_are_told() {
    on_a_pair(|world| {
        let calls = world.nonblocking();
        let short = calls.all_gather_list(Some([1]), vec![vec![0]]).wait();
        assert_invalid(short.map(drop), "there are 1 outputs, but 2 ranks");
        let long = calls.all_gather_list(Some([1, 2]), vec![vec![0]; 2]).wait();
        assert_invalid(long.map(drop), "the input has 2 elements, but this rank's count is 1");
        let own = vec![0; 1 + world.rank()];
        let differing = calls.all_gather_list(Some(own.clone()), vec![own; 2]).wait();
        assert_mismatch(&differing.unwrap_err(), ["all_gather(1 x i32)", "all_gather(2 x i32)"]);
    });
}
