//! Inputs that any rank can compute, and their fold in a single process. Uses none of the product.
//!
//! A buffer repeats a pattern of prime length, so that even a long one is cheap to make and to check
//! in a debug build, while data that lands at a wrong offset still shows.

use bytemuck::NoUninit;

pub const PERIOD: usize = 251;

/// A hash of `words`, which stands in for a seeded generator.
pub fn random(words: &[usize]) -> usize {
    let mixed = words.iter().fold(0u64, |state, &word| {
        let state = (state ^ word as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
    });
    (mixed >> 32) as usize
}

/// One period of values that follow from `name`.
pub fn pattern<T>(name: &[usize], value: impl Fn(usize) -> T) -> Vec<T> {
    let name = random(name);
    (0..PERIOD).map(|index| value(random(&[name, index]))).collect()
}

/// `pattern`, repeated to `len` elements.
pub fn tile<T: Copy>(pattern: &[T], len: usize) -> Vec<T> {
    let mut tiled = pattern.repeat(len.div_ceil(pattern.len()));
    tiled.truncate(len);
    tiled
}

/// Element by element: combines neighbours, carries an odd last one, and repeats.
pub fn tree<T: Copy>(patterns: &[Vec<T>], op: impl Fn(T, T) -> T) -> Vec<T> {
    let fold = |index| {
        let mut level: Vec<T> = patterns.iter().map(|pattern| pattern[index]).collect();
        while level.len() > 1 {
            level = level.chunks(2).filter_map(|pair| pair.iter().copied().reduce(&op)).collect();
        }
        level[0]
    };
    (0..PERIOD).map(fold).collect()
}

#[track_caller]
pub fn assert_bits<T: NoUninit>(actual: &[T], expected: &[T], what: impl std::fmt::Display) {
    let [actual, expected]: [&[u8]; 2] = [actual, expected].map(bytemuck::cast_slice);
    if actual != expected {
        let first = actual.iter().zip(expected).take_while(|(ours, model)| ours == model).count();
        let [first, len] = [first, actual.len()].map(|bytes| bytes / size_of::<T>());
        panic!("{what}: element {first} of {len} is wrong");
    }
}
