//! One of PyTorch's stores, as one of distworld's.

use std::time::{Duration, Instant};

use distworld::rendezvous::{Error, Result, Store};
use pyo3::prelude::*;

use crate::call::SIGNAL_PERIOD;

/// Its calls are made without the GIL, and take it.
pub struct TorchStore {
    store: Py<PyAny>,
    /// What made a call fail, which may be a `KeyboardInterrupt`. Every later call fails too.
    exception: Option<PyErr>,
}

impl TorchStore {
    pub fn new(store: Bound<'_, PyAny>) -> Self {
        Self { store: store.unbind(), exception: None }
    }

    pub fn into_exception(self) -> Option<PyErr> {
        self.exception
    }

    fn call<T>(&mut self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        let result = match self.exception.take() {
            Some(earlier) => Err(earlier),
            None => {
                Python::attach(|py| py.check_signals().and_then(|()| call(self.store.bind(py))))
            }
        };
        result.map_err(|exception| {
            self.exception = Some(exception);
            Error::Protocol("PyTorch's store raised an exception".to_owned())
        })
    }

    fn has_all(&mut self, keys: &[String]) -> Result<bool> {
        self.call(|store| store.call_method1("check", (keys,))?.extract())
    }
}

impl Store for TorchStore {
    fn set(&mut self, key: &str, value: &[u8], _: Instant) -> Result<()> {
        self.call(|store| store.call_method1("set", (key, value)).map(drop))
    }

    fn get(&mut self, key: &str, _: Instant) -> Result<Option<Vec<u8>>> {
        // PyTorch's `get` waits for an absent key.
        let is_set = self.has_all(&[key.to_owned()])?;
        is_set.then(|| self.call(|store| store.call_method1("get", (key,))?.extract())).transpose()
    }

    fn get_many(&mut self, keys: &[String], deadline: Instant) -> Result<Vec<Option<Vec<u8>>>> {
        if self.has_all(keys)? {
            return self.call(|store| store.call_method1("multi_get", (keys,))?.extract());
        }
        keys.iter().map(|key| self.get(key, deadline)).collect()
    }

    /// PyTorch's own wait prints a warning when it times out, so it cannot be cut into short ones.
    fn wait(&mut self, keys: &[String], deadline: Instant) -> Result<()> {
        let mut pause = Duration::from_micros(200);
        while !self.has_all(keys)? {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(Error::Timeout("the other ranks at PyTorch's store".to_owned()));
            }
            std::thread::sleep(pause.min(left));
            pause = (pause * 2).min(SIGNAL_PERIOD);
        }
        Ok(())
    }

    fn add(&mut self, key: &str, amount: i64, _: Instant) -> Result<i64> {
        self.call(|store| store.call_method1("add", (key, amount))?.extract())
    }

    fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
        _: Instant,
    ) -> Result<Vec<u8>> {
        let found: Vec<u8> = self
            .call(|store| store.call_method1("compare_set", (key, expected, desired))?.extract())?;
        // For an absent key, PyTorch gives back what was expected.
        Ok(if found == expected && found != desired { Vec::new() } else { found })
    }

    fn delete(&mut self, key: &str, _: Instant) -> Result<bool> {
        self.call(|store| store.call_method1("delete_key", (key,))?.extract())
    }
}
