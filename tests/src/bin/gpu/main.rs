//! The checks and the benchmark that need a GPU. `cargo xtask gpu-test` runs this program, or bundles
//! it. CI runs the same checks on the stand-in.
//!
//! `gpu [--quick] [FILTER]...` runs the checks whose names contain a filter. It starts each one's
//! ranks as `gpu rank SCENARIO`.

mod checks;
mod ranks;

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rank", scenario @ ..] => ranks::main(scenario),
        ["--quick", filters @ ..] => checks::main(true, filters),
        filters => checks::main(false, filters),
    }
}
