//! Two parents spawn three children, and the sides use each call that an intercommunicator has.

use std::process::Command;

use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::request::scope;
use mpi::topology::{GroupRelation, MergeOrder};
use mpi::traits::*;

use crate::Particle;

pub fn run(universe: &Universe) {
    let world = universe.world();
    let (is_child, rank) = (world.parent().is_some(), world.rank());
    let other = world.parent().unwrap_or_else(|| {
        let commands = [(); 2].map(|()| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.arg("spawn");
            command
        });
        world.process_at_rank(1).spawn_multiple(&commands, &[1, 2]).unwrap()
    });
    let (remote, side) = if is_child { (2, 100) } else { (3, 200) };
    assert_eq!((other.rank(), other.size(), other.remote_size()), (rank, 5 - remote, remote));
    assert!(other.test_inter() && (!is_child || universe.appnum() == Some(rank.min(1) as isize)));
    let theirs = Vec::from_iter((0..remote).map(|rank| 300 - side + rank));

    let mut gathered = vec![0; remote as usize];
    other.all_gather_into(&(side + rank), &mut gathered);
    assert_eq!(gathered, theirs);
    let reversed = Vec::from_iter((0..remote).rev());
    let mut parts = PartitionMut::new(&mut gathered, vec![1; remote as usize], reversed);
    other.all_gather_varcount_into(&(side + rank), &mut parts);
    assert!(gathered.iter().rev().eq(&theirs));
    other.all_to_all_into(
        &Vec::from_iter((0..remote).map(|to| (side + rank) * (to + 1))),
        &mut gathered,
    );
    assert!(gathered.iter().copied().eq(theirs.iter().map(|it| it * (rank + 1))));
    let (own, mut sum) = (side + rank, 0);
    scope(|scope| {
        other.immediate_all_reduce_into(scope, &own, &mut sum, SystemOperation::sum()).wait()
    });
    // This stops compiling if we link a crate that compares its own types with integers, as serde_json does.
    assert_eq!(sum, theirs.iter().sum());
    let mut part = vec![0; remote as usize];
    other.reduce_scatter_block_into(&Vec::from_iter(0..6), &mut part, SystemOperation::sum());
    assert!(part.into_iter().eq((rank * remote..(rank + 1) * remote).map(|it| it * remote)));

    if is_child {
        other.process_at_rank(1).synchronous_send_with_tag(&Particle::new(rank), rank);
    }
    for _ in (0..3).filter(|_| !is_child && rank == 1) {
        let (particle, status) = other.any_process().immediate_receive::<Particle>().get();
        assert_eq!((particle, status.source_rank()), (Particle::new(status.tag()), status.tag()));
    }
    other.barrier();

    let merged = other.merge(if is_child { MergeOrder::Low } else { MergeOrder::High });
    assert_eq!(merged.rank(), if is_child { rank } else { 3 + rank });
    assert_eq!(
        merged.group().difference(&world.group()).compare(&other.remote_group()),
        GroupRelation::Identical
    );
    println!("rank {} of the merged world is done", merged.rank());
}
