//! Tensor-parallel text generation with a GPT-2 model from huggingface.co.
//!
//! ```text
//! cargo run --release -- -n 4                              starts its own ranks
//! torchrun --nproc-per-node 4 --no-python target/release/generate
//! ```
//!
//! Rank 0 reads prompts, one a line, and prints each with its likeliest continuation.
//! The other ranks sleep in a broadcast until it has one.

mod files;
mod model;

use std::io::{IsTerminal, Write, stdin, stdout};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use distworld::{Comm, Config};
use tokenizers::Tokenizer;

use crate::files::Files;
use crate::model::Gpt2;

/// Continues each line of its input, with the model's weights divided among several ranks.
#[derive(Parser)]
struct Args {
    /// A GPT-2 model's name on huggingface.co, or its folder
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// How many ranks to start [default: the launcher's, or 2]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// The most tokens to add to a prompt
    #[arg(long, default_value_t = 32)]
    tokens: usize,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let config = Config::new().default_ranks(2).ranks(args.ranks);
    distworld::launch(config, |world| {
        let files = Files::fetch(&world, &args.model)?;
        let model = Gpt2::load(&world, &files)?;
        if world.rank() == 0 {
            let tokenizer = Tokenizer::from_file(&files.tokenizer).map_err(anyhow::Error::msg)?;
            lead(&world, &model, &tokenizer, args.tokens)
        } else {
            follow(&world, &model, args.tokens)
        }
    })
}

fn lead(world: &Comm, model: &Gpt2, tokenizer: &Tokenizer, most: usize) -> Result<()> {
    eprintln!("{} rank(s), each with about {} weights", world.size(), model.weights_held());
    if stdin().is_terminal() {
        eprintln!("type a prompt on each line, and Ctrl-D to end");
    }
    for line in stdin().lines() {
        let line = line?;
        let prompt = line.trim_start_matches('\u{feff}').trim_end();
        let prompt = tokenizer.encode(prompt, false).map_err(anyhow::Error::msg)?;
        match prompt.len() {
            0 => continue,
            len if len >= model.context() => {
                eprintln!("skipped a prompt of {len} tokens: the limit is {}", model.context() - 1);
                continue;
            }
            _ => {}
        }
        let tokens = model.complete(share(world, prompt.get_ids())?, most)?;
        writeln!(stdout(), "{}", tokenizer.decode(&tokens, true).map_err(anyhow::Error::msg)?)?;
    }
    share(world, &[]).map(drop)
}

fn follow(world: &Comm, model: &Gpt2, most: usize) -> Result<()> {
    loop {
        let prompt = share(world, &[])?;
        if prompt.is_empty() {
            return Ok(());
        }
        model.complete(prompt, most)?;
    }
}

/// Gives every rank the prompt of rank 0. An empty one ends the job.
fn share(world: &Comm, prompt: &[u32]) -> Result<Vec<u32>> {
    let mut prompt = prompt.to_vec();
    world.broadcast_vec(&mut prompt, 0)?;
    Ok(prompt)
}
