//! Walks a module's parameters, to copy their weights and move their gradients out and back in.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Bool, BoolStore, DType, Int, Tensor, TensorData};
use dist_train::{Error, HostModel, Parameter, Result, Values};
use distworld::Dtype;

/// The types that both have.
pub(crate) const DTYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::Bf16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
    (DType::Bool(BoolStore::Native), Dtype::Bool),
];

pub(crate) fn describe(name: String, dtype: DType, shape: &[usize]) -> Result<Parameter> {
    match DTYPES.iter().find(|(theirs, _)| *theirs == dtype) {
        Some((_, ours)) => Ok(Parameter::new(name, *ours, shape)),
        None => {
            Err(Error::InvalidArgument(format!("`{name}` is of {dtype:?}, which is not supported")))
        }
    }
}

pub(crate) fn framework(error: impl std::fmt::Display) -> Error {
    Error::Framework(error.to_string().into())
}

/// A copy of a module's weights. Each is named by its path, since its id is random in every process.
#[derive(Default)]
pub(crate) struct Weights {
    pub model: HostModel,
    pub ids: Vec<ParamId>,
}

impl Weights {
    pub(crate) fn of(module: &impl Module) -> Result<Self> {
        let mut reader = Reader::default();
        module.visit(&mut reader);
        let (mut weights, mut first_names) = (Self::default(), HashMap::new());
        for (name, id, data) in reader.found {
            let data = data?;
            let first = first_names.entry(id).or_insert_with(|| name.clone());
            let mut parameter = describe(name, data.dtype(), data.shape())?;
            parameter.tied_to = (*first != parameter.name).then(|| first.clone());
            weights.model.push(parameter, data.as_bytes())?;
            weights.ids.push(id);
        }
        Ok(weights)
    }

    /// Sets the weights of the module that these were copied from.
    pub(crate) fn write_to<M: Module>(&self, module: &mut M) {
        let weights = self.model.weights().collect::<Vec<_>>().into_iter();
        *module = module.clone().map(&mut Writer { weights, written: HashMap::new() });
    }
}

#[derive(Default)]
struct Reader {
    path: Vec<String>,
    found: Vec<(String, ParamId, Result<TensorData>)>,
}

impl Reader {
    fn add(&mut self, id: ParamId, data: Result<TensorData, impl std::fmt::Display>) {
        self.found.push((self.path.join("."), id, data.map_err(framework)));
    }
}

impl ModuleVisitor for Reader {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param.id, param.val().try_into_data());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, param.val().try_into_data());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        // Devices store a bool in different ways.
        self.add(param.id, param.val().try_into_data().map(TensorData::convert::<bool>));
    }
}

struct Writer<'a> {
    weights: std::vec::IntoIter<&'a [u8]>,
    /// Tied parameters must remain one tensor, or their gradients would not add up.
    written: HashMap<(ParamId, &'a [u8]), Box<dyn Any>>,
}

impl<'a> Writer<'a> {
    fn next(&mut self) -> &'a [u8] {
        self.weights.next().expect("a module maps the parameters that it visits")
    }
}

impl ModuleMapper for Writer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, bytes) = (param.id, self.next());
        param.map(|old| {
            let new = self.written.entry((id, bytes)).or_insert_with(|| {
                let data = TensorData::from_bytes_vec(bytes.to_vec(), old.shape(), old.dtype());
                let new = Tensor::<D>::from_data(data, (&old.device(), old.dtype()));
                Box::new(new.set_require_grad(old.is_require_grad()))
            });
            new.downcast_ref::<Tensor<D>>().expect("tied parameters have one rank").clone()
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|old| {
            let data = TensorData::from_bytes_vec(self.next().to_vec(), old.shape(), old.dtype());
            Tensor::from_data(data, (&old.device(), old.dtype()))
        })
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param.map(|old| {
            let flags = self.next().iter().map(|byte| *byte != 0).collect();
            Tensor::from_data(TensorData::new(flags, old.shape()), &old.device())
        })
    }
}

/// Moves each parameter's gradient out of `params`, in the order of [`Weights`].
pub(crate) fn take_gradients(
    module: &impl Module,
    params: GradientsParams,
) -> Result<Vec<Option<Values>>> {
    let mut taker = Taker { params, taken: Vec::new() };
    module.visit(&mut taker);
    if !taker.params.is_empty() {
        return Err(Error::InvalidArgument("some of the gradients are of another model".into()));
    }
    taker.taken.into_iter().map(|data| data.map(|data| into_values(data?)).transpose()).collect()
}

fn into_values(data: TensorData) -> Result<Values> {
    let values = match data.dtype() {
        DType::F16 => data.try_into_vec().map(Values::F16),
        DType::BF16 => data.try_into_vec().map(Values::Bf16),
        DType::F64 => data.try_into_vec().map(Values::F64),
        _ => data.try_into_vec().map(Values::F32),
    };
    values.map_err(framework)
}

struct Taker {
    params: GradientsParams,
    taken: Vec<Option<Result<TensorData>>>,
}

impl ModuleVisitor for Taker {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let gradient = self.params.remove::<D>(param.id);
        self.taken.push(gradient.map(|gradient| gradient.try_into_data().map_err(framework)));
    }

    fn visit_int<const D: usize>(&mut self, _: &Param<Tensor<D, Int>>) {
        self.taken.push(None);
    }

    fn visit_bool<const D: usize>(&mut self, _: &Param<Tensor<D, Bool>>) {
        self.taken.push(None);
    }
}

/// The reverse of [`take_gradients`].
pub(crate) fn give_gradients(
    module: &impl Module,
    all: Vec<Option<Values>>,
) -> Result<GradientsParams> {
    let mut giver = Giver { all: all.into_iter(), params: GradientsParams::new(), fits: true };
    module.visit(&mut giver);
    if !giver.fits || giver.all.len() > 0 {
        return Err(Error::InvalidArgument("this is not the model that was made parallel".into()));
    }
    Ok(giver.params)
}

struct Giver {
    all: std::vec::IntoIter<Option<Values>>,
    params: GradientsParams,
    fits: bool,
}

impl Giver {
    fn next(&mut self) -> Option<Values> {
        self.fits &= self.all.len() > 0;
        self.all.next().flatten()
    }
}

impl ModuleVisitor for Giver {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (Some(values), weight) = (self.next(), param.val()) else { return };
        let (shape, dtype) = (weight.shape(), weight.dtype());
        let fits = values.as_ref().len() == shape.num_elements() * dtype.size();
        let data = match values {
            Values::F16(all) if fits => TensorData::new(all, shape),
            Values::Bf16(all) if fits => TensorData::new(all, shape),
            Values::F32(all) if fits => TensorData::new(all, shape),
            Values::F64(all) if fits => TensorData::new(all, shape),
            _ => return self.fits = false,
        };
        self.params
            .register(param.id, Tensor::<D>::from_data(data, (&weight.device().inner(), dtype)));
    }

    fn visit_int<const D: usize>(&mut self, _: &Param<Tensor<D, Int>>) {
        self.next();
    }

    fn visit_bool<const D: usize>(&mut self, _: &Param<Tensor<D, Bool>>) {
        self.next();
    }
}
