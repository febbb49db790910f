//! The driver: as much of it as cudarc and the tests use.

mod exports;
pub mod memory;
pub mod stream;

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use crate::violation;

thread_local! {
    /// A context is its GPU's index plus one.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub fn context() -> usize {
    match CURRENT.get() {
        0 => violation("no context is current on this thread"),
        context => context,
    }
}

/// The one GPU to which `STAND_IN_ONLY_GPU` confines this process, as Slurm's cgroups do.
pub fn only_gpu() -> Option<usize> {
    std::env::var("STAND_IN_ONLY_GPU").ok().map(|index| index.parse().unwrap())
}

/// The host's number for the GPU that this process knows by `index`.
pub fn physical_gpu(index: usize) -> usize {
    only_gpu().unwrap_or(index)
}

/// Objects by handle. No handle is given out twice, so a use after the end is always caught.
pub struct Handles<T> {
    kind: &'static str,
    objects: Mutex<Vec<Option<Arc<T>>>>,
}

impl<T> Handles<T> {
    /// Lower handles name the default streams.
    const FIRST: usize = 16;

    pub const fn new(kind: &'static str) -> Self {
        Self { kind, objects: Mutex::new(Vec::new()) }
    }

    pub fn add(&self, object: T) -> usize {
        let mut objects = self.objects.lock().unwrap();
        objects.push(Some(Arc::new(object)));
        Self::FIRST + objects.len() - 1
    }

    pub fn get(&self, handle: usize) -> Arc<T> {
        self.visit(handle, |slot| slot.clone())
    }

    pub fn remove(&self, handle: usize) -> Arc<T> {
        self.visit(handle, Option::take)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.objects.lock().unwrap().iter().flatten().cloned().collect()
    }

    fn visit(&self, handle: usize, visit: fn(&mut Option<Arc<T>>) -> Option<Arc<T>>) -> Arc<T> {
        let mut objects = self.objects.lock().unwrap();
        let object = objects.get_mut(handle.wrapping_sub(Self::FIRST)).and_then(visit);
        object.unwrap_or_else(|| violation(format!("a freed or unknown {} was used", self.kind)))
    }
}
