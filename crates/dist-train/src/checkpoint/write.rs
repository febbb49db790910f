//! Writes one rank's safetensors files, a tensor at a time.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use dist_comm::{Communicator, Dtype};
use safetensors::tensor::{Dtype as Stored, Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use super::Piece;
use super::fault::Fault;
use super::manifest::Listed;
use crate::model::{Model, Parameter, access};

/// The types that both have.
pub(super) const DTYPES: [(Dtype, Stored); 14] = [
    (Dtype::Bool, Stored::BOOL),
    (Dtype::U8, Stored::U8),
    (Dtype::I8, Stored::I8),
    (Dtype::U16, Stored::U16),
    (Dtype::I16, Stored::I16),
    (Dtype::U32, Stored::U32),
    (Dtype::I32, Stored::I32),
    (Dtype::U64, Stored::U64),
    (Dtype::I64, Stored::I64),
    (Dtype::F16, Stored::F16),
    (Dtype::Bf16, Stored::BF16),
    (Dtype::F32, Stored::F32),
    (Dtype::F64, Stored::F64),
    (Dtype::ComplexF32, Stored::C64),
];

/// Where a piece lies in its whole tensor. It is stored as JSON in the file's metadata, under the
/// tensor's name.
#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub shape: Vec<usize>,
    pub start: usize,
}

/// Writes this rank's share of the weights, each of them whole. `None` if it has none.
pub(super) fn weights(
    folder: &Path,
    name: String,
    model: &mut dyn Model,
    world: &Communicator,
) -> Result<Option<Listed>, Fault> {
    // Each tensor, from the largest down, goes to the rank that has the least so far.
    let parameters = model.parameters().to_vec();
    let (mut own, mut loads) = (Vec::from_iter(0..parameters.len()), vec![0; world.size()]);
    own.sort_by_key(|&index| Reverse(parameters[index].bytes()));
    own.retain(|&index| {
        let rank = (0..loads.len()).min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[rank] += parameters[index].bytes();
        rank == world.rank()
    });
    if own.is_empty() {
        return Ok(None);
    }
    own.sort_by_key(|&index| Reverse(parameters[index].dtype.size()));
    let mut file =
        Writer::create(folder, name, own.iter().map(|&at| parameters[at].clone()), None)?;
    for index in own {
        let write = |bytes: &mut [u8]| file.write(bytes).map_err(|it| it.found_by(world.rank()));
        access(model, index, write).map_err(|error| Fault::of(error, folder))?;
    }
    file.finish().map(Some)
}

/// Writes each piece as a tensor of one axis. `None` if there are none.
pub(super) fn state(
    folder: &Path,
    name: String,
    pieces: &[Piece],
) -> Result<Option<Listed>, Fault> {
    let mut pieces = Vec::from_iter(pieces);
    pieces.retain(|piece| !piece.bytes.is_empty() || piece.tensor.count() == 0);
    if pieces.is_empty() {
        return Ok(None);
    }
    pieces.sort_by_key(|piece| Reverse(piece.tensor.dtype.size()));
    let mut places = HashMap::new();
    for Piece { tensor, start, bytes } in &pieces {
        let place = Place { shape: tensor.shape.clone(), start: *start };
        let place = serde_json::to_string(&place).expect("it has only numbers");
        let is_whole = bytes.len().is_multiple_of(tensor.dtype.size());
        if places.insert(tensor.name.clone(), place).is_some() || !is_whole {
            let reason = format!("`{}` needs one piece, of whole elements", tensor.name);
            return Err(Fault::new(folder.join(name), reason));
        }
    }
    let flat = pieces.iter().map(|Piece { tensor, bytes, .. }| {
        Parameter::new(&tensor.name, tensor.dtype, [bytes.len() / tensor.dtype.size()])
    });
    let mut file = Writer::create(folder, name, flat, Some(places))?;
    pieces.iter().try_for_each(|piece| file.write(piece.bytes))?;
    file.finish().map(Some)
}

/// Unlike the `safetensors` crate's own writer, it needs no more than one tensor's bytes at a time.
struct Writer {
    name: String,
    path: PathBuf,
    file: BufWriter<File>,
    hasher: blake3::Hasher,
}

impl Writer {
    /// Writes the header. With the widest types first, each of the `tensors` is aligned in the file.
    fn create(
        folder: &Path,
        name: String,
        tensors: impl Iterator<Item = Parameter>,
        metadata: Option<HashMap<String, String>>,
    ) -> Result<Self, Fault> {
        let (path, mut infos, mut end) = (folder.join(&name), Vec::new(), 0);
        for tensor in tensors {
            let Some(&(_, dtype)) = DTYPES.iter().find(|(ours, _)| *ours == tensor.dtype) else {
                let reason =
                    format!("safetensors cannot hold `{}`, a {}", tensor.name, tensor.dtype);
                return Err(Fault::new(path, reason));
            };
            let data_offsets = (end, end + tensor.bytes());
            infos.push((tensor.name, TensorInfo { dtype, shape: tensor.shape, data_offsets }));
            end = data_offsets.1;
        }
        let header = Metadata::new(metadata, infos).map_err(Fault::cannot("describe", &path))?;
        let mut header = serde_json::to_vec(&header).map_err(Fault::cannot("describe", &path))?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let file = File::create_new(&path).map_err(|cause| {
            let advice = "The folder must be one that every rank can write to";
            Fault::new(&path, format!("cannot create it: {cause}. {advice}"))
        })?;
        let mut writer =
            Self { name, path, file: BufWriter::new(file), hasher: Default::default() };
        writer.write(&(header.len() as u64).to_le_bytes())?;
        writer.write(&header)?;
        Ok(writer)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(Fault::cannot("write", &self.path))
    }

    fn finish(mut self) -> Result<Listed, Fault> {
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        synced.map_err(Fault::cannot("write", &self.path))?;
        let (bytes, blake3) = (self.hasher.count(), self.hasher.finalize().to_string());
        Ok(Listed { name: self.name, bytes, blake3 })
    }
}
