//! Programs that are wrong, and ones whose behaviour MPI leaves open. They run only on our library.
//!
//! usage: rsmpi-faults NAME, on 2 ranks

use std::borrow::Borrow;
use std::cell::Cell;
use std::process::Command;

use mpi::collective::{SystemOperation, UserOperation};
use mpi::datatype::{Partition, PartitionMut};
use mpi::request::{multiple_scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

#[derive(Clone, Copy, Default, Equivalence)]
struct Particle(bool, [f64; 2], u16);

fn main() {
    let universe = mpi::initialize().unwrap();
    match std::env::args().nth(1).unwrap().as_str() {
        "beyond MPI" => beyond_mpi(&universe.world()),
        name => fail(&universe.world(), name),
    }
}

/// Rank 1 is at fault, or both ranks are.
fn fail(world: &SimpleCommunicator, name: &str) {
    let (rank, mut pair) = (world.rank(), [0i32; 2]);
    let (peer, root) = (world.process_at_rank(1 - rank), world.process_at_rank(0));
    match (name, rank) {
        ("call", 1) => world.barrier(),
        ("operation", 1) => world.all_reduce_into(&[1, 2], &mut pair, SystemOperation::max()),
        ("death", 1) => std::process::abort(),
        ("panic", 1) => scope(|scope| {
            let data = vec![0u8; 1 << 20].leak();
            let _pending = peer.immediate_send(scope, data);
            panic!("the program's own panic");
        }),
        ("call" | "operation" | "death" | "panic", _) => {
            world.all_reduce_into(&[1, 2], &mut pair, SystemOperation::sum())
        }
        ("logical", _) => {
            let op = [SystemOperation::logical_and(), SystemOperation::logical_or()][rank as usize];
            world.all_reduce_into(&[1, 2], &mut pair, op)
        }
        ("user operation", _) => {
            let keep_right = UserOperation::commutative(|_, _| {});
            match rank {
                0 => world.all_reduce_into(&[true; 8], &mut [true; 8], &keep_right),
                _ => world.all_reduce_into(&[7u8; 8], &mut [7u8; 8], &keep_right),
            }
        }
        ("exit" | "exit in wait_any", 1) => {}
        ("exit in wait_any", _) => scope(|scope| {
            mpi::request::wait_any(&mut vec![peer.immediate_receive_into(scope, &mut pair)]);
        }),
        ("type", 1) => peer.send(&[1f32, 2.0]),
        ("length", 1) => peer.send(&[1, 2, 3]),
        ("type" | "length" | "deadlock" | "exit", _) => _ = peer.receive_into(&mut pair),
        ("struct", 1) => {
            #[derive(Default, Equivalence)]
            struct Reordered(u16, [f64; 2], bool);
            peer.send(&Reordered::default());
        }
        ("empty", 1) => peer.send::<[Particle]>(&[]),
        ("struct" | "empty", _) => _ = peer.receive::<Particle>(),
        ("rank", _) => _ = world.process_at_rank(2),
        ("tag", _) => peer.send_with_tag(&0, -5),
        ("role", _) => root.gather_into(&0),
        ("partition", _) => _ = Partition::new(&pair, [1, 2], [0, 1]),
        ("growing partition", _) => {
            struct Growing(Cell<&'static [i32]>);
            impl Borrow<[i32]> for Growing {
                fn borrow(&self) -> &[i32] {
                    self.0.replace(&[1, 9])
                }
            }
            let mut parts = PartitionMut::new(&mut pair, Growing(Cell::new(&[1, 1])), [0, 1]);
            world.all_gather_varcount_into(&0, &mut parts);
        }
        ("short", _) => world.all_reduce_into(&[1, 2, 3], &mut pair, SystemOperation::sum()),
        ("sum of structs", _) => {
            let mut particle = Particle::default();
            world.all_reduce_into(&{ particle }, &mut particle, SystemOperation::sum())
        }
        ("leak", _) => {
            scope(|scope| std::mem::forget(peer.immediate_receive_into(scope, &mut pair)))
        }
        _ => panic!("no fault is called {name}"),
    }
}

/// What works here, and would not with rsmpi.
fn beyond_mpi(world: &SimpleCommunicator) {
    #[derive(Debug, Equivalence, PartialEq)]
    struct Labelled<T>(u8, T);

    let (own, mut value) = (world.this_process(), 0);
    own.send(&Labelled(1, 2.5f32));
    own.send(&Labelled(1, [3u64; 2]));
    assert_eq!((own.receive().0, own.receive().0), (Labelled(1, 2.5f32), Labelled(1, [3u64; 2])));

    drop(own.immediate_receive::<i32>());
    own.send(&4);
    drop(own.matched_probe());
    scope(|scope| drop(own.immediate_receive_into(scope, &mut value)));
    assert_eq!(value, 4);

    multiple_scope::<_, _, i32>(0, |_, requests| assert!(requests.wait_any().is_none()));

    let failed = world.process_at_rank(0).spawn(&Command::new("/no/such/program"), 2);
    assert!(matches!(failed, Err(mpi::MpiError::Spawn(2, 2))));
    world.barrier();
}
