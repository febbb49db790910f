//! The global norm, and clipping.

use dist_comm::{Dtype, Shards};
use dist_train::{Error, Parameter, SquareSum, Values, clip_norm};
use distworld::testing::threads;

use crate::toy::{assert_says, floats, noise, values};

#[test]
fn a_norm_has_the_same_bits_however_the_values_are_divided() {
    let all = floats(&noise(&Parameter::new("", Dtype::F32, [5000]), 1));
    let all: Vec<_> = (0..).zip(all).map(|(at, value)| value * 2f64.powi(at % 40 - 20)).collect();
    let norm = |world: distworld::Comm| {
        let own = &all[Shards::new(all.len()).unwrap().of_rank(world.rank(), world.size())];
        let mut sum = SquareSum::default();
        for piece in own.rchunks(7 * world.size()) {
            sum.add(&values(Dtype::F32, piece.iter().copied()));
        }
        sum.all_reduce(&world).unwrap();
        sum.norm()
    };
    let norms: Vec<_> = (1..=4).flat_map(|ranks| threads(ranks, norm)).collect();
    assert!(norms.iter().all(|norm| *norm == norms[0]), "{norms:?}");
    let plain = all.iter().map(|value| value * value).sum::<f64>().sqrt();
    assert!((norms[0] / plain - 1.0).abs() < 1e-12);
}

#[test]
fn clipping_scales_only_what_is_too_long_and_refuses_what_is_not_finite() {
    let pair = |a, b| [Some(Values::F32(vec![a, 0.0])), None, Some(Values::F64(vec![b]))];
    let mut gradients = pair(-6.0, 8.0);
    assert_eq!(clip_norm(&mut gradients, 10.0).unwrap(), 10.0);
    assert_eq!(gradients, pair(-6.0, 8.0));
    assert_eq!(clip_norm(&mut gradients, 5.0).unwrap(), 10.0);
    assert_eq!(gradients, pair(-3.0, 4.0));
    assert_eq!(clip_norm(&mut [], 1.0).unwrap().to_bits(), 0);
    assert_eq!(clip_norm(&mut pair(f32::MAX, 0.0), 1.0).unwrap(), f64::from(f32::MAX));
    for bad in [f32::NAN, -f32::NAN, f32::NEG_INFINITY] {
        assert!(matches!(clip_norm(&mut pair(bad, 1.0), 1.0), Err(Error::NotFinite)));
    }
    assert_says(clip_norm(&mut gradients, f64::NAN), &["above zero"]);
}
