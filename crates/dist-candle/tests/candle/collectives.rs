//! Collectives on tensors, against candle's own operations on all ranks' inputs.

use candle_core::{D, DType, Device, Tensor};
use dist_candle::Collectives;
use distworld::Op;
use distworld::testing::threads;

fn whole(rank: usize, dtype: DType) -> Tensor {
    let all = Tensor::arange(rank as u32, rank as u32 + 72, &Device::Cpu).unwrap();
    all.reshape((6, 12)).unwrap().to_dtype(dtype).unwrap()
}

const VIEWS: [fn(&Tensor) -> candle_core::Result<Tensor>; 6] = [
    |all| Ok(all.clone()),
    |all| all.t(),
    |all| all.narrow(0, 2, 3),
    |all| all.narrow(1, 3, 6),
    |all| all.narrow(1, 3, 0),
    |all| all.get(1)?.broadcast_as((3, 12)),
];

#[track_caller]
fn assert_same(found: &Tensor, expected: &Tensor) {
    let parts = |it: &Tensor| {
        let values = it.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1::<f64>();
        (it.dtype(), it.dims().to_vec(), values.unwrap())
    };
    assert_eq!(parts(found), parts(expected));
}

#[test]
fn every_collective_takes_every_type_and_view() -> anyhow::Result<()> {
    use DType::*;
    let rank = |world: distworld::Comm| {
        for (dtype, view) in [U8, U32, I64, BF16, F16, F32, F64]
            .into_iter()
            .flat_map(|it| VIEWS.map(|view| (it, view)))
        {
            let all = [0, 1, 2].map(|rank| view(&whole(rank, dtype)).unwrap());
            let (own, sum) = (&all[world.rank()], (&all[0] + &all[1])?.add(&all[2])?);
            assert_same(&own.all_reduce(&world, Op::Sum)?, &sum);
            assert_same(&own.broadcast_from(&world, 1)?, &all[1]);
            for dim in [0, 1].into_iter().filter(|_| own.elem_count() > 0) {
                let len = own.dim(dim)? / 3;
                let part = |it: &Tensor| it.narrow(dim, world.rank() * len, len).unwrap();
                assert_same(&own.all_gather(&world, dim)?, &Tensor::cat(&all, dim)?);
                assert_same(&own.reduce_scatter(&world, Op::Sum, dim)?, &part(&sum));
                assert_same(
                    &own.all_to_all(&world, dim)?,
                    &Tensor::cat(&all.each_ref().map(part), dim)?,
                );
            }
            assert_same(own, &view(&whole(world.rank(), dtype))?);
        }
        anyhow::Ok(())
    };
    threads(3, rank).into_iter().collect()
}

#[test]
fn in_place_a_view_changes_its_own_elements_and_no_others() -> anyhow::Result<()> {
    let rank = |world: distworld::Comm| {
        for view in &VIEWS[..5] {
            let all = whole(world.rank(), DType::F32);
            view(&all)?.all_reduce_in_place(&world, Op::Max)?;
            assert_same(&view(&all)?, &view(&whole(1, DType::F32))?);
            let changed = all.ne(&whole(world.rank(), DType::F32))?.sum_all()?.to_scalar::<u8>()?;
            assert_eq!(usize::from(changed), view(&all)?.elem_count() * (1 - world.rank()));
        }
        anyhow::Ok(())
    };
    threads(2, rank).into_iter().collect()
}

#[test]
fn misuse_is_refused_by_name() {
    threads(2, |world| {
        let own = whole(0, [DType::F32, DType::BF16][world.rank()]);
        let says =
            |error: dist_candle::Error, text| assert!(error.to_string().contains(text), "{error}");
        says(
            own.narrow(1, 0, 3).unwrap().all_to_all(&world, D::Minus1).unwrap_err(),
            "an axis of 3",
        );
        says(own.all_gather(&world, 2).unwrap_err(), "out of range");
        says(own.all_reduce(&world, Op::Sum).unwrap_err(), "72 x bf16");
    });
}
