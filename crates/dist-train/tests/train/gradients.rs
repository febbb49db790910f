//! The mean of gradients, against one that is worked out in f64.

use dist_comm::{Communicator, Dtype, Shards};
use dist_train::{GradientReducer, Parameter, Values};
use distworld::Backend;
use distworld::testing::{World, threads};

use crate::toy::{assert_says, floats, gradients, parameters};

fn assert_mean(mean: &[Option<Values>], step: u64, passes: usize) {
    let parameters = parameters(true);
    let all: Vec<_> = (0..passes).map(|pass| gradients(&parameters, step, pass)).collect();
    for (index, parameter) in parameters.iter().enumerate() {
        let given: Vec<_> = all.iter().flat_map(|pass| &pass[index]).map(floats).collect();
        assert_eq!(mean[index].is_some(), !given.is_empty(), "{}", parameter.name);
        let Some(mean) = &mean[index] else { continue };
        assert_eq!((mean.dtype(), floats(mean).len()), (parameter.dtype, parameter.count()));
        let tolerance = if parameter.dtype.size() == 2 { 0.01 } else { 1e-6 };
        for (at, value) in floats(mean).into_iter().enumerate() {
            let exact = given.iter().map(|pass| pass[at]).sum::<f64>() / passes as f64;
            assert!((value - exact).abs() < tolerance, "{}: {value}, not {exact}", parameter.name);
        }
    }
}

#[test]
fn ranks_make_any_number_of_passes_and_those_that_end_early_wait_for_the_rest() {
    // For each step, each rank's number of passes.
    const PASSES: [[usize; 3]; 5] = [[1, 1, 1], [1, 1, 1], [3, 1, 2], [0, 2, 1], [0, 0, 1]];
    let parameters = parameters(true);
    for backend in [Backend::Shm, Backend::Tcp] {
        World::new(3).backend(backend).threads(|world| {
            let mut reducer = GradientReducer::new(&world, &parameters).unwrap();
            for (step, passes) in (0..).zip(PASSES) {
                let first: usize = passes[..world.rank()].iter().sum();
                for pass in first..first + passes[world.rank()] {
                    reducer.accumulate(gradients(&parameters, step, pass)).unwrap();
                }
                assert_mean(&reducer.all_reduce().unwrap().unwrap(), step, passes.iter().sum());
            }
            assert_eq!(reducer.all_reduce().unwrap(), None);
        });
    }
}

#[test]
fn logical_shards_give_the_same_bits_on_any_number_of_ranks() {
    let parameters = parameters(true);
    for shards in [3, 4] {
        let run = |world: distworld::Comm| {
            let reducer = GradientReducer::new(&world, &parameters).unwrap();
            let mut reducer = reducer.with_shards(Shards::new(shards).unwrap());
            let step = |step| {
                for shard in reducer.shards() {
                    reducer.accumulate(gradients(&parameters, step, shard)).unwrap();
                }
                reducer.all_reduce().unwrap().unwrap()
            };
            (0..3).map(step).collect::<Vec<_>>()
        };
        let all: Vec<_> = (1..=5).flat_map(|ranks| threads(ranks, run)).collect();
        assert!(all.iter().all(|steps| *steps == all[0]));
        (0..).zip(&all[0]).for_each(|(step, mean)| assert_mean(mean, step, shards));
    }
}

#[test]
fn a_long_gradient_is_reduced_where_it_lies() {
    threads(2, |world| {
        let parameters = parameters(true);
        let mut reducer = GradientReducer::new(&world, &parameters).unwrap();
        let address = |all: &[Option<Values>]| all[0].as_ref().unwrap().as_ref().as_ptr();
        for step in 0..2 {
            let own = gradients(&parameters, step, world.rank());
            let before = address(&own);
            reducer.accumulate(own).unwrap();
            assert_eq!(address(&reducer.all_reduce().unwrap().unwrap()), before);
        }
    });
}

#[test]
fn gradients_may_come_one_by_one_on_some_ranks() {
    threads(3, |world| {
        let (parameters, rank) = (parameters(true), world.rank());
        let mut reducer = GradientReducer::new(&world, &parameters).unwrap();
        for step in 0..4 {
            reducer.accumulate(gradients(&parameters, step, 2 * rank)).unwrap();
            let last = gradients(&parameters, step, 2 * rank + 1);
            let mut each: Vec<_> = (0..).zip(last.clone()).collect();
            match rank {
                0 => each.reverse(),
                1 => {}
                _ => (each.clear(), reducer.accumulate(last).unwrap()).1,
            }
            for (index, gradient) in each {
                gradient.into_iter().for_each(|gradient| reducer.start(index, gradient).unwrap());
            }
            assert_mean(&reducer.all_reduce().unwrap().unwrap(), step, 6);
        }
    });
}

#[test]
fn a_bucket_travels_while_the_backward_pass_goes_on() {
    const LEN: usize = 100_000;
    let (reduced, is_reduced) = std::sync::mpsc::channel();
    let is_reduced = std::sync::Mutex::new(is_reduced);
    threads(2, |world| {
        let parameters = ["first", "last"].map(|name| Parameter::new(name, Dtype::F32, [LEN]));
        let mut reducer = GradientReducer::new(&world, &parameters).unwrap();
        let gradient = || Values::F32(vec![2.0; LEN]);
        reducer.accumulate(vec![Some(gradient()); 2]).unwrap();
        reducer.all_reduce().unwrap();
        if world.rank() == 0 {
            // The pass stands still, outside the library, until the peer has the last layer's mean.
            reducer.start(1, gradient()).unwrap();
            is_reduced.lock().unwrap().recv_timeout(std::time::Duration::from_secs(60)).unwrap();
        } else {
            let mut mean = vec![4f32; LEN];
            world.all_reduce(&mut mean, dist_comm::Op::Mean).unwrap();
            assert_eq!(mean, [3.0; LEN]);
            reduced.send(()).unwrap();
        }
    });
}

#[test]
fn misuse_is_refused_by_name() {
    let parameters = parameters(false);
    let mut reducer = GradientReducer::new(&Communicator::alone(), &parameters).unwrap();
    assert_says(reducer.accumulate(vec![None]), &["1 gradients", "10 parameters"]);
    assert_says(reducer.start(1, Values::F64(vec![0.0; 7])), &["`short` is f32 [7]", "f64"]);
    assert_says(reducer.start(9, Values::F32(vec![0.0; 7])), &["`tied` is tied"]);
    assert_says(reducer.start(10, Values::F32(vec![])), &["no parameter number 10"]);
    reducer.start(1, Values::F32(vec![0.0; 7])).unwrap();
    assert_says(reducer.start(1, Values::F32(vec![0.0; 7])), &["`short`", "already"]);

    threads(2, |world| {
        let reducer = GradientReducer::new(&world, &parameters).unwrap();
        let mut reducer = reducer.with_shards(Shards::new(4).unwrap());
        for passes in [2 - world.rank(), 2] {
            (0..passes).for_each(|_| reducer.accumulate(gradients(&parameters, 0, 0)).unwrap());
            if passes == 2 {
                assert_says(reducer.accumulate(gradients(&parameters, 0, 0)), &["had their pass"]);
            }
            if let result @ Err(_) = reducer.all_reduce() {
                assert_says(result, &["rank 1 made 1 backward passes for its 2 shards"]);
                continue;
            }
            return;
        }
        panic!("a step that failed spoiled the next");
    });
}
