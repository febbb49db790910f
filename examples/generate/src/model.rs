//! One rank's part of GPT-2.
//!
//! A rank holds some of the attention heads, of the hidden units and of the vocabulary. Each half
//! of a block gives a partial sum, and one `all_reduce` completes it. All ranks get the same bits
//! from that, so they choose the same tokens and stop together.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{D, DType, Device, Tensor};
use distworld::{Comm, Op};

use crate::files::Files;

#[derive(serde::Deserialize)]
struct Config {
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
    n_positions: usize,
    vocab_size: usize,
    eos_token_id: u32,
    layer_norm_epsilon: f64,
}

pub struct Gpt2 {
    world: Comm,
    config: Config,
    /// This rank's tokens, and their embeddings, which also score the next token.
    vocabulary: Range<usize>,
    embeddings: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    last_norm: Affine,
}

struct Block {
    attention_norm: Affine,
    /// Queries, keys and values.
    heads: [Affine; 3],
    attention_out: Affine,
    hidden_norm: Affine,
    hidden: Affine,
    hidden_out: Affine,
}

/// A layer's `weight` and `bias`.
struct Affine(Tensor, Tensor);

/// A block's keys and values for the tokens so far, each as (head, token, width).
type Past = Option<(Tensor, Tensor)>;

impl Gpt2 {
    pub fn load(world: &Comm, files: &Files) -> Result<Gpt2> {
        let config: Config = serde_json::from_slice(&std::fs::read(&files.config)?)
            .with_context(|| format!("{} describes no GPT-2", files.config.display()))?;
        let (rank, ranks, width, heads) =
            (world.rank(), world.size(), config.n_embd, config.n_head);
        ensure!(ranks <= heads, "the model has {heads} heads, too few for {ranks} ranks");
        let mine = |total: usize| total * rank / ranks..total * (rank + 1) / ranks;

        // SAFETY: nothing changes a model's file while it is being loaded.
        let file = unsafe { MmapedSafetensors::new(&files.weights)? };
        let prefix = if file.get("wte.weight").is_ok() { "" } else { "transformer." };
        let whole =
            |name: &str| file.load(&format!("{prefix}{name}"), &Device::Cpu)?.to_dtype(DType::F32);
        // A copy, so that the rest of the tensor is freed.
        let part = |name: &str, axis: usize, range: &Range<usize>| {
            whole(name)?.narrow(axis, range.start, range.len())?.force_contiguous()
        };
        let norm = |name: &str| -> Result<Affine> {
            Ok(Affine(whole(&format!("{name}.weight"))?, whole(&format!("{name}.bias"))?))
        };
        let some_outputs = |name: &str, range: &Range<usize>| -> Result<Affine> {
            let weight = part(&format!("{name}.weight"), 1, range)?;
            Ok(Affine(weight, part(&format!("{name}.bias"), 0, range)?))
        };
        let some_inputs = |name: &str, range: &Range<usize>| -> Result<Affine> {
            let weight = part(&format!("{name}.weight"), 0, range)?;
            Ok(Affine(weight, whole(&format!("{name}.bias"))?))
        };

        let columns = mine(heads).start * width / heads..mine(heads).end * width / heads;
        let block = |index: usize| -> Result<Block> {
            let name = |layer: &str| format!("h.{index}.{layer}");
            let third = |third: usize| {
                let range = third * width + columns.start..third * width + columns.end;
                some_outputs(&name("attn.c_attn"), &range)
            };
            let units = mine(whole(&name("mlp.c_fc.bias"))?.elem_count());
            Ok(Block {
                attention_norm: norm(&name("ln_1"))?,
                heads: [third(0)?, third(1)?, third(2)?],
                attention_out: some_inputs(&name("attn.c_proj"), &columns)?,
                hidden_norm: norm(&name("ln_2"))?,
                hidden: some_outputs(&name("mlp.c_fc"), &units)?,
                hidden_out: some_inputs(&name("mlp.c_proj"), &units)?,
            })
        };
        let vocabulary = mine(config.vocab_size);
        Ok(Gpt2 {
            world: world.clone(),
            embeddings: part("wte.weight", 0, &vocabulary)?,
            positions: whole("wpe.weight")?,
            blocks: (0..config.n_layer).map(block).collect::<Result<_>>()?,
            last_norm: norm("ln_f")?,
            vocabulary,
            config,
        })
    }

    /// The most tokens in a text.
    pub fn context(&self) -> usize {
        self.config.n_positions
    }

    /// The number of weights in this rank's matrices.
    pub fn weights_held(&self) -> usize {
        let layers = self.blocks.iter().flat_map(|block| {
            block.heads.iter().chain([&block.attention_out, &block.hidden, &block.hidden_out])
        });
        let matrices = layers.map(|layer| &layer.0).chain([&self.embeddings, &self.positions]);
        matrices.map(Tensor::elem_count).sum()
    }

