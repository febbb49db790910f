//! Lints each crate with no feature, and with each of its features alone.

use anyhow::Result;

use crate::command::{cargo, run};
use crate::published;

pub fn check() -> Result<()> {
    for package in published::packages()? {
        for feature in [""].into_iter().chain(package.features.keys().map(String::as_str)) {
            // One crate at a time, or another would turn on features of this one.
            let mut lint = cargo(&["clippy", "-p", &package.name, "--no-default-features"]);
            run(lint.args(["--features", feature, "--", "-Dwarnings"]))?;
        }
    }
    Ok(())
}
