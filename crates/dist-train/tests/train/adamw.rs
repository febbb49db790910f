//! The sharded optimizer. dist-candle's tests also compare it with candle's own.

use dist_comm::{Communicator, Dtype, bf16};
use dist_train::{
    AdamWSettings, Error, HostModel, Model, Parameter, Progress, ShardedAdamW, Values,
};
use distworld::Backend;
use distworld::testing::{World, threads};

use crate::toy::{assert_says, gradients, model, optimizer, train};

#[test]
fn any_number_of_ranks_get_the_same_weights_and_each_holds_its_share_of_the_state() {
    let run = |world: distworld::Comm| {
        let mut model = model(true, 0);
        let mut optimizer = optimizer(&world, &model);
        train(&mut optimizer, &mut model, &mut Progress::default(), 3);
        (model, optimizer.state_bytes())
    };
    let (alone, all) = threads(1, run).remove(0);
    assert_eq!(all, 8 * (33_000 + 7 + 4) + 12 * (33 + 9) + 16);
    for (index, (before, after)) in model(true, 0).weights().zip(alone.weights()).enumerate() {
        let name = &*alone.parameters()[index].name;
        assert_eq!(
            before == after,
            ["frozen", "empty", "counter", "tied"].contains(&name),
            "{name}"
        );
    }
    for (ranks, backend) in
        [(2, Backend::Shm), (3, Backend::Tcp), (4, Backend::Shm), (5, Backend::Shm)]
    {
        for (model, held) in World::new(ranks).backend(backend).threads(run).into_iter().flatten() {
            assert!(model == alone && held.abs_diff(all / ranks) < 100, "{held} on {ranks} ranks");
        }
    }
}

#[test]
fn a_larger_world_takes_over_a_whole_state_and_no_other() {
    let run = |world: distworld::Comm, holders: usize| {
        let (mut model, mut progress) = (model(true, 0), Progress::default());
        let first = world.split((world.rank() < holders).then_some(0), 0).unwrap();
        let mut old = first.map(|first| optimizer(&first, &model));
        old.iter_mut().for_each(|old| train(old, &mut model, &mut progress, 2));
        dist_train::broadcast_weights(&world, &mut model, 0).unwrap();
        progress.step = 2;

        let mut new = optimizer(&world, &model);
        assert!(!new.take_over(old.as_ref().filter(|_| world.rank() + 1 < holders)).unwrap());
        assert!(new.take_over(old.as_ref()).unwrap());
        train(&mut new, &mut model, &mut progress, 4);
        model
    };
    let mut expected = model(true, 0);
    let mut alone = optimizer(&Communicator::alone(), &expected);
    train(&mut alone, &mut expected, &mut Progress::default(), 4);
    for (holders, size) in [(1, 2), (2, 5), (3, 4), (3, 3)] {
        let models = threads(size, |world| run(world, holders));
        assert!(models.iter().all(|model| *model == expected), "from {holders} to {size}");
    }
}

fn one_weight(dtype: Dtype, bytes: &[u8], settings: AdamWSettings) -> (HostModel, ShardedAdamW) {
    let mut model = HostModel::default();
    model.push(Parameter::new("weight", dtype, []), bytes).unwrap();
    let optimizer = ShardedAdamW::new(&Communicator::alone(), model.parameters(), settings);
    (model, optimizer.unwrap())
}

#[test]
fn two_steps_give_what_the_formula_does() {
    let mut settings = AdamWSettings::default();
    (settings.learning_rate, settings.weight_decay, settings.epsilon) = (0.5, 0.5, 0.0);
    (settings.beta1, settings.beta2) = (0.5, 0.75);
    let (mut model, mut optimizer) = one_weight(Dtype::F64, &2f64.to_le_bytes(), settings);
    // The corrected moments are 1 and 1, and then 5/3 and 19/7.
    for (gradient, expected) in [(1.0, 1.0), (2.0, 0.75 - 0.5 * (5.0 / 3.0) / (19f64 / 7.0).sqrt())]
    {
        optimizer.accumulate(vec![Some(Values::F64(vec![gradient]))]).unwrap();
        assert_eq!(optimizer.step(&mut model).unwrap(), Some(gradient));
        let weight: f64 = bytemuck::pod_read_unaligned(model.weights().next().unwrap());
        assert!((weight - expected).abs() < 1e-15, "{weight}, not {expected}");
    }
    assert_eq!(optimizer.step(&mut model).unwrap(), None);
}

#[test]
fn updates_too_small_for_a_half_type_add_up_and_a_weight_that_is_set_stays_set() {
    let mut settings = AdamWSettings::default();
    settings.weight_decay = 0.0;
    let (mut model, mut optimizer) = one_weight(Dtype::Bf16, &bf16::ONE.to_le_bytes(), settings);
    let mut steps = |model: &mut HostModel, count| {
        for _ in 0..count {
            optimizer.accumulate(vec![Some(Values::Bf16(vec![bf16::ONE]))]).unwrap();
            optimizer.step(model).unwrap();
        }
        bytemuck::pod_read_unaligned::<bf16>(model.weights().next().unwrap()).to_f32()
    };
    assert_eq!([steps(&mut model, 1), steps(&mut model, 249)], [1.0, 0.75]);
    let set = bf16::from_f32(8.0).to_le_bytes();
    model
        .access(0, &mut |bytes| {
            bytes.copy_from_slice(&set);
            Ok(())
        })
        .unwrap();
    assert_eq!(steps(&mut model, 1), 8.0);
}

#[test]
fn a_gradient_that_is_not_finite_fails_the_step_on_all_ranks_and_changes_nothing() {
    let run = |should_fail: bool| {
        threads(2, |world| {
            let mut model = model(false, 0);
            let mut optimizer = optimizer(&world, &model);
            for shard in optimizer.shards().filter(|_| should_fail) {
                let mut own = gradients(model.parameters(), 0, shard);
                own[6] = Some(Values::F64(vec![1.0 / shard as f64]));
                optimizer.accumulate(own).unwrap();
            }
            assert!(!should_fail || matches!(optimizer.step(&mut model), Err(Error::NotFinite)));
            train(&mut optimizer, &mut model, &mut Progress::default(), 1);
            model
        })
    };
    assert_eq!(run(true), run(false));
}

#[test]
fn a_rate_that_would_ruin_the_weights_is_refused() {
    let mut model = model(false, 0);
    let mut optimizer = optimizer(&Communicator::alone(), &model);
    for rate in [f64::NAN, f64::INFINITY, -1.0] {
        optimizer.settings.learning_rate = rate;
        assert_says(optimizer.step(&mut model), &["the learning rate must be"]);
    }
}
