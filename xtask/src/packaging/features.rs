//! Checks each feature without the others.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::{cargo, output, run};

pub fn check() -> Result<()> {
    let metadata = output(&mut cargo(&["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo listed no packages")?;
    let published = || packages.iter().filter(|package| package["publish"].is_null());
    let features = published().filter_map(|package| package["features"].as_object());
    let features: BTreeSet<_> = features.flat_map(|features| features.keys()).collect();

    for feature in [""].into_iter().chain(features.into_iter().map(String::as_str)) {
        // All at once, so that the dependencies are those that other checks have built.
        let mut check = cargo(&["check", "--no-default-features", "--features", feature]);
        check.args(
            published().filter_map(|package| Some(["-p", package["name"].as_str()?])).flatten(),
        );
        run(&mut check)?;
    }
    Ok(())
}
