//! The JSON files that `mlx.launch` names, each a list with one entry for each rank.

use std::fs::File;
use std::io::Read;

use serde::de::{DeserializeOwned, IgnoredAny};
use struson::reader::{JsonReader, JsonStreamReader, ReaderError, SyntaxErrorKind};
use struson::serde::DeserializerError;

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
    let error = match from_str(text) {
        Ok(value) => return Ok(Some(value)),
        Err(error) => error,
    };
    let fault = if !text.trim_start().starts_with(['[', '{']) {
        // The parser would take the start of `10.0.0.1:5000` for a number, and complain of that.
        let line = text.trim_start().lines().next().unwrap_or_default();
        format!("it starts with the plain line {:?}", format!("{line:.80}"))
    } else {
        // A value of the wrong type may be only the first sign of text that is no JSON.
        from_str::<IgnoredAny>(text).err().ok_or(error)?
    };
    Err(format!(
        "the file is not JSON: {fault}; it needs a list with one entry for each rank, such as {example}"
    ))
}

/// An error ends with the line at which the parser stopped.
fn from_str<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let mut reader = JsonStreamReader::new(text.as_bytes());
    let value = reader.deserialize_next();
    let stop = reader.current_position(false);
    let whole = value.and_then(|value| Ok(reader.consume_trailing_whitespace().map(|()| value)?));
    let (fault, position) = match whole {
        Ok(value) => return Ok(value),
        Err(DeserializerError::ReaderError(ReaderError::SyntaxError(error))) => {
            (in_words(error.kind), error.location)
        }
        Err(DeserializerError::ReaderError(ReaderError::MaxNestingDepthExceeded { .. })) => {
            ("it is nested too deeply".to_owned(), stop)
        }
        Err(error) => (error.to_string(), stop),
    };
    Err(format!("{fault} at line {}", position.line_pos.map_or(0, |at| at.line) + 1))
}

/// The parser has only names such as `TrailingCommaNotEnabled`.
fn in_words(kind: SyntaxErrorKind) -> String {
    let name = kind.to_string();
    let letters = name.trim_end_matches("NotEnabled").chars().flat_map(|letter| {
        letter.is_uppercase().then_some(' ').into_iter().chain(letter.to_lowercase())
    });
    letters.skip(1).collect()
}
