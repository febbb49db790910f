//! The Adam optimiser.
//!
//! Uses only operations that IEEE 754 rounds one way (no `powf`), so ranks on
//! unlike machines keep equal weights when they are given equal gradients.

const MEAN_DECAY: f32 = 0.9;
const SQUARE_DECAY: f32 = 0.99;
const EPSILON: f32 = 1e-8;

#[derive(Clone)]
pub struct Adam {
    /// For each weight, the running means of its gradient and of that squared.
    pub moments: Vec<[f32; 2]>,
    /// The decays, raised to the number of steps so far.
    pub decayed: [f32; 2],
}

impl Adam {
    pub fn new(weights: usize) -> Adam {
        Adam { moments: vec![[0.0; 2]; weights], decayed: [1.0; 2] }
    }

    pub fn step(&mut self, weights: &mut [f32], gradient: &[f32], rate: f32) {
        self.decayed = [self.decayed[0] * MEAN_DECAY, self.decayed[1] * SQUARE_DECAY];
        let [mean_scale, square_scale] = self.decayed.map(|decayed| 1.0 / (1.0 - decayed));
        for ((weight, [mean, square]), slope) in
            weights.iter_mut().zip(&mut self.moments).zip(gradient)
        {
            *mean = MEAN_DECAY * *mean + (1.0 - MEAN_DECAY) * slope;
            *square = SQUARE_DECAY * *square + (1.0 - SQUARE_DECAY) * slope * slope;
            *weight -= rate * *mean * mean_scale / ((*square * square_scale).sqrt() + EPSILON);
        }
    }
}
