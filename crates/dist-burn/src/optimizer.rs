//! An optimizer's record as a checkpoint's tensors.
//!
//! burn names each entry `ID.FIELD`, by a parameter's id. Ids differ between processes, so a checkpoint has
//! `optimizer/PATH/FIELD`. A number is a tensor with no axis. Every rank has the whole state, and writes a
//! share of the tensors.

use std::collections::{BTreeMap, HashMap};

use burn::optim::OptimizerRecord;
use burn::tensor::{DType, Device};
use burn_pack::{Reader, Scalar, Writer};
use dist_train::checkpoint::{Piece, Saved, State};
use dist_train::{Model, Parameter, Result};
use distworld::{Communicator, Dtype};

use crate::module::{DTYPES, Weights, describe, framework};

const PREFIX: &str = "optimizer/";
/// The record of a `Learner`'s scheduler, in burn's own format.
const SCHEDULER: &str = "scheduler";

/// What this rank saves.
pub(crate) struct Share(Vec<(Parameter, Vec<u8>)>);

impl Share {
    pub(crate) fn new(
        world: &Communicator,
        weights: &Weights,
        record: OptimizerRecord,
        scheduler: Option<Vec<u8>>,
    ) -> Result<Self> {
        // In reverse, so that tied parameters go by their first name.
        let named = weights.ids.iter().zip(weights.model.parameters()).rev();
        let paths: HashMap<_, _> = named.map(|(id, it)| (id.val().to_string(), &it.name)).collect();
        let rename = |name: &str| {
            let found = name.split_once('.').and_then(|(id, field)| Some((paths.get(id)?, field)));
            let (path, field) =
                found.ok_or_else(|| framework("the optimizer has state of another model"))?;
            Result::<_>::Ok(format!("{PREFIX}{path}/{field}"))
        };
        let reader =
            Reader::from_bytes(record.into_bytes().map_err(framework)?).map_err(framework)?;
        let mut all = BTreeMap::new();
        let mut add = |tensor: Parameter, bytes| all.insert(tensor.name.clone(), (tensor, bytes));
        for (name, scalar) in reader.scalars() {
            let (dtype, bytes) = match *scalar {
                Scalar::Int(value) => (Dtype::I64, value.to_le_bytes().to_vec()),
                Scalar::UInt(value) => (Dtype::U64, value.to_le_bytes().to_vec()),
                Scalar::Float(value) => (Dtype::F64, value.to_le_bytes().to_vec()),
                Scalar::Bool(value) => (Dtype::Bool, vec![value.into()]),
            };
            add(Parameter::new(rename(name)?, dtype, []), bytes);
        }
        for tensor in reader.into_tensors().map_err(framework)? {
            let (name, dtype, shape, _, bytes) = tensor.into_parts().map_err(framework)?;
            add(describe(rename(&name)?, dtype, &shape)?, bytes.to_vec());
        }
        scheduler.map(|bytes| add(Parameter::new(SCHEDULER, Dtype::U8, [bytes.len()]), bytes));
        Ok(Self(all.into_values().skip(world.rank()).step_by(world.size()).collect()))
    }
}

impl State for Share {
    fn pieces(&self) -> Vec<Piece<'_>> {
        self.0.iter().map(|(tensor, bytes)| Piece::new(tensor.clone(), 0, bytes)).collect()
    }

    fn restore(&mut self, _: &Saved) -> Result<()> {
        unreachable!("it is only saved")
    }
}

/// Hands what it loads to `install`, which returns how many of the record's tensors the optimizer kept.
pub(crate) struct Loader<F> {
    ids: HashMap<String, u64>,
    install: F,
}

impl<F: FnMut(OptimizerRecord, Option<Vec<u8>>) -> Result<usize>> Loader<F> {
    pub(crate) fn new(weights: &Weights, install: F) -> Self {
        let named = weights.model.parameters().iter().zip(&weights.ids);
        Self { ids: named.map(|(it, id)| (it.name.clone(), id.val())).collect(), install }
    }
}

impl<F: FnMut(OptimizerRecord, Option<Vec<u8>>) -> Result<usize>> State for Loader<F> {
    fn pieces(&self) -> Vec<Piece<'_>> {
        unreachable!("it is only loaded")
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        let (mut tensors, mut scalars, mut paths, mut scheduler) = (vec![], vec![], vec![], None);
        let default_float = DType::from(Device::default().settings().float_dtype);
        for tensor in saved.tensors() {
            let mut bytes = vec![0; tensor.count() * tensor.dtype.size()];
            saved.read(tensor, 0, &mut bytes)?;
            if tensor.name == SCHEDULER {
                scheduler = Some(bytes);
                continue;
            }
            let unknown = || saved.refuse(format!("burn has no use for its `{}`", tensor.name));
            let parts = tensor.name.strip_prefix(PREFIX).and_then(|rest| rest.rsplit_once('/'));
            let (path, field) = parts.ok_or_else(unknown)?;
            let id = *self.ids.get(path).ok_or_else(unknown)?;
            let (name, word) =
                (format!("{id}.{field}"), <[u8; 8]>::try_from(&bytes[..]).unwrap_or_default());
            paths.push((id.to_string(), path));
            match (&tensor.shape[..], tensor.dtype) {
                ([], Dtype::I64) => scalars.push((name, Scalar::Int(i64::from_le_bytes(word)))),
                ([], Dtype::U64) => scalars.push((name, Scalar::UInt(u64::from_le_bytes(word)))),
                ([], Dtype::F64) => scalars.push((name, Scalar::Float(f64::from_le_bytes(word)))),
                ([], Dtype::Bool) => scalars.push((name, Scalar::Bool(bytes != [0]))),
                (shape, dtype) => {
                    let dtype = DTYPES.iter().find(|it| it.1 == dtype).ok_or_else(unknown)?.0;
                    if dtype.is_float() && dtype != default_float {
                        return Err(framework(format!(
                            "`{}` is of {dtype:?}, but burn would load it as {default_float:?}; \
                             `configure` the default device with that type before making a tensor",
                            tensor.name
                        )));
                    }
                    let bytes = burn::tensor::Bytes::from_bytes_vec(bytes);
                    tensors.push(burn_pack::Tensor::new(
                        name,
                        dtype,
                        shape.to_vec(),
                        Some(id),
                        bytes,
                    ));
                }
            }
        }
        let count = tensors.len();
        let writer =
            scalars.iter().fold(Writer::new(tensors), |all, (name, it)| all.with_scalar(name, *it));
        let writer = paths.iter().fold(writer, |all, (id, path)| all.with_metadata(id, path));
        let record = OptimizerRecord::from_bytes(writer.into_bytes().map_err(framework)?);
        // burn drops without a word what another kind of optimizer saved.
        match (self.install)(record.map_err(framework)?, scheduler)? {
            kept if kept == count => Ok(()),
            kept => Err(saved.refuse(format!("this one takes {kept} of its {count} tensors"))),
        }
    }
}
