//! GPT-2, written for one process. It has no dropout, so a batch always gives the same gradients.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap, loss, ops};

#[derive(serde::Deserialize)]
pub struct Config {
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
    pub n_positions: usize,
    pub vocab_size: usize,
    layer_norm_epsilon: f32,
}

pub struct Gpt2 {
    pub config: Config,
    /// The tokens' embeddings, which also score the next token.
    tokens: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    last_norm: Affine,
}

struct Block {
    attention_norm: Affine,
    attention_in: Affine,
    attention_out: Affine,
    hidden_norm: Affine,
    hidden_in: Affine,
    hidden_out: Affine,
}

/// A layer's `weight` and `bias`.
struct Affine(Tensor, Tensor);

impl Gpt2 {
    /// Puts the variables in `varmap`, under the names that transformers gives them.
    pub fn new(config: &Path, varmap: &VarMap) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice::<Config>(&std::fs::read(config)?)?);
        let config = read().with_context(|| format!("{} describes no GPT-2", config.display()))?;
        let width = config.n_embd;
        ensure!(width.checked_rem(config.n_head) == Some(0), "the heads do not divide the width");
        let root = VarBuilder::from_varmap(varmap, DType::F32, &Device::Cpu).pp("transformer");
        let affine = |layer: VarBuilder, shape: &[usize]| {
            anyhow::Ok(Affine(
                layer.get(shape, "weight")?,
                layer.get(shape[shape.len() - 1], "bias")?,
            ))
        };
        let block = |index| {
            let block = root.pp("h").pp(index);
            anyhow::Ok(Block {
                attention_norm: affine(block.pp("ln_1"), &[width])?,
                attention_in: affine(block.pp("attn.c_attn"), &[width, 3 * width])?,
                attention_out: affine(block.pp("attn.c_proj"), &[width, width])?,
                hidden_norm: affine(block.pp("ln_2"), &[width])?,
                hidden_in: affine(block.pp("mlp.c_fc"), &[width, 4 * width])?,
                hidden_out: affine(block.pp("mlp.c_proj"), &[4 * width, width])?,
            })
        };
        Ok(Self {
            tokens: root.get((config.vocab_size, width), "wte.weight")?,
            positions: root.get((config.n_positions, width), "wpe.weight")?,
            blocks: (0..config.n_layer).map(block).collect::<Result<_>>()?,
            last_norm: affine(root.pp("ln_f"), &[width])?,
            config,
        })
    }

    /// The mean loss of guessing each token of `texts`, which has one in each row, from those before it.
    pub fn loss(&self, texts: &Tensor) -> Result<Tensor> {
        let (rows, len) = (texts.dim(0)?, texts.dim(1)? - 1);
        let (seen, next) = (texts.narrow(1, 0, len)?.flatten_all()?, texts.narrow(1, 1, len)?);
        let positions = self.positions.narrow(0, 0, len)?.repeat((rows, 1))?;
        let mut x = (self.tokens.index_select(&seen, 0)? + positions)?;
        for block in &self.blocks {
            let heads = linear(&self.norm(&x, &block.attention_norm)?, &block.attention_in)?;
            x = (x + linear(&self.attend(&heads, rows, len)?, &block.attention_out)?)?;
            let hidden = linear(&self.norm(&x, &block.hidden_norm)?, &block.hidden_in)?.gelu()?;
            x = (x + linear(&hidden, &block.hidden_out)?)?;
        }
        // This way round, the backward pass does not transpose the large matrix.
        let scores =
            self.tokens.matmul(&self.norm(&x, &self.last_norm)?.t()?)?.t()?.contiguous()?;
        Ok(loss::cross_entropy(&scores, &next.flatten_all()?)?)
    }

    /// `heads` has the queries, keys and values of one token in each row.
    fn attend(&self, heads: &Tensor, rows: usize, len: usize) -> Result<Tensor> {
        let width = self.config.n_embd / self.config.n_head;
        let heads = heads.reshape((rows, len, 3, (), width))?.permute((2, 0, 3, 1, 4))?;
        let [queries, keys, values] = [0, 1, 2].map(|at| heads.get(at)?.contiguous());
        // The logarithm is minus infinity above the diagonal, so no token sees a later one.
        let mask = Tensor::tril2(len, DType::F32, &Device::Cpu)?.log()?;
        let scores =
            (queries?.matmul(&keys?.t()?)? / (width as f64).sqrt())?.broadcast_add(&mask)?;
        let found = ops::softmax(&scores, D::Minus1)?.matmul(&values?)?;
        Ok(found.transpose(1, 2)?.reshape((rows * len, ()))?)
    }

    /// candle's faster layer norm lets no gradient through.
    fn norm(&self, x: &Tensor, Affine(weight, bias): &Affine) -> Result<Tensor> {
        Ok(ops::layer_norm_slow(x, weight, bias, self.config.layer_norm_epsilon)?)
    }
}

fn linear(x: &Tensor, Affine(weight, bias): &Affine) -> Result<Tensor> {
    Ok(x.matmul(weight)?.broadcast_add(bias)?)
}

/// Sets the variables to the weights in a safetensors file.
pub fn load(varmap: &VarMap, path: &Path) -> Result<()> {
    let tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
    for (name, var) in varmap.data().lock().expect("nothing has panicked").iter() {
        let tensor = tensors.get(name).or(tensors.get(name.trim_start_matches("transformer.")));
        let tensor = tensor.with_context(|| format!("it has no `{name}`"))?;
        var.set(&tensor.to_dtype(DType::F32)?).with_context(|| format!("cannot set `{name}`"))?;
    }
    Ok(())
}
