//! The file that says which others make up the checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::fault::Fault;

pub(super) const NAME: &str = "checkpoint.json";
const FORMAT: &str = "distworld checkpoint";
/// A change to these types, or to what the files hold, needs a new version and a reader of the old one.
const VERSION: u64 = 1;
/// Enough for the files of over 100,000 ranks.
const LONGEST: u64 = 64 << 20;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    format: String,
    version: u64,
    /// The hash of `contents` as compact JSON, so that it does not depend on spaces and line ends.
    pub blake3: String,
    /// `None` from the start of the first save until its end. Without that, what a killed first save
    /// leaves could not be told from a checkpoint that has lost its manifest.
    pub contents: Option<Contents>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Contents {
    pub step: u64,
    pub epoch: u64,
    pub position: u64,
    pub labels: BTreeMap<String, String>,
    pub weights: Vec<Listed>,
    pub state: Vec<Listed>,
}

/// A safetensors file in the folder.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listed {
    pub name: String,
    pub bytes: u64,
    pub blake3: String,
}

impl Manifest {
    pub(super) fn new(contents: Option<Contents>) -> Self {
        let text = serde_json::to_vec(&contents).expect("its keys are strings");
        let blake3 = blake3::hash(&text).to_string();
        Self { format: FORMAT.into(), version: VERSION, blake3, contents }
    }

    pub(super) fn read(path: &Path) -> Result<Self, Fault> {
        /// What every version has.
        #[derive(Deserialize)]
        struct Heading {
            format: String,
            version: u64,
        }
        let mut text = String::new();
        let read = open(path)?.take(LONGEST).read_to_string(&mut text);
        read.map_err(Fault::cannot("read", path))?;
        let text = text.trim_start_matches('\u{feff}');
        let refuse = |reason: &dyn std::fmt::Display| {
            Fault::new(path, format!("it is damaged, or no manifest of a {FORMAT}: {reason}"))
        };
        let Heading { format, version } = serde_json::from_str(text).map_err(|it| refuse(&it))?;
        if format != FORMAT {
            return Err(refuse(&format!("its format is {format:?}")));
        }
        if version != VERSION {
            let reason = format!("it has version {version}, and this release reads only {VERSION}");
            return Err(Fault::new(path, reason));
        }
        let Self { blake3, contents, .. } = serde_json::from_str(text).map_err(|it| refuse(&it))?;
        let manifest = Self::new(contents);
        if manifest.blake3 != blake3 {
            return Err(Fault::new(path, "it has been altered, and no longer matches its hash"));
        }
        if let Some(file) = manifest.files().find(|file| file.name.contains('/')) {
            return Err(refuse(&format!("{:?} is not in its folder", file.name)));
        }
        Ok(manifest)
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &Listed> {
        self.contents.iter().flat_map(Contents::files)
    }
}

impl Contents {
    pub(super) fn files(&self) -> impl Iterator<Item = &Listed> {
        self.weights.iter().chain(&self.state)
    }
}

impl Listed {
    /// Opens it, if it has the listed length.
    pub(super) fn open(&self, folder: &Path) -> Result<File, Fault> {
        let path = &folder.join(&self.name);
        let file = open(path)?;
        let (found, listed) =
            (file.metadata().map_err(Fault::cannot("read", path))?.len(), self.bytes);
        if found != listed {
            let what = if found < listed { "is truncated" } else { "has been altered" };
            return Err(Fault::new(path, format!("it {what}: it has {found} bytes, not {listed}")));
        }
        Ok(file)
    }

    pub(super) fn verify(&self, folder: &Path) -> Result<(), Fault> {
        let (path, mut hasher) = (&folder.join(&self.name), blake3::Hasher::new());
        hasher.update_reader(self.open(folder)?).map_err(Fault::cannot("read", path))?;
        if hasher.finalize().to_string() != self.blake3 {
            return Err(Fault::new(path, format!("it has been altered: {NAME} has another hash")));
        }
        Ok(())
    }
}

/// Opens only a plain file, since opening a named pipe would wait.
pub(super) fn open(path: &Path) -> Result<File, Fault> {
    let missing = |cause| {
        let advice = "A checkpoint needs all its files, in a folder that every rank can reach";
        Fault::new(path, format!("cannot open it: {cause}. {advice}"))
    };
    if !path.metadata().map_err(missing)?.is_file() {
        return Err(Fault::new(path, "it is no plain file"));
    }
    File::open(path).map_err(Fault::cannot("open", path))
}
