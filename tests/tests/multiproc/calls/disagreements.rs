//! Ranks whose calls differ. Every one of them gets an error that shows both calls.

use distworld::testing::World;
use distworld::{Backend, Comm, ErrorKind, Op, Result, bf16};

/// `call` is told whether its rank is the odd one out.
#[track_caller]
fn assert_mismatch(call: impl Fn(&Comm, bool) -> Result<()>, both: [&str; 2]) {
    for backend in [Backend::Shm, Backend::Tcp] {
        let errors = World::new(3).backend(backend).processes(|world| {
            let error = call(&world, world.rank() == 1).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Mismatch { .. }), "{error}");
            error.to_string()
        });
        for error in errors.into_iter().map(Option::unwrap) {
            assert!(
                error.contains("rank 1 on") && both.iter().all(|text| error.contains(text)),
                "{error}"
            );
        }
    }
}

#[test]
fn lengths_differ() {
    for others in [998, 100_000] {
        let len = |is_odd| if is_odd { 1000 } else { others };
        assert_mismatch(
            |world, is_odd| world.all_reduce(&mut vec![1.0f32; len(is_odd)], Op::Sum),
            ["1000 x f32", &format!("{others} x f32")],
        );
    }
}

#[test]
fn types_differ() {
    let floats = |world: &Comm| world.all_reduce(&mut [1.0f32; 8], Op::Sum);
    assert_mismatch(
        |world, is_odd| if is_odd { floats(world) } else { world.all_reduce(&mut [1; 8], Op::Sum) },
        ["8 x f32", "8 x i32"],
    );
    // The same number of bytes.
    let halves = |world: &Comm| world.all_reduce(&mut [bf16::ONE; 16], Op::Sum);
    assert_mismatch(
        |world, is_odd| if is_odd { floats(world) } else { halves(world) },
        ["8 x f32", "16 x bf16"],
    );
}

#[test]
fn operators_differ() {
    assert_mismatch(
        |world, is_odd| world.all_reduce(&mut [1.0f32], if is_odd { Op::Sum } else { Op::Max }),
        ["f32, sum", "f32, max"],
    );
}

#[test]
fn a_failure_in_the_background_reaches_the_next_call() {
    let call = |world: &Comm, is_odd| {
        drop(world.nonblocking().all_reduce(vec![1u8; if is_odd { 5 } else { 6 }], Op::Sum));
        world.barrier()
    };
    assert_mismatch(call, ["5 x u8", "6 x u8"]);
}
