//! Random numbers addressed by position, so that any rank can compute any of them.

/// What a random number is for. Each purpose has a sequence of its own.
#[derive(Clone, Copy)]
pub enum Stream {
    Weights,
    Generation,
}

/// The sequence of one seed and stream.
#[derive(Clone, Copy)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64, stream: Stream) -> Random {
        Random(Random(seed).bits(stream as usize))
    }

    /// Output `index` of the SplitMix64 generator.
    fn bits(self, index: usize) -> u64 {
        let x = self.0.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }

    /// Number `index`, in `0.0..1.0`.
    pub fn unit(self, index: usize) -> f32 {
        (self.bits(index) >> 40) as f32 / (1 << 24) as f32
    }
}
