//! A `VarMap` as a list in the order of its names, since the order of its hash map differs between ranks.

use std::collections::HashMap;
use std::fmt;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::VarMap;
use dist_train::{Model, Parameter, Values};
use distworld::Comm;

use crate::error::{Error, Result};
use crate::storage;

pub(crate) struct Variables {
    varmap: VarMap,
    pub vars: Vec<Var>,
    parameters: Vec<Parameter>,
    is_trained: Vec<bool>,
}

impl Variables {
    /// Gives every rank the weights of rank 0. Collective.
    #[track_caller]
    pub(crate) fn new(world: &Comm, varmap: &VarMap) -> Result<Self> {
        let map = varmap.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut named = Vec::from_iter(map);
        named.sort_by(|a, b| a.0.cmp(&b.0));
        let (mut first_names, mut parameters) = (HashMap::new(), Vec::new());
        for (name, var) in &named {
            let dtype = storage::dtype(var).map_err(|_| {
                Error::invalid(format!("`{name}` is of {:?}, which is not supported", var.dtype()))
            })?;
            let mut parameter = Parameter::new(name, dtype, var.dims());
            let first = *first_names.entry(var.id()).or_insert(name);
            parameter.tied_to = (first != name).then(|| first.clone());
            parameters.push(parameter);
        }
        let vars: Vec<_> = named.into_iter().map(|(_, var)| var).collect();
        let is_trained = vars.iter().map(|var| var.dtype().is_float()).collect();
        let mut variables = Self { varmap: varmap.clone(), vars, parameters, is_trained };
        dist_train::broadcast_weights(world, &mut variables, 0)?;
        Ok(variables)
    }

    /// A variable that has several names is frozen by any of them.
    pub(crate) fn freeze(&mut self, is_frozen: impl Fn(&str) -> bool) {
        let named = self.parameters.iter().zip(&self.vars);
        for (_, frozen) in named.filter(|(parameter, _)| is_frozen(&parameter.name)) {
            let all = self.vars.iter().zip(&mut self.is_trained);
            all.for_each(|(var, is_trained)| *is_trained &= var.id() != frozen.id());
        }
    }

    /// Each variable's gradient. That of tied variables goes to the first.
    pub(crate) fn gradients(&self, mut store: GradStore) -> Result<Vec<Option<Tensor>>> {
        // Variables that came later would each go their own way on every rank.
        let map = self.varmap.data().lock().unwrap_or_else(PoisonError::into_inner);
        let is_known =
            |name: &String| self.parameters.binary_search_by(|it| it.name.cmp(name)).is_ok();
        if map.len() != self.vars.len()
            && let Some(name) = map.keys().filter(|name| !is_known(name)).min()
        {
            let advice = "build the whole model before you make it parallel";
            return Err(Error::invalid(format!("`{name}` is new in the VarMap: {advice}")));
        }
        let all = self.vars.iter().zip(&self.is_trained);
        Ok(all.map(|(var, is_trained)| store.remove(var).filter(|_| *is_trained)).collect())
    }

    /// The same, moved out of their tensors.
    pub(crate) fn values(&self, store: GradStore) -> Result<Vec<Option<Values>>> {
        let gradients = self.gradients(store)?.into_iter();
        gradients.map(|gradient| gradient.map(storage::into_values).transpose()).collect()
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parameters.fmt(f)
    }
}

impl Model for Variables {
    fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    fn access(
        &mut self,
        index: usize,
        work: &mut dyn FnMut(&mut [u8]) -> dist_train::Result<()>,
    ) -> dist_train::Result<()> {
        Ok(storage::with_bytes(&self.vars[index], |bytes| Ok(work(bytes)?))?)
    }
}
