//! Has rustdoc describe libraries as JSON.
//!
//! That output is unstable, and its format changes with the toolchain. A new toolchain may need
//! the releases of `public-api` and `rustdoc-types` that read its format.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustdoc_types::{Crate, FORMAT_VERSION};

use crate::command::{cargo, run};

/// Describes the `packages` of the workspace in `folder`. `flags` choose their features.
///
/// `target` should serve no other build. The variable that unlocks unstable options makes some
/// build scripts run again, and everything that depends on them would be compiled again too.
pub fn describe(
    folder: &Path,
    packages: &[&str],
    flags: &[&str],
    target: &Path,
) -> Result<Vec<Crate>> {
    let mut doc = cargo(&["doc", "--quiet", "--no-deps", "--lib"]);
    doc.args(flags);
    doc.arg("--manifest-path").arg(folder.join("Cargo.toml")).arg("--target-dir").arg(target);
    doc.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    run(doc.args(packages.iter().flat_map(|name| ["-p", name])))?;

    let read = |package: &&str| {
        let file = target.join(format!("doc/{}.json", package.replace('-', "_")));
        parse(&file).with_context(|| {
            format!("cannot read {} as format {FORMAT_VERSION} of rustdoc's JSON", file.display())
        })
    };
    packages.iter().map(read).collect()
}

fn parse(file: &Path) -> Result<Crate> {
    let library: Crate = serde_json::from_str(&fs::read_to_string(file)?)?;
    ensure!(library.format_version == FORMAT_VERSION, "it has format {}", library.format_version);
    Ok(library)
}
