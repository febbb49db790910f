//! The weights and the optimizer's state, and how they reach a rank that is behind.

use distworld::{Comm, Result, WorldChange};

use crate::adam::Adam;
use crate::model::{Model, WEIGHTS};

/// All that training changes. Every rank has the same after the same step.
#[derive(Clone)]
pub struct State {
    /// How many steps are complete.
    pub step: u64,
    pub model: Model,
    adam: Adam,
}

impl State {
    pub fn new(seed: u64) -> State {
        State { step: 0, model: Model::new(seed), adam: Adam::new(WEIGHTS) }
    }

    pub fn advance(&mut self, gradient: &[f32], rate: f32) {
        self.adam.step(&mut self.model.weights, gradient, rate);
        self.step += 1;
    }

    /// The most advanced state. It is a copy, since a further death may interrupt the broadcasts.
    pub fn broadcast(&self, world: &Comm, change: &WorldChange) -> Result<State> {
        let mut latest = State { step: change.step, ..self.clone() };
        world.broadcast(&mut latest.model.weights, change.source)?;
        world.broadcast(&mut latest.adam.moments, change.source)?;
        world.broadcast(&mut latest.adam.decayed, change.source)?;
        Ok(latest)
    }
}
