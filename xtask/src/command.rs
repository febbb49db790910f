//! Runs other programs for the chores. No shell is involved.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The workspace's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Cargo's target folder, wherever it was told to put that.
pub fn target() -> Result<PathBuf> {
    // This program is TARGET/PROFILE/xtask.
    let xtask = std::env::current_exe()?;
    Ok(xtask.ancestors().nth(2).context("xtask is not in a target folder")?.to_owned())
}

/// The cargo that runs this program, in the workspace's folder.
pub fn cargo(args: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root()).args(args);
    command
}

/// Installs `cargo-NAME` if it is absent.
pub fn install_cargo_tool(name: &str) -> Result<()> {
    if output(&mut cargo(&[name, "--version"])).is_ok() {
        return Ok(());
    }
    run(&mut cargo(&["install", "--locked", &format!("cargo-{name}")]))
}

/// Shows a command, runs it, and fails unless it succeeds.
pub fn run(command: &mut Command) -> Result<()> {
    let shown = show(command);
    eprintln!("$ {shown}");
    let status = command.status().with_context(|| format!("cannot start `{shown}`"))?;
    ensure!(status.success(), "`{shown}` failed ({status})");
    Ok(())
}

/// Runs a command quietly and returns its standard output. A failure carries its errors.
pub fn output(command: &mut Command) -> Result<String> {
    let shown = show(command);
    let output = command.output().with_context(|| format!("cannot start `{shown}`"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{shown}` failed ({}):\n{errors}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn show(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = std::iter::once(program).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// A git repository of the working tree as it is now. Its path stays the same, and so does its commit
/// while the tree does, because cargo keeps a copy of each that it sees.
pub fn snapshot() -> Result<PathBuf> {
    let repository = target()?.join("outside/distworld.git");
    if repository.exists() {
        std::fs::remove_dir_all(&repository)?;
    }
    std::fs::create_dir_all(&repository)?;
    for args in
        [&["init", "--quiet"][..], &["add", "--all"], &["commit", "--quiet", "--message=now"]]
    {
        let mut git = Command::new("git");
        git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", root()).current_dir(root());
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").env_remove("GIT_INDEX_FILE");
        git.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "@0 +0000")));
        output(git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@localhost"]).args(args))?;
    }
    Ok(repository)
}

/// Cargo in a `folder` outside the checkout, building as cheaply as it can.
pub fn outsider(folder: &Path, args: &[&str]) -> Result<Command> {
    std::fs::create_dir_all(folder)?;
    let mut outsider = cargo(&["--config=profile.dev.debug=false"]);
    outsider.args(
        ["dist-comm", "blake3"]
            .map(|name| format!("--config=profile.dev.package.{name}.opt-level=0")),
    );
    outsider.current_dir(folder).env("CARGO_TARGET_DIR", target()?.join("outside"));
    outsider.env("CARGO_INCREMENTAL", "0").args(args);
    Ok(outsider)
}
