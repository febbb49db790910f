//! dist-spawn alone: runs any command on three ranks, starts them again once if one fails, and
//! tells how each ended.
//!
//! ```text
//! retry sh -c 'echo $DIST_RANK'
//! ```

use std::process::{Command, ExitCode};

use dist_spawn::dist_env::Vars;
use dist_spawn::{Config, supervise};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let (program, args) = words.split_first().ok_or("usage: retry PROGRAM [ARGS]")?;
    let config = Config::new().ranks(3).max_restarts(1).prefix_output(true);
    let report = supervise(&config, &Vars::from_process(), |_rank| {
        let mut command = Command::new(program);
        command.args(args);
        command
    })?;
    println!("{} restart(s)", report.restarts());
    for exit in report.ranks() {
        println!("rank {}: {}", exit.rank(), exit.status());
    }
    Ok(report.conclude())
}
