//! Times the exchange of a large job, on our store and on PyTorch's.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::command::{cargo, root, run, target};
use crate::peers::Peer;

/// Times the exchange with which thousands of ranks join. Each rank is a thread.
#[derive(clap::Args)]
pub struct Args {
    /// The numbers of ranks
    #[arg(short = 'n', long, value_delimiter = ',', default_value = "256,1024,4096")]
    ranks: Vec<u32>,
}

pub fn main(args: Args) -> Result<()> {
    run(&mut cargo(&["build", "--release", "-p", "dist-rdzv", "--example", "joiners"]))?;
    let (joiners, python) =
        (target()?.join("release/examples/joiners"), Peer::Torch.install()?.join("bin/python"));
    for ranks in args.ranks.iter().map(u32::to_string) {
        run(Command::new(&joiners).arg(&ranks))?;
        // It serves until its input closes.
        let mut server = Command::new("sh");
        server
            .args(["-c", r#"ulimit -Sn "$(ulimit -Hn)" && exec "$0" -u "$1" serve"#])
            .arg(&python);
        server.arg(root().join("tests/tests/interop/oracles/tcp_store.py"));
        let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let line = server.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next());
        let line = line.context("PyTorch's store did not start")??;
        let result =
            run(Command::new(&joiners).arg(&ranks).arg(line.trim_start_matches("serving at ")));
        server.wait()?;
        result?;
    }
    Ok(())
}
