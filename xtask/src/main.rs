//! The project's chores. Each is a module with its `Args` and a `main`.

use std::process::ExitCode;

use clap::Parser;

mod adapters;
mod api;
mod arm;
mod bench;
mod command;
mod fuzz;
mod gpu;
mod interop;
mod packaging;
mod peers;
mod ports;
mod published;
mod sanitize;
mod simulate;
mod soak;
mod test;

/// The project's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Checks format and lints, and runs the unit, doc and multi-process tests.
    Test,
    MultiprocTest(test::MultiprocArgs),
    Interop(interop::Args),
    SoftRoce(interop::soft_roce::Args),
    GpuTest(gpu::Args),
    /// Runs the kernels' tests and `train` for Linux on Arm, under emulation.
    Arm,
    Sanitize(sanitize::Args),
    Fuzz(fuzz::Args),
    Simulate(simulate::Args),
    Soak(soak::Args),
    Bench(bench::Args),
    BenchGrow(bench::grow::Args),
    BenchJoin(bench::join::Args),
    BenchTorch(adapters::torch::BenchArgs),
    Packaging(packaging::Args),
    Api(api::Args),
}

fn main() -> ExitCode {
    let result = match Chore::parse() {
        Chore::Test => test::all(),
        Chore::MultiprocTest(args) => test::multiproc(args),
        Chore::Interop(args) => interop::main(args),
        Chore::SoftRoce(args) => interop::soft_roce::main(args),
        Chore::GpuTest(args) => gpu::main(args),
        Chore::Arm => arm::main(),
        Chore::Sanitize(args) => sanitize::main(args),
        Chore::Fuzz(args) => fuzz::main(args),
        Chore::Simulate(args) => simulate::main(args),
        Chore::Soak(args) => soak::main(args),
        Chore::Bench(args) => bench::main(args),
        Chore::BenchGrow(args) => bench::grow::main(args),
        Chore::BenchJoin(args) => bench::join::main(args),
        Chore::BenchTorch(args) => adapters::torch::bench(args),
        Chore::Packaging(args) => packaging::main(args),
        Chore::Api(args) => api::write(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
