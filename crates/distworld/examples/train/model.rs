//! A small language model that predicts a byte from the bytes before it.
//!
//! The context's embeddings, side by side, go through one hidden layer (squared
//! ReLU) to a softmax. Knows nothing of ranks. Weights and gradients are flat
//! arrays, so that one collective carries them.

use std::ops::Range;

use crate::random::{Random, Stream};

/// The bytes that the model sees.
pub const CONTEXT: usize = 10;
const BYTES: usize = 256;
const EMBEDDING: usize = 12;
const INPUT: usize = CONTEXT * EMBEDDING;
const HIDDEN: usize = 128;

const EMBEDDINGS: Range<usize> = 0..BYTES * EMBEDDING;
const HIDDEN_LAYER: Layer = Layer { start: EMBEDDINGS.end, inputs: INPUT, outputs: HIDDEN };
const OUTPUT_LAYER: Layer = Layer { start: HIDDEN_LAYER.all().end, inputs: HIDDEN, outputs: BYTES };
/// The number of weights.
pub const WEIGHTS: usize = OUTPUT_LAYER.all().end;

/// A context, and the byte that follows it.
pub type Sample = [u8; CONTEXT + 1];

#[derive(Clone)]
pub struct Model {
    pub weights: Vec<f32>,
}

/// What the backward pass needs from the forward pass.
struct Activations {
    input: [f32; INPUT],
    rectified: [f32; HIDDEN],
    hidden: [f32; HIDDEN],
    logits: [f32; BYTES],
}

impl Model {
    pub fn new(seed: u64) -> Model {
        let random = Random::new(seed, Stream::Weights);
        let mut weights = vec![0.0; WEIGHTS];
        for (part, bound) in
            [(EMBEDDINGS, 1.0), (HIDDEN_LAYER.matrix(), 0.15), (OUTPUT_LAYER.matrix(), 0.05)]
        {
            part.for_each(|i| weights[i] = (2.0 * random.unit(i) - 1.0) * bound);
        }
        Model { weights }
    }

    fn forward(&self, context: &[u8]) -> Activations {
        let mut input = [0.0; INPUT];
        for (slot, &byte) in input.chunks_mut(EMBEDDING).zip(context) {
            slot.copy_from_slice(&self.weights[embedding(byte)]);
        }
        let rectified = HIDDEN_LAYER.forward(&self.weights, &input).map(|x| x.max(0.0));
        let hidden = rectified.map(|x| x * x);
        let logits = OUTPUT_LAYER.forward(&self.weights, &hidden);
        Activations { input, rectified, hidden, logits }
    }

    /// Adds the gradient of one sample's loss to `gradient`, and returns that loss in nats.
    pub fn backward(&self, sample: &Sample, gradient: &mut [f32]) -> f32 {
        let (context, next) = (&sample[..CONTEXT], usize::from(sample[CONTEXT]));
        let Activations { input, rectified, hidden, logits } = self.forward(context);
        let (mut d_logits, log_total) = softmax(logits);
        d_logits[next] -= 1.0;

        let d_hidden = OUTPUT_LAYER.backward(&self.weights, &hidden, &d_logits, gradient);
        let d_sums: [f32; HIDDEN] = std::array::from_fn(|i| 2.0 * rectified[i] * d_hidden[i]);
        let d_input = HIDDEN_LAYER.backward(&self.weights, &input, &d_sums, gradient);
        for (slot, &byte) in d_input.chunks(EMBEDDING).zip(context) {
            add_scaled(&mut gradient[embedding(byte)], 1.0, slot);
        }
        log_total - logits[next]
    }

    /// Continues `prompt`, which has at least [`CONTEXT`] bytes, by `len` more.
    pub fn generate(&self, prompt: &[u8], len: usize, seed: u64) -> Vec<u8> {
        const TEMPERATURE: f32 = 0.5;
        let random = Random::new(seed, Stream::Generation);
        let mut text = prompt.to_vec();
        for index in 0..len {
            let logits = self.forward(&text[text.len() - CONTEXT..]).logits;
            let (chances, _) = softmax(logits.map(|logit| logit / TEMPERATURE));
            let mut left = random.unit(index);
            let drawn = (0..=u8::MAX).find(|&byte| {
                left -= chances[usize::from(byte)];
                left < 0.0
            });
            text.push(drawn.unwrap_or(b' '));
        }
        text
    }
}

