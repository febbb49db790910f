//! Finds a model's files in a folder, or downloads them once to `~/.cache/distworld-generate`.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use distworld::Comm;
use ureq::tls::{RootCerts, TlsConfig};

pub struct Files {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

impl Files {
    /// One rank on each host downloads what is missing, and the others then find it there.
    pub fn fetch(world: &Comm, model: &str) -> Result<Files> {
        if world.local_rank() == 0 {
            Files::find(model)?;
        }
        world.barrier()?;
        Files::find(model)
    }

    fn find(model: &str) -> Result<Files> {
        let find = |name: &str| -> Result<PathBuf> {
            if Path::new(model).is_dir() {
                return Ok(Path::new(model).join(name).canonicalize()?);
            }
            download(model, name)
        };
        let find = |name| find(name).with_context(|| format!("cannot get {name} of {model}"));
        Ok(Files {
            config: find("config.json")?,
            tokenizer: find("tokenizer.json")?,
            weights: find("model.safetensors")?,
        })
    }
}

fn download(model: &str, name: &str) -> Result<PathBuf> {
    let is_name = Path::new(model).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_name, "there is no such folder");
    let home = env::home_dir().context("there is no home folder")?;
    let folder = home.join(".cache/distworld-generate").join(model);
    let path = folder.join(name);
    if path.exists() {
        return Ok(path);
    }
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let url = format!("{hub}/{model}/resolve/main/{name}");
    eprintln!("downloading {url}");
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, and these files are public")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let request = ureq::get(&url)
        .config()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_global(Some(Duration::from_secs(3600)));
    let mut body = request.build().call()?.into_body().into_reader();
    fs::create_dir_all(&folder)?;
    // Only a whole file gets the name.
    let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
    io::copy(&mut body, &mut partial)?;
    partial.persist(&path)?;
    Ok(path)
}
