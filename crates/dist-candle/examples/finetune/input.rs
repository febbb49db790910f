//! Finds the model's files, and turns a text into tokens.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use hf_hub::{HFClientSync, split_id};
use tokenizers::Tokenizer;

pub struct Files {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

impl Files {
    /// `model` is a folder, or a name on Hugging Face, whose files are kept in its cache.
    pub fn find(model: &str, may_download: bool) -> Result<Self> {
        let find = |name: &str| -> Result<PathBuf> {
            if Path::new(model).is_dir() {
                return Ok(Path::new(model).join(name).canonicalize()?);
            }
            ensure!(!model.starts_with(['.', '/']), "there is no such folder");
            let (owner, repository) = split_id(model);
            let repository = HFClientSync::new()?.model(owner, repository);
            Ok(repository.download_file().filename(name).local_files_only(!may_download).send()?)
        };
        let find = |name| find(name).with_context(|| format!("cannot get {name} of {model}"));
        Ok(Self {
            config: find("config.json")?,
            tokenizer: find("tokenizer.json")?,
            weights: find("model.safetensors")?,
        })
    }
}

/// The tokens of a UTF-8 file, or of the built-in text.
pub fn tokens(file: Option<&Path>, tokenizer: &Path) -> Result<Vec<u32>> {
    let text = match file {
        Some(file) => std::fs::read_to_string(file)
            .with_context(|| format!("cannot read {} as UTF-8 text", file.display()))?,
        None => include_str!("text.txt").to_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut tokenizer = Tokenizer::from_file(tokenizer)
        .map_err(Error::msg)
        .with_context(|| format!("{} is no tokenizer", tokenizer.display()))?;
    // A tokenizer's file may ask to cut every text to the length of one passage.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
    Ok(tokenizer.encode_fast(text, false).map_err(Error::msg)?.get_ids().to_vec())
}