/// Where a dense layer lies among the weights: a row for each input, then the biases.
struct Layer {
    start: usize,
    inputs: usize,
    outputs: usize,
}

impl Layer {
    const fn all(&self) -> Range<usize> {
        self.start..self.biases().end
    }

    const fn matrix(&self) -> Range<usize> {
        self.start..self.biases().start
    }

    const fn row(&self, input: usize) -> Range<usize> {
        self.start + input * self.outputs..self.start + (input + 1) * self.outputs
    }

    const fn biases(&self) -> Range<usize> {
        self.row(self.inputs)
    }

    fn forward<const OUT: usize>(&self, weights: &[f32], input: &[f32]) -> [f32; OUT] {
        let mut output = [0.0; OUT];
        output.copy_from_slice(&weights[self.biases()]);
        for (i, &x) in input.iter().enumerate().filter(|&(_, &x)| x != 0.0) {
            add_scaled(&mut output, x, &weights[self.row(i)]);
        }
        output
    }

    /// Adds to this layer's part of `gradient`, and returns the gradient of its
    /// input. An input of zero is a unit that is switched off, and is skipped.
    fn backward<const IN: usize>(
        &self,
        weights: &[f32],
        input: &[f32; IN],
        d_output: &[f32],
        gradient: &mut [f32],
    ) -> [f32; IN] {
        add_scaled(&mut gradient[self.biases()], 1.0, d_output);
        let mut d_input = [0.0; IN];
        for (i, &x) in input.iter().enumerate().filter(|&(_, &x)| x != 0.0) {
            add_scaled(&mut gradient[self.row(i)], x, d_output);
            d_input[i] = dot(&weights[self.row(i)], d_output);
        }
        d_input
    }
}

fn embedding(byte: u8) -> Range<usize> {
    let start = EMBEDDINGS.start + usize::from(byte) * EMBEDDING;
    start..start + EMBEDDING
}

/// The probabilities, and the logarithm of the sum of the logits' exponentials.
fn softmax(logits: [f32; BYTES]) -> ([f32; BYTES], f32) {
    let top = logits.into_iter().fold(f32::MIN, f32::max);
    // The floor keeps subnormal numbers, which are slow, out of the gradients.
    let weights = logits.map(|logit| (logit - top).max(-30.0).exp());
    let total: f32 = weights.iter().sum();
    (weights.map(|weight| weight / total), top + total.ln())
}

fn add_scaled(sum: &mut [f32], scale: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

/// Sixteen running sums let the compiler use vectors without reordering anything.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const { assert!(HIDDEN.is_multiple_of(16) && BYTES.is_multiple_of(16)) };
    let mut sums = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        (0..16).for_each(|i| sums[i] += a[i] * b[i]);
    }
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gradient_matches_finite_differences() {
        // Repeated bytes share an embedding, whose gradients must add up.
        let sample: &Sample = b"abracadabra";
        let mut model = Model::new(7);
        let mut gradient = vec![0.0; WEIGHTS];
        model.backward(sample, &mut gradient);

        let mut unused = vec![0.0; WEIGHTS];
        let [hidden, output] = [HIDDEN_LAYER, OUTPUT_LAYER];
        for part in [EMBEDDINGS, hidden.matrix(), hidden.biases(), output.matrix(), output.biases()]
        {
            // The steepest weights, where an error shows, and an even spread of the others.
            let mut by_slope: Vec<usize> = part.clone().collect();
            by_slope.sort_by(|&a, &b| gradient[b].abs().total_cmp(&gradient[a].abs()));
            assert!(gradient[by_slope[0]].abs() > 0.02, "{part:?} has no gradient to check");
            for i in by_slope.into_iter().take(20).chain(part.clone().step_by(part.len() / 19)) {
                const STEP: f32 = 0.01;
                let weight = model.weights[i];
                let [above, below] = [STEP, -STEP].map(|step| {
                    model.weights[i] = weight + step;
                    model.backward(sample, &mut unused)
                });
                model.weights[i] = weight;
                let (slope, claimed) = ((above - below) / (2.0 * STEP), gradient[i]);
                let close = (slope - claimed).abs() < 2e-4 + 0.01 * slope.abs();
                assert!(close, "weight {i}: the slope is {slope}, not {claimed}");
            }
        }
    }
}
