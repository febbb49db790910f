//! What a reduction should give, worked out in one thread.

/// Values of many magnitudes, so that another order of sums would give other bits.
pub fn value(leaf: usize, index: usize) -> f32 {
    let bits = (leaf as u32 * 7919 + index as u32 + 1).wrapping_mul(0x9e37_79b9);
    (bits >> 8) as f32 / (1 << (bits % 23)) as f32 * if bits & 64 == 0 { 1.0 } else { -1.0 }
}

/// The pairwise tree, level by level.
pub fn tree<T: Copy>(leaves: impl Iterator<Item = T>, op: impl Fn(T, T) -> T) -> T {
    let mut level: Vec<_> = leaves.collect();
    while level.len() > 1 {
        level = level.chunks(2).map(|pair| pair.iter().copied().reduce(&op).unwrap()).collect();
    }
    level[0]
}
