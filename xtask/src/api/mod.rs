//! The listing of what each published crate promises, `crates/*/public-api.txt`.
//!
//! Each line stands alone and names every type in full, so that a change reads well as a diff.
//! No line depends on a private module, so moving an item inside its crate changes nothing.

mod flags;
mod items;
mod paths;
mod rustdoc;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustdoc_types::Crate;

use crate::adapters::{ADAPTERS, Adapter};
use crate::command::{cargo, root, run, target};
use crate::published::{self, Package};

const LIBRARIES: [&str; 8] = [
    "dist-env",
    "dist-rdzv",
    "dist-comm",
    "dist-train",
    "dist-spawn",
    "distworld",
    "dist-mpi-derive",
    "dist-mpi",
];

/// Other crates whose types are in ours, each after the library that brings it in.
const PUBLIC_DEPENDENCIES: [(&str, &str); 5] = [
    ("dist-comm", "bytemuck"),
    ("dist-comm", "cudarc"),
    ("dist-comm", "half"),
    ("dist-comm", "num-complex"),
    ("dist-comm", "serde"),
];

/// Rewrites the listings of the public API and of the flags, `crates/*/public-api.txt`.
#[derive(clap::Args)]
pub struct Args {
    /// Also the adapters', which takes a build of their frameworks.
    #[arg(long)]
    adapters: bool,
}

pub fn write(args: Args) -> Result<()> {
    let adapters = if args.adapters { adapter_listings()? } else { Vec::new() };
    for (path, listing) in listings()?.into_iter().chain(adapters) {
        fs::write(&path, listing).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    let mut doc = cargo(&["doc", "--workspace", "--all-features", "--no-deps", "--lib"]);
    run(doc.env("RUSTDOCFLAGS", "-Dwarnings"))?;
    compare(listings()?, "cargo xtask api")
}

pub fn check_adapters() -> Result<()> {
    compare(adapter_listings()?, "cargo xtask api --adapters")
}

fn compare(listings: Vec<(PathBuf, String)>, command: &str) -> Result<()> {
    let mut found = String::new();
    for (path, listing) in listings {
        found += &changes(&fs::read_to_string(&path).unwrap_or_default(), &listing);
    }
    ensure!(found.is_empty(), "the public API changed:\n{found}If that is meant, run `{command}`.");
    Ok(())
}

/// The lines that only one of two listings has, marked as in a diff.
fn changes(old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| text.lines().collect::<BTreeSet<_>>());
    let removed = old.difference(&new).map(|line| format!("- {line}\n"));
    removed.chain(new.difference(&old).map(|line| format!("+ {line}\n"))).collect()
}

fn listings() -> Result<Vec<(PathBuf, String)>> {
    let mut items: HashMap<_, _> = LIBRARIES.into_iter().zip(items::list(libraries()?)?).collect();
    items.insert("dist-cli", flags::list()?);

    let mut listings = Vec::new();
    for package in published::packages()? {
        let items = items.remove(package.name.as_str());
        let items = items.with_context(|| format!("{} is not in LIBRARIES", package.name))?;
        let name = package.name.replace('-', "_");
        let manifest = manifest(&package)?.into_iter().map(|line| format!("{name}  {line}"));
        let path = root().join("crates").join(&package.name).join("public-api.txt");
        listings.push((path, manifest.chain(items).map(|line| line + "\n").collect()));
    }
    Ok(listings)
}

fn libraries() -> Result<Vec<Crate>> {
    rustdoc::describe(root(), &LIBRARIES, &["--all-features"], &target()?.join("api"))
}

/// With their default features, since candle needs NVIDIA's toolkit for `cuda`, which adds no item.
fn adapter_listings() -> Result<Vec<(PathBuf, String)>> {
    let mut all = libraries()?;
    for adapter in ADAPTERS {
        let target = target()?.join("api").join("adapters");
        all.extend(rustdoc::describe(&adapter.folder(), &[adapter.name], &[], &target)?);
    }
    let listing = |(adapter, items): (&Adapter, Vec<String>)| {
        (adapter.folder().join("public-api.txt"), items.join("\n") + "\n")
    };
    Ok(ADAPTERS.iter().zip(items::list(all)?.split_off(LIBRARIES.len())).map(listing).collect())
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
