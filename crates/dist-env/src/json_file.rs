//! The JSON files that `mlx.launch` names, each a list with one entry for each rank.

use std::fs::File;
use std::io::Read;

use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::Result;
use crate::vars::Vars;

const MAX_BYTES: u64 = 16 << 20;

/// Reads the file that the variable `name` points to, and passes its bytes to `decode`.
pub(crate) fn read<T>(
    vars: &Vars,
    name: &'static str,
    decode: fn(&[u8]) -> Result<T, String>,
) -> Result<T> {
    let path = vars.text(name)?.unwrap_or_default();
    let mut bytes = Vec::new();
    let length = File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| vars.invalid(name, format!("cannot read this file: {error}")))?;
    if length as u64 > MAX_BYTES {
        return Err(vars.invalid(name, format!("the file is over {} MiB", MAX_BYTES >> 20)));
    }
    decode(&bytes).map_err(|why| vars.invalid(name, why))
}

/// Parses a file's JSON; an error names the line, and shows `example` if the file is no JSON at all.
/// Gives `None` for a file of only white space, which is what `mlx.launch` writes for a world of one.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], example: &str) -> Result<Option<T>, String> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        format!("line {line} is not UTF-8 text; save the file as UTF-8")
    })?;
    let text = text.trim_start_matches('\u{feff}');
    // `mlx.launch` writes at least a line end, even for one rank, so an empty file means that its
    // write failed.
    if text.is_empty() {
        return Err("the file is empty; it needs one entry for each rank".to_owned());
    }
    if text.trim().is_empty() {
        return Ok(None);
    }
    let error = match serde_json::from_str(text) {
        Ok(value) => return Ok(Some(value)),
        Err(error) => error,
    };
    let fault = if !text.trim_start().starts_with(['[', '{']) {
        // The parser would take the start of `10.0.0.1:5000` for a number, and complain of that.
        let line = text.trim_start().lines().next().unwrap_or_default();
        format!("it starts with the plain line {:?}", format!("{line:.80}"))
    } else if !error.is_data() {
        error.to_string()
    } else {
        // A value of the wrong type may be only the first sign of text that is no JSON.
        match serde_json::from_str::<IgnoredAny>(text) {
            Ok(_) => return Err(error.to_string()),
            Err(syntax) => syntax.to_string(),
        }
    };
    Err(format!(
        "the file is not JSON: {fault}; it needs a list with one entry for each rank, such as {example}"
    ))
}
