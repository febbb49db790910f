//! Keeping the ranks' models equal.

use dist_comm::Dtype;
use dist_train::{GradientReducer, Model, Parameter, broadcast_weights, weights_hash};
use distworld::testing::threads;

use crate::toy::{assert_says, model, parameters};

#[test]
fn all_ranks_take_the_roots_weights_and_a_hash_shows_any_that_differ() {
    let hashes = threads(3, |world| {
        let mut own = model(true, world.rank() as u64);
        broadcast_weights(&world, &mut own, 2).unwrap();
        assert!(own == model(true, 2));
        let hash = weights_hash(&world, &mut own).unwrap();
        own.access(4, &mut |bytes| {
            bytes[0] ^= u8::from(world.rank() == 1);
            Ok(())
        })
        .unwrap();
        assert_says(weights_hash(&world, &mut own), &["`brain`", "on rank 1"]);
        hash
    });
    let all = model(true, 2).weights().collect::<Vec<_>>().concat();
    assert_eq!(hashes, [(); 3].map(|()| blake3::hash(&all).to_string()));
}

#[test]
fn models_that_differ_give_all_ranks_an_error_that_names_the_parameter() {
    type Change = fn(&mut Vec<Parameter>);
    let changes: [(Change, &str); 6] = [
        (|all| all[2].shape = vec![4], "`rare` is f32 [4] on rank 2, but f32 [2, 2] on rank 0"),
        (|all| all[1].dtype = Dtype::F16, "`short` is f16 [7] on rank 2, but f32 [7] on"),
        (|all| _ = all.remove(0), "`long` is missing on rank 2"),
        (
            |all| all.push(Parameter::new("more", Dtype::U8, [])),
            "`more` is u8 [] on rank 2, but missing",
        ),
        (|all| all[9].tied_to = None, "`tied` is f32 [7] on rank 2, but tied to `short`"),
        (|all| all.swap(1, 2), "`rare` is parameter number 1 on rank 2, but parameter number 2"),
    ];
    threads(3, |world| {
        for (change, text) in changes {
            let mut own = parameters(false);
            if world.rank() == 2 {
                change(&mut own);
            }
            assert_says(GradientReducer::new(&world, &own), &[text]);
        }
        let twins = [(); 2].map(|()| Parameter::new("twin", Dtype::F32, []));
        assert_says(GradientReducer::new(&world, &twins), &["two parameters are named `twin`"]);
    });
}
