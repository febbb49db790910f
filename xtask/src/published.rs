//! The crates that are published, as `cargo metadata` describes them.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use crate::command::{cargo, output};

#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    /// What each feature turns on.
    pub features: BTreeMap<String, Vec<String>>,
    pub dependencies: Vec<Dependency>,
    /// The registries that it may go to, if not all.
    publish: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Dependency {
    pub name: String,
    /// The versions that will do, such as `^0.4`.
    pub req: String,
    /// `None` unless it is only for tests or a build script.
    pub kind: Option<String>,
}

pub fn packages() -> Result<Vec<Package>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    let metadata = output(&mut cargo(&["metadata", "--no-deps", "--format-version=1"]))?;
    let Metadata { packages } = serde_json::from_str(&metadata)?;
    Ok(packages.into_iter().filter(|package| package.publish.is_none()).collect())
}