    /// Adds up to `most` tokens, each the likeliest. Every rank calls this with the same prompt.
    pub fn complete(&self, mut tokens: Vec<u32>, most: usize) -> Result<Vec<u32>> {
        let end = tokens.len().saturating_add(most).min(self.context());
        let (mut past, mut seen) = (vec![None; self.blocks.len()], 0);
        while tokens.len() < end {
            let next = self.next_token(&tokens[seen..], seen, &mut past)?;
            if next == self.config.eos_token_id {
                break;
            }
            seen = tokens.len();
            tokens.push(next);
        }
        Ok(tokens)
    }

    fn next_token(&self, new: &[u32], seen: usize, past: &mut [Past]) -> Result<u32> {
        let mut x = (self.embed(new)? + self.positions.narrow(0, seen, new.len())?)?;
        for (block, past) in self.blocks.iter().zip(past) {
            let attended = self.attend(block, &self.norm(&x, &block.attention_norm)?, past)?;
            x = (x + self.join(&attended, &block.attention_out)?)?;
            let hidden = linear(&self.norm(&x, &block.hidden_norm)?, &block.hidden)?.gelu()?;
            x = (x + self.join(&hidden, &block.hidden_out)?)?;
        }
        let last = self.norm(&x.narrow(0, new.len() - 1, 1)?, &self.last_norm)?;
        self.likeliest(&last.matmul(&self.embeddings.t()?)?.squeeze(0)?)
    }

    /// A token's embedding comes from the rank that has it, and the others add zeros.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let rows = tokens.iter().map(|&token| match token as usize {
            token if self.vocabulary.contains(&token) => {
                self.embeddings.get(token - self.vocabulary.start)
            }
            _ => Tensor::zeros(self.config.n_embd, DType::F32, &Device::Cpu),
        });
        self.sum(&Tensor::stack(&rows.collect::<Result<Vec<_>, _>>()?, 0)?)
    }

    /// What this rank's heads find for each new token.
    fn attend(&self, block: &Block, x: &Tensor, past: &mut Past) -> Result<Tensor> {
        let (new, width) = (x.dim(0)?, self.config.n_embd / self.config.n_head);
        let by_head = |layer| -> Result<Tensor> {
            Ok(linear(x, layer)?.reshape((new, (), width))?.transpose(0, 1)?.contiguous()?)
        };
        let [queries, keys, values] = block.heads.each_ref().map(by_head);
        let (keys, values) = past.insert(match past.as_ref() {
            Some((old_keys, old_values)) => {
                (Tensor::cat(&[old_keys, &keys?], 1)?, Tensor::cat(&[old_values, &values?], 1)?)
            }
            None => (keys?, values?),
        });

        // No token sees a later one.
        let all = keys.dim(1)?;
        let hide = |is_later| if is_later { f32::NEG_INFINITY } else { 0.0 };
        let mask = (all - new..all).flat_map(|at| (0..all).map(move |other| hide(other > at)));
        let mask = Tensor::from_vec(mask.collect(), (new, all), &Device::Cpu)?;
        let scores =
            (queries?.matmul(&keys.t()?)? / (width as f64).sqrt())?.broadcast_add(&mask)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let weights = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
        Ok(weights.matmul(values)?.transpose(0, 1)?.reshape((new, ()))?)
    }

    /// Applies a layer whose inputs are divided among the ranks.
    fn join(&self, x: &Tensor, Affine(weight, bias): &Affine) -> Result<Tensor> {
        Ok(self.sum(&x.matmul(weight)?)?.broadcast_add(bias)?)
    }

    fn sum(&self, partial: &Tensor) -> Result<Tensor> {
        let mut values = partial.flatten_all()?.to_vec1::<f32>()?;
        self.world.all_reduce(&mut values, Op::Sum)?;
        Ok(Tensor::from_vec(values, partial.shape(), partial.device())?)
    }

    /// The best token of all ranks, given the scores of this rank's. A tie goes to the first.
    fn likeliest(&self, scores: &Tensor) -> Result<u32> {
        let mine = scores.argmax(0)?.to_scalar::<u32>()?;
        let score = scores.get(mine as usize)?.to_scalar::<f32>()?;
        let mut best = [[f64::from(score), f64::from(mine + self.vocabulary.start as u32)]];
        self.world
            .all_reduce(&mut best, |a: [f64; 2], b: [f64; 2]| if b[0] > a[0] { b } else { a })?;
        Ok(best[0][1] as u32)
    }

    fn norm(&self, x: &Tensor, Affine(weight, bias): &Affine) -> Result<Tensor> {
        let x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        let spread =
            (x.sqr()?.mean_keepdim(D::Minus1)? + self.config.layer_norm_epsilon)?.sqrt()?;
        Ok(x.broadcast_div(&spread)?.broadcast_mul(weight)?.broadcast_add(bias)?)
    }
}

fn linear(x: &Tensor, Affine(weight, bias): &Affine) -> Result<Tensor> {
    Ok(x.matmul(weight)?.broadcast_add(bias)?)
}
