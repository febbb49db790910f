//! Runs the fuzz targets in `tests/fuzz/` under AddressSanitizer.
//!
//! Needs a C++ compiler, and installs cargo-fuzz if it is absent.

use std::fs;

use anyhow::Result;

use crate::command::{cargo, install_cargo_tool, output, root, run};

const FOLDER: &str = "tests/fuzz";

/// Fuzzes each parser and decoder.
#[derive(clap::Args)]
pub struct Args {
    /// How long to run each target.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The targets to run; by default, all.
    targets: Vec<String>,
}

pub fn main(Args { seconds, mut targets }: Args) -> Result<()> {
    install_cargo_tool("fuzz")?;
    if targets.is_empty() {
        let listed = output(&mut cargo(&["fuzz", "list", "--fuzz-dir", FOLDER]))?;
        targets = listed.lines().map(str::to_owned).collect();
    }
    for target in &targets {
        // libFuzzer adds what it finds to the first folder, and only reads the second.
        let corpus = root().join(FOLDER).join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        let seeds = match target.as_str() {
            "contract" => root().join("crates/dist-env/tests/contracts/captures"),
            _ => root().join(FOLDER).join("seeds").join(target),
        };
        let mut fuzz = cargo(&["fuzz", "run", "--fuzz-dir", FOLDER, "--sanitizer=address", target]);
        // Sanitizers are unstable, and this variable lets the pinned stable compiler use them.
        fuzz.env("RUSTC_BOOTSTRAP", "1");
        fuzz.arg(corpus).args(seeds.exists().then_some(seeds));
        let limits =
            ["--", "-timeout=20", "-rss_limit_mb=1024", "-verbosity=0", "-print_final_stats=1"];
        run(fuzz.args(limits).arg(format!("-max_total_time={seconds}")))?;
    }
    Ok(())
}
