//! The listing of what each published crate promises, `crates/*/public-api.txt`.
//!
//! Each line stands alone and starts with what it describes, so that a change reads well as a diff.

mod flags;
mod html;
mod impls;
mod items;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::command::root;
use crate::published::{self, Package};

const LIBRARIES: [&str; 5] = ["dist-env", "dist-rdzv", "dist-comm", "dist-spawn", "distworld"];

/// Other crates whose types are in ours, each after the library that brings it in.
const PUBLIC_DEPENDENCIES: [(&str, &str); 5] = [
    ("dist-comm", "bytemuck"),
    ("dist-comm", "cudarc"),
    ("dist-comm", "half"),
    ("dist-comm", "num-complex"),
    ("dist-comm", "serde"),
];

pub fn write() -> Result<()> {
    for (path, listing) in listings()? {
        fs::write(&path, listing).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    let mut changes = String::new();
    for (path, listing) in listings()? {
        let listed = fs::read_to_string(&path).unwrap_or_default();
        let [old, new] = [&listed, &listing].map(|text| text.lines().collect::<BTreeSet<_>>());
        changes.extend(old.difference(&new).map(|line| format!("- {line}\n")));
        changes.extend(new.difference(&old).map(|line| format!("+ {line}\n")));
    }
    ensure!(
        changes.is_empty(),
        "the public API changed:\n{changes}If that is meant, run `cargo xtask api`."
    );
    Ok(())
}

fn listings() -> Result<Vec<(PathBuf, String)>> {
    let docs = items::Docs::build(&LIBRARIES.map(|name| name.replace('-', "_")))?;
    let mut listings = Vec::new();
    for package in published::packages()? {
        let name = package.name.replace('-', "_");
        let mut lines = if name == "dist_cli" { flags::list()? } else { docs.list(&name)? };
        lines.extend(manifest(&package)?.iter().map(|line| format!("{name}  {line}")));
        let lines: BTreeSet<_> = lines.into_iter().map(|line| line + "\n").collect();
        let path = root().join("crates").join(&package.name).join("public-api.txt");
        listings.push((path, lines.into_iter().collect()));
    }
    Ok(listings)
}

/// What users rely on in a crate's `Cargo.toml`.
fn manifest(package: &Package) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for (feature, turns_on) in &package.features {
        let own = turns_on.iter().filter(|other| package.features.contains_key(*other));
        let own: String = own.map(|other| format!(", with {other}")).collect();
        lines.push(format!("feature {feature}{own}"));
    }
    for (_, name) in PUBLIC_DEPENDENCIES.iter().filter(|(user, _)| *user == package.name) {
        let dependency =
            package.dependencies.iter().find(|found| found.name == *name && found.kind.is_none());
        let dependency = dependency.with_context(|| format!("{} lacks {name}", package.name))?;
        lines.push(format!("public dependency {name} {}", compatible(&dependency.req)));
    }
    Ok(lines)
}

/// The part of a requirement that compatible versions share: `0.4` of `^0.4.6`, and `1` of `^1.2`.
fn compatible(requirement: &str) -> &str {
    let Some(version) = requirement.strip_prefix('^') else { return requirement };
    let zeros = version.len() - version.trim_start_matches("0.").len();
    version[zeros..].find('.').map_or(version, |dot| &version[..zeros + dot])
}

#[test]
fn raising_a_dependency_within_its_series_changes_no_line() {
    assert_eq!(["^1", "^1.20.3", "^0.19", "^0.19.4"].map(compatible), ["1", "1", "0.19", "0.19"]);
}
