//! A snapshot of variables, and the one place where their text becomes values.
//!
//! Surrounding white space is never significant, and a blank variable counts as unset.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::var;

/// The most characters of a value that a message quotes.
const MAX_DISPLAY_CHARS: usize = 200;

/// A set of environment variables: this process's, or any map.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Vars(BTreeMap<OsString, OsString>);

impl Vars {
    /// No variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// The variables of this process, as they are now.
    pub fn from_process() -> Self {
        std::env::vars_os().collect()
    }

    /// A variable's value, exactly as it was set.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// Sets a variable in this map; the process's environment is not touched.
    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> &mut Self {
        self.0.insert(name.into(), value.into());
        self
    }

    /// Removes a variable from this map.
    pub fn remove(&mut self, name: &str) -> &mut Self {
        self.0.remove(OsStr::new(name));
        self
    }

    /// Every name and value, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()))
    }

    /// A value as it may appear in a message: shortened if long, and hidden if secret.
    #[doc(hidden)]
    pub fn display_value(&self, name: &str) -> String {
        if name == var::KEY {
            return "<hidden>".into();
        }
        let value = self.get(name).unwrap_or_default().to_string_lossy();
        match value.char_indices().nth(MAX_DISPLAY_CHARS) {
            Some((end, _)) => format!("{}...", &value[..end]),
            None => value.into_owned(),
        }
    }

    /// Whether the variable is set and not blank.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
    }

    pub(crate) fn first_set(&self, names: &[&'static str]) -> Option<&'static str> {
        names.iter().copied().find(|name| self.has(name))
    }

    pub(crate) fn text(&self, name: &'static str) -> Result<Option<&str>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| self.invalid(name, "this is not UTF-8 text"))?;
        Ok(Some(text.trim()).filter(|text| !text.is_empty()))
    }

    pub(crate) fn parse_with<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        self.text(name)?.map(parse).transpose().map_err(|reason| self.invalid(name, reason))
    }

    pub(crate) fn parse<T: FromStr<Err: Display>>(&self, name: &'static str) -> Result<Option<T>> {
        self.parse_with(name, str::parse)
    }

    pub(crate) fn number<T: FromStr>(&self, name: &'static str) -> Result<Option<T>> {
        self.parse_with(name, |text| {
            text.parse().map_err(|_| {
                if text.bytes().all(|byte| byte.is_ascii_digit()) {
                    "this number is too large"
                } else {
                    "expected a whole number, 0 or more"
                }
            })
        })
    }

    pub(crate) fn invalid(&self, name: &'static str, reason: impl Display) -> Error {
        Error::Invalid { name, value: self.display_value(name), reason: reason.to_string() }
    }

    pub(crate) fn missing(&self, name: &'static str, because: &'static str) -> Error {
        Error::Missing { name, because, value: self.display_value(because) }
    }
}

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Vars {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl<K: Into<OsString>, V: Into<OsString>> Extend<(K, V)> for Vars {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, pairs: I) {
        self.0.extend(Self::from_iter(pairs).0);
    }
}

/// Shows names only, since an environment holds secrets.
impl fmt::Debug for Vars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
