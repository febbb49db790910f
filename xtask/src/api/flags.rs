//! The subcommands, flags and arguments of the `distworld` program, read from its `--help`.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::{cargo, output, run, target};

pub fn list() -> Result<Vec<String>> {
    // The tests' own selection, so that nothing is compiled again.
    run(&mut cargo(&["build", "--workspace", "--bin=distworld", "--example=my_share"]))?;
    let mut lines = Vec::new();
    add(&["distworld"], &mut lines)?;
    ensure!(lines.iter().any(|line| line.starts_with("distworld run  -")), "clap's help changed");
    lines.sort();
    Ok(lines)
}

fn add(words: &[&str], lines: &mut Vec<String>) -> Result<()> {
    let mut program = Command::new(target()?.join("debug/distworld"));
    let help = output(program.args(&words[1..]).arg("--help").env("NO_COLOR", "1"))?;
    let mut heading = "";
    for line in help.lines().filter(|line| !line.is_empty()) {
        let entry = line.trim_start();
        // Prose follows an entry after two spaces, or is indented further on lines of its own.
        let name = entry.split("  ").next().unwrap_or(entry);
        match line.len() - entry.len() {
            0 => heading = line,
            2 if heading == "Commands:" && name != "help" => {
                add(&[words, &[name]].concat(), lines)?
            }
            2 | 6 if name.starts_with(['-', '<', '[']) => {
                lines.push(format!("{}  {name}", words.join(" ")));
            }
            _ => {}
        }
    }
    Ok(())
}
