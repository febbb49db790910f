//! Builds what judges dist-mpi: other people's programs through the patch that our users write, and a
//! program of ours on rsmpi itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::command::{cargo, output, outsider, root, run, snapshot, target};
use crate::interop::packages;
use crate::peers::Peer;

const RSMPI: (&str, &str) = ("mpi", "0.8.2");
const DEPENDENCIES: &str = r#"
[dependencies]
mpi = { version = "=0.8.2", features = ["complex", "derive"] }
num-complex = "0.4"
"#;
/// Published crates that use rsmpi: the name and version of each, and the features that turn MPI on.
const USERS: [((&str, &str), &str); 2] =
    [(("bempp-octree", "0.1.1"), ""), (("mesh-sieve", "2.0.0"), "mpi-support")];

/// Builds rsmpi's examples on dist-mpi, and returns a folder that holds just those.
pub fn examples() -> Result<PathBuf> {
    // The examples ask whether their own package has rsmpi's features, and deny warnings.
    let manifest = r#"
        package = { name = "rsmpi-examples", edition = "2021" }
        features = { default = ["user-operations"], user-operations = [] }
        lints.rust.unexpected_cfgs = "allow"
    "#;
    let package = tempfile::tempdir()?;
    fs::write(package.path().join("Cargo.toml"), manifest.to_owned() + DEPENDENCIES)?;
    // With our versions of the dependencies, the checks of packaging reuse this build.
    fs::copy(root().join("Cargo.lock"), package.path().join("Cargo.lock"))?;
    copy(&download(RSMPI)?.join("examples"), package.path())?;
    let installed = emptied("examples")?;
    run(install_examples(package.path(), &installed)?.env("CARGO_TERM_QUIET", "true"))?;
    Ok(installed.join("bin"))
}

/// Builds the examples of the published crates on dist-mpi. Returns a folder with `CRATE/bin` for each.
pub fn users() -> Result<PathBuf> {
    let installed = emptied("users")?;
    for (user, features) in USERS {
        let package = tempfile::tempdir()?;
        copy(&download(user)?.join("."), package.path())?;
        // Their lock files hold an older rsmpi, to which cargo would keep.
        fs::remove_file(package.path().join("Cargo.lock"))?;
        let mut install = install_examples(package.path(), &installed.join(user.0))?;
        // Their own dependencies may compile C, which must not be found among ours.
        install.env("CARGO_TARGET_DIR", target()?.join("rsmpi"));
        run(install.args(["--features", features]).env("RUSTFLAGS", "--cap-lints=allow"))?;
    }
    Ok(installed)
}

/// Builds `rsmpi-programs` on rsmpi and Open MPI, with optimisations.
pub fn on_open_mpi() -> Result<PathBuf> {
    if std::env::var_os("LIBCLANG_PATH").is_none() {
        packages::install(&["libclang-dev", "make"])?;
    }
    let (open_mpi, built) = (Peer::OpenMpi.install()?, target()?.join("rsmpi"));
    let manifest = format!(
        r#"
        package = {{ name = "on-open-mpi", edition = "2024" }}
        bin = [{{ name = "on-open-mpi", path = {:?} }}]
        workspace = {{}}
        {DEPENDENCIES}"#,
        root().join("tests/rsmpi/src/main.rs")
    );
    fs::create_dir_all(built.join("on-open-mpi"))?;
    fs::write(built.join("on-open-mpi/Cargo.toml"), manifest)?;
    let mut build = cargo(&["rustc", "--quiet", "--release", "--"]);
    build.arg(format!("-Clink-arg=-Wl,-rpath,{}", open_mpi.join("lib").display()));
    build.current_dir(built.join("on-open-mpi")).env("CARGO_TARGET_DIR", &built);
    run(build.env("MPICC", open_mpi.join("bin/mpicc")))?;
    Ok(built.join("release/on-open-mpi"))
}

/// Moves a package to dist-mpi as the manual says. Returns the command that installs its examples.
fn install_examples(package: &Path, installed: &Path) -> Result<Command> {
    let (manifest, url) = (package.join("Cargo.toml"), format!("file://{}", snapshot()?.display()));
    let patch = format!("\n[patch.crates-io]\nmpi = {{ git = {url:?} }}\n");
    fs::write(&manifest, fs::read_to_string(&manifest)? + &patch)?;
    run(&mut outsider(package, &["update", "--quiet", "--workspace"])?)?;
    let locked = fs::read_to_string(package.join("Cargo.lock"))?;
    ensure!(!locked.contains(r#""mpi-sys""#), "the patch left mpi-sys in the lock file");
    let mut install = outsider(package, &["install", "--debug", "--locked", "--examples"])?;
    install.args(["--path", ".", "--root"]).arg(installed);
    Ok(install)
}

/// Has cargo download a published package, and returns where it is unpacked.
fn download((name, version): (&str, &str)) -> Result<PathBuf> {
    let user = tempfile::tempdir()?;
    let manifest = format!(
        r#"
        package = {{ name = "user", edition = "2024" }}
        lib.path = "none.rs"
        dependencies.{name} = {{ version = "={version}", default-features = false }}"#
    );
    fs::write(user.path().join("Cargo.toml"), manifest)?;
    let mut metadata = cargo(&["metadata", "--format-version=1", "--filter-platform=host-tuple"]);
    let metadata: Value = serde_json::from_str(&output(metadata.current_dir(&user))?)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages.find(|package| package["name"] == name);
    let manifest = manifest.and_then(|package| package["manifest_path"].as_str());
    Ok(Path::new(manifest.with_context(|| format!("cargo lists no {name}"))?).with_file_name(""))
}

fn copy(from: &Path, into: &Path) -> Result<()> {
    output(Command::new("cp").arg("-R").arg(from).arg(into)).map(drop)
}

fn emptied(name: &str) -> Result<PathBuf> {
    let folder = target()?.join("rsmpi").join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    Ok(folder)
}
