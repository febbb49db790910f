//! Uses the crates from outside the checkout: by a git URL, and as `cargo package` leaves them.
//!
//! Every build shares one target folder and the workspace's lock file, so that the dependencies
//! are compiled once.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::{cargo, output, outsider, root, run, snapshot, target};
use crate::published;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A new user's programs: each one's only dependency, and its `main`.
const USERS: [(&str, &str); 7] = [
    ("dist-env", "dist_env::Contract::detect(&dist_env::Vars::from_process()).unwrap();"),
    ("dist-rdzv", "dist_rdzv::StoreExchange::new(dist_rdzv::MemoryStore::new(), 0, 1);"),
    ("dist-comm", "dist_comm::Communicator::alone().barrier().unwrap();"),
    ("dist-train", "dist_train::clip_norm(&mut [], 1.0).unwrap();"),
    ("dist-mpi", "dist_mpi::initialize().unwrap();"),
    (
        "dist-spawn",
        r#"let (config, vars) = (dist_spawn::Config::new(), dist_spawn::dist_env::Vars::new());
        let report = dist_spawn::supervise(&config, &vars, |_| std::process::Command::new("true"));
        assert!(report.unwrap().success());"#,
    ),
    (
        "distworld",
        r#"let world = distworld::init().unwrap();
        let mut sum = [world.rank() as f32 + 1.0];
        world.all_reduce(&mut sum, distworld::Op::Sum).unwrap();
        println!("{}", sum[0]);"#,
    ),
];

pub fn check() -> Result<()> {
    let outside = tempfile::tempdir()?;
    from_git(&outside.path().join("git"))?;
    from_packages(&outside.path().join("packages"))?;

    // Hiding the compiler would prove nothing: some build scripts use one only if they find one.
    let built = target()?.join("outside/debug/build");
    let archives = output(Command::new("find").arg(&built).args(["-name", "*.a"]))?;
    ensure!(
        archives.is_empty(),
        "the default build compiled C; mend that, and remove:\n{archives}"
    );
    Ok(())
}

fn from_git(folder: &Path) -> Result<()> {
    let url = format!("file://{}", snapshot()?.display());
    run(install(folder)?.args(["--locked", "--git", &url, "dist-cli"]))?;
    use_crates(folder, &format!("{{ git = {url:?} }}"))
}

fn from_packages(folder: &Path) -> Result<()> {
    let mut package = cargo(&["package", "--quiet", "--no-verify", "--allow-dirty"]);
    let crates = Vec::from_iter(published::packages()?.into_iter().map(|package| package.name));
    run(package.args(crates.iter().flat_map(|name| ["-p", name])))?;

    // The unpacked crates stand in for the registry's.
    let mut patches = "[patch.crates-io]\n".to_owned();
    fs::create_dir_all(folder.join(".cargo"))?;
    for name in crates {
        let archive = target()?.join(format!("package/{name}-{VERSION}.crate"));
        output(Command::new("tar").arg("-xzmf").arg(archive).current_dir(folder))?;
        if name != "dist-cli" {
            patches += &format!("{name}.path = \"{name}-{VERSION}\"\n");
        }
    }
    fs::write(folder.join(".cargo/config.toml"), patches)?;
    run(install(folder)?.args(["--locked", "--path", &format!("dist-cli-{VERSION}")]))?;
    use_crates(folder, &format!("{VERSION:?}"))
}

fn install(folder: &Path) -> Result<Command> {
    let mut install = outsider(folder, &["install", "--debug", "--root"])?;
    install.arg(folder);
    Ok(install)
}

/// Builds the users' programs. The installed `distworld` runs the facade's, `doctor` and `bench`.
fn use_crates(folder: &Path, source: &str) -> Result<()> {
    let users = folder.join("users");
    for (name, main) in USERS {
        let user = users.join(format!("on-{name}"));
        fs::create_dir_all(user.join("src"))?;
        let package = format!("[package]\nname = \"on-{name}\"\nedition = \"2024\"");
        fs::write(
            user.join("Cargo.toml"),
            format!("{package}\n[dependencies]\n{name} = {source}\n"),
        )?;
        fs::write(user.join("src/main.rs"), format!("fn main() {{ {main} }}\n"))?;
    }
    fs::write(users.join("Cargo.toml"), "[workspace]\nresolver = \"3\"\nmembers = [\"on-*\"]\n")?;
    fs::copy(root().join("Cargo.lock"), users.join("Cargo.lock"))?;
    // One at a time, or another would turn on features of the dependencies that they share.
    for (name, _) in USERS {
        run(&mut outsider(&users, &["build", "-p", &format!("on-{name}")])?)?;
    }

    let distworld = || Command::new(folder.join("bin/distworld"));
    let program = target()?.join("outside/debug/on-distworld");
    let sums = output(distworld().args(["run", "-n", "3", "--"]).arg(program))?;
    ensure!(sums == "6\n6\n6\n", "three ranks should each print 6, but printed {sums:?}");
    let report = output(distworld().arg("doctor"))?;
    ensure!(report.contains("--features nccl"), "doctor should say how to get NCCL:\n{report}");
    run(distworld().args(["bench", "-n", "2", "--sizes", "1KiB", "--calls", "10"]))
}
