//! Runs the published crates' own tests under AddressSanitizer, which also reports leaks on Linux.
//!
//! Needs `llvm-symbolizer` or `addr2line` on `PATH`, to recognise the tests that leak on purpose.

use anyhow::{Result, ensure};

use crate::command::{cargo, output, root, run, target};
use crate::published;

/// In the name of every loom test. Loom switches stacks without telling the sanitizer, which then
/// warns that its reports may be false.
const LOOM_MODELS: &str = "model";

/// Runs the crates' unit and threaded tests under AddressSanitizer.
#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this.
    filter: Option<String>,
    /// Options for the test runner, such as `--nocapture`.
    #[arg(last = true)]
    runner: Vec<String>,
}

pub fn main(args: Args) -> Result<()> {
    let packages = published::packages()?;
    let folder = target()?.join("sanitize");
    let intended_leaks = root().join("xtask/intended-leaks.txt");
    let leak_options = format!("allow_addr2line=1:suppressions=\"{}\"", intended_leaks.display());
    let tests = || {
        let mut tests = cargo(&["test", "--all-features", "--lib", "--bins", "--test=*"]);
        tests.args(packages.iter().flat_map(|package| ["-p", &package.name]));
        // Sanitizers are unstable, and this variable lets the pinned stable compiler use them.
        tests.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
        // Cargo would prefer this variable to `RUSTFLAGS`, and build with no sanitizer.
        tests.env_remove("CARGO_ENCODED_RUSTFLAGS");
        tests.env("LSAN_OPTIONS", &leak_options);
        // Naming a target keeps the flag from procedural macros, which rustc could not then load.
        tests.args(["--target=host-tuple", "--target-dir"]).arg(&folder);
        tests.args(["--no-fail-fast", "--", "--skip", LOOM_MODELS]).args(&args.filter);
        tests
    };
    run(tests().args(&args.runner))?;
    if let Some(filter) = &args.filter {
        let listed = output(tests().arg("--list"))?;
        ensure!(listed.contains(": test"), "no test of the crates has {filter:?} in its name");
    }
    Ok(())
}
