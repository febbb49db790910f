//! NCCL's own reductions, with its liberties: it folds in an order of its own, rounds half types at
//! every step, and drops a NaN from a minimum or maximum.

use std::ffi::c_int;

use half::{bf16, f16};

use crate::violation;

const SUM: c_int = 0;
const PRODUCT: c_int = 1;
const MAX: c_int = 2;
const MIN: c_int = 3;
const AVERAGE: c_int = 4;

pub fn element_size(dtype: c_int) -> usize {
    let size = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(dtype as usize);
    *size.unwrap_or_else(|| violation(format!("there is no type {dtype}")))
}

pub fn reduce(dtype: c_int, op: c_int, rows: &[Vec<u8>]) -> Vec<u8> {
    macro_rules! fold {
        ($type:ty, $sum:expr, $product:expr, $average:expr) => {{
            const SIZE: usize = size_of::<$type>();
            let element = |index: usize| {
                let read = |row: &Vec<u8>| <$type>::from_le_bytes(row.as_chunks::<SIZE>().0[index]);
                let values = rows.iter().rev().map(read);
                let result = match op {
                    SUM => values.reduce($sum),
                    PRODUCT => values.reduce($product),
                    MAX => values.reduce(<$type>::max),
                    MIN => values.reduce(<$type>::min),
                    AVERAGE => values.reduce($sum).map($average),
                    _ => violation(format!("there is no operator {op}")),
                };
                result.unwrap().to_le_bytes()
            };
            (0..rows[0].len() / SIZE).flat_map(element).collect()
        }};
    }
    macro_rules! integers {
        ($type:ty) => {
            fold!($type, <$type>::wrapping_add, <$type>::wrapping_mul, |x| x / rows.len() as $type)
        };
    }
    macro_rules! floats {
        ($type:ty) => {
            fold!($type, |a, b| a + b, |a, b| a * b, |x| x / <$type>::from(rows.len() as u8))
        };
    }
    match dtype {
        0 => integers!(i8),
        1 => integers!(u8),
        2 => integers!(i32),
        3 => integers!(u32),
        4 => integers!(i64),
        5 => integers!(u64),
        6 => floats!(f16),
        7 => floats!(f32),
        8 => floats!(f64),
        _ => floats!(bf16),
    }
}
