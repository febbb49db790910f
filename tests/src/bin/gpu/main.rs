//! The checks and the benchmark that need a GPU. `cargo xtask gpu-test` runs this program, or bundles
//! it. CI runs the same checks on the stand-in. It starts each check's ranks as `gpu rank SCENARIO`.

mod checks;
mod costs;
mod ranks;
mod runner;

use std::process::ExitCode;

use clap::Parser;

/// Runs distworld's checks and benchmark on GPUs, within 10 minutes.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Args {
    #[command(flatten)]
    checks: runner::Options,
    /// Only print what a long f32 sum sends, for each NODESxGPUS. This needs no GPU.
    #[arg(long, num_args = 0.., value_name = "LAYOUT", value_parser = costs::parse_layout)]
    costs: Option<Vec<(usize, usize)>>,
    /// With --costs: of a half type instead.
    #[arg(long, requires = "costs")]
    half: bool,
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let ["rank", scenario @ ..] = &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        return ranks::main(scenario);
    }
    let args = Args::parse();
    let Some(mut layouts) = args.costs else { return runner::main(&args.checks, checks::CHECKS) };
    if layouts.is_empty() {
        layouts = vec![(1, 8), (2, 8), (8, 8), (3, 4)];
    }
    layouts.into_iter().for_each(|(nodes, gpus)| costs::print(nodes, gpus, args.half));
    ExitCode::SUCCESS
}
