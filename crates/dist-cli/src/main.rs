//! The `distworld` program.

fn main() -> std::process::ExitCode {
    dist_cli::main(std::env::args_os())
}
