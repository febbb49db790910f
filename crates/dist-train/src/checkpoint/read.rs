//! Reads any part of a tensor, whichever files its pieces are in.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;

use super::fault::Fault;
use super::manifest::{self, Listed};
use super::write::{DTYPES, Place};
use crate::error::{Error, Result, require};
use crate::model::{Model, Parameter, access, difference};

/// The limit that safetensors sets.
const LONGEST_HEADER: u64 = 100_000_000;

/// The tensors of a checkpoint's [`State`](super::State).
#[derive(Debug)]
pub struct Saved {
    manifest: PathBuf,
    files: Vec<PathBuf>,
    /// Each tensor with its pieces, which are in order and cover it.
    tensors: BTreeMap<String, (Parameter, Vec<StoredPiece>)>,
}

#[derive(Debug)]
struct StoredPiece {
    /// Which bytes of the tensor it has.
    bytes: Range<usize>,
    file: usize,
    offset: u64,
}

impl Saved {
    /// Reads the headers of `files`.
    pub(super) fn open(folder: &Path, files: &[Listed]) -> Result<Self, Fault> {
        let manifest = folder.join(manifest::NAME);
        let mut saved = Self { manifest, files: Vec::new(), tensors: BTreeMap::new() };
        files.iter().try_for_each(|file| saved.add_file(folder, file))?;
        for (tensor, pieces) in saved.tensors.values_mut() {
            pieces.sort_by_key(|piece| piece.bytes.start);
            let follow = |end, it: &StoredPiece| (it.bytes.start == end).then_some(it.bytes.end);
            if pieces.iter().try_fold(0, follow) != Some(tensor.bytes()) {
                let reason = format!("the pieces of `{}` do not cover it once", tensor.name);
                return Err(Fault::new(&saved.files[pieces[0].file], reason));
            }
        }
        Ok(saved)
    }

    fn add_file(&mut self, folder: &Path, listed: &Listed) -> Result<(), Fault> {
        let (path, mut file) = (&folder.join(&listed.name), listed.open(folder)?);
        let (mut len, mut header) = ([0; 8], Vec::new());
        file.read_exact(&mut len).map_err(Fault::cannot("read", path))?;
        let len = u64::from_le_bytes(len).min(LONGEST_HEADER);
        file.take(len).read_to_end(&mut header).map_err(Fault::cannot("read", path))?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(Fault::cannot("parse", path))?;
        if (8 + len).checked_add(header.data_len() as u64) != Some(listed.bytes) {
            return Err(Fault::new(path, "its header does not fit its length"));
        }
        for (name, info) in header.tensors() {
            let refuse = |what: &str| Fault::new(path, format!("its `{name}` {what}"));
            let dtype = DTYPES.iter().find(|(_, stored)| *stored == info.dtype);
            let dtype = dtype.ok_or_else(|| refuse("has an unknown type"))?.0;
            let Place { shape, start } =
                match header.metadata().as_ref().and_then(|it| it.get(&name)) {
                    Some(place) => {
                        serde_json::from_str(place).map_err(Fault::cannot("parse", path))?
                    }
                    None => Place { shape: info.shape.clone(), start: 0 },
                };
            let (whole, (from, to)) = (Parameter::new(&name, dtype, shape), info.data_offsets);
            let (tensor, pieces) =
                self.tensors.entry(name.clone()).or_insert((whole.clone(), vec![]));
            if *tensor != whole {
                return Err(refuse("has another type or shape in another file"));
            }
            let start = start.saturating_mul(dtype.size());
            let (bytes, offset) = (start..start.saturating_add(to - from), 8 + len + from as u64);
            pieces.push(StoredPiece { bytes, file: self.files.len(), offset });
        }
        self.files.push(path.clone());
        Ok(())
    }

    /// All of them, by name.
    pub fn tensors(&self) -> impl Iterator<Item = &Parameter> {
        self.tensors.values().map(|(tensor, _)| tensor)
    }

    /// The one with this name.
    pub fn tensor(&self, name: &str) -> Option<&Parameter> {
        self.tensors.get(name).map(|(tensor, _)| tensor)
    }

    /// Fills `into` with the elements of `tensor` from number `start` on.
    ///
    /// # Errors
    /// Unless there is a tensor of that name, type and shape, with as many elements.
    pub fn read(&self, tensor: &Parameter, start: usize, into: &mut [u8]) -> Result<()> {
        let (name, layout) = (&tensor.name, tensor.layout());
        let Some((_, pieces)) = self.tensors.get(name).filter(|it| it.0.layout() == layout) else {
            return Err(self.refuse(format!("it has no `{name}` that is {layout}")));
        };
        let start = start.saturating_mul(tensor.dtype.size());
        let end = start.saturating_add(into.len());
        require!(end <= tensor.bytes(), "`{name}` is {layout}, and has no bytes {start}..{end}");
        for StoredPiece { bytes, file, offset } in pieces {
            let (from, to, path) = (start.max(bytes.start), end.min(bytes.end), &self.files[*file]);
            if from < to {
                let (into, at) = (&mut into[from - start..to - start], (from - bytes.start) as u64);
                let read = manifest::open(path).and_then(|file| {
                    file.read_exact_at(into, offset + at).map_err(Fault::cannot("read", path))
                });
                read.map_err(|fault| fault.found_by(0))?;
            }
        }
        Ok(())
    }

    /// The error by which a [`restore`](super::State::restore) says that this state is not its own.
    pub fn refuse(&self, reason: impl std::fmt::Display) -> Error {
        // The ranks agree on the fault afterwards, which puts the right rank in.
        Fault::new(&self.manifest, format!("it is of another optimizer: {reason}")).found_by(0)
    }

    /// Checks that these are the weights of a model with those parameters.
    pub(super) fn check_holds(&self, parameters: &[Parameter]) -> Result<(), Fault> {
        let entry = |tensor: &Parameter| (tensor.name.clone(), tensor.layout());
        let mut wanted = Vec::from_iter(parameters.iter().map(entry));
        wanted.sort();
        let Some([name, here, wanted]) = difference(&self.tensors().map(entry).collect(), &wanted)
        else {
            return Ok(());
        };
        let file = self.tensors.get(&name).map_or(&self.manifest, |it| &self.files[it.1[0].file]);
        let reason = format!("it is of another model: `{name}` is {here} there, but {wanted} here");
        Err(Fault::new(file, reason))
    }

    pub(super) fn read_into(&self, model: &mut dyn Model) -> Result<()> {
        for (index, parameter) in model.parameters().to_vec().iter().enumerate() {
            access(model, index, |bytes| self.read(parameter, 0, bytes))?;
        }
        Ok(())
    }
}
