//! A model with every kind of parameter, and made-up gradients for it.

use std::fmt::Debug;

use dist_comm::{Communicator, Dtype, Shards, bf16, f16};
use dist_train::{AdamWSettings, HostModel, Model, Parameter, Progress, ShardedAdamW, Values};

pub fn values(dtype: Dtype, all: impl Iterator<Item = f64>) -> Values {
    match dtype {
        Dtype::F16 => Values::F16(all.map(f16::from_f64).collect()),
        Dtype::Bf16 => Values::Bf16(all.map(bf16::from_f64).collect()),
        Dtype::F32 => Values::F32(all.map(|value| value as f32).collect()),
        _ => Values::F64(all.collect()),
    }
}

pub fn floats(values: &Values) -> Vec<f64> {
    match values {
        Values::F16(all) => all.iter().map(|value| value.to_f64()).collect(),
        Values::Bf16(all) => all.iter().map(|value| value.to_f64()).collect(),
        Values::F32(all) => all.iter().map(|value| f64::from(*value)).collect(),
        Values::F64(all) => all.clone(),
        other => panic!("{other:?} is of a new type"),
    }
}

/// From -1 to 1, with enough digits that the order of a sum shows.
pub fn noise(parameter: &Parameter, seed: u64) -> Values {
    let value = |at: usize| {
        let mixed = (at as u64 + 1).wrapping_mul(2 * seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) as i64) as f64 / 2f64.powi(63)
    };
    values(parameter.dtype, (0..parameter.count()).map(value))
}

/// `long` and `frozen` are buckets by themselves, if `is_large`.
pub fn parameters(is_large: bool) -> Vec<Parameter> {
    let rows = if is_large { 11_000 } else { 5 };
    let mut tied = Parameter::new("tied", Dtype::F32, [7]);
    tied.tied_to = Some("short".into());
    vec![
        Parameter::new("long", Dtype::F32, [rows, 3]),
        Parameter::new("short", Dtype::F32, [7]),
        Parameter::new("rare", Dtype::F32, [2, 2]),
        Parameter::new("frozen", Dtype::F64, [rows, 2]),
        Parameter::new("brain", Dtype::Bf16, [33]),
        Parameter::new("half", Dtype::F16, [3, 3]),
        Parameter::new("scalar", Dtype::F64, []),
        Parameter::new("empty", Dtype::F32, [0, 4]),
        Parameter::new("counter", Dtype::I64, [2]),
        tied,
    ]
}

pub fn model(is_large: bool, seed: u64) -> HostModel {
    let mut model = HostModel::default();
    for parameter in parameters(is_large) {
        let weights = noise(&parameter, seed);
        model.push(parameter, weights.as_ref()).unwrap();
    }
    model
}

/// The gradients of one pass. `rare` is used only by pass 1 of odd steps.
pub fn gradients(parameters: &[Parameter], step: u64, pass: usize) -> Vec<Option<Values>> {
    let gradient = |parameter: &Parameter| match &*parameter.name {
        "frozen" | "counter" | "tied" => None,
        "rare" if pass != 1 || step.is_multiple_of(2) => None,
        _ => Some(noise(parameter, 100 * step + pass as u64 + 1)),
    };
    parameters.iter().map(gradient).collect()
}

pub fn optimizer(world: &Communicator, model: &HostModel) -> ShardedAdamW {
    let mut settings = AdamWSettings::default();
    (settings.learning_rate, settings.max_norm) = (0.01, Some(1.0));
    let optimizer = ShardedAdamW::new(world, model.parameters(), settings).unwrap();
    optimizer.with_shards(Shards::new(4).unwrap())
}

pub fn train(optimizer: &mut ShardedAdamW, model: &mut HostModel, at: &mut Progress, until: u64) {
    while at.step < until {
        for shard in optimizer.shards() {
            optimizer.accumulate(gradients(model.parameters(), at.step, shard)).unwrap();
        }
        assert!(optimizer.step(model).unwrap().unwrap() > 1.0, "it is clipped");
        (at.step, at.position) = (at.step + 1, at.position + 8);
    }
}

#[track_caller]
pub fn assert_says<T: Debug>(result: dist_train::Result<T>, parts: &[&str]) {
    let text = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
