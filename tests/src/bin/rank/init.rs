//! Scenarios for `init`, `attach`, `bootstrap` and `launch`.

use std::process::ExitCode;
use std::time::Duration;

use distworld::{Comm, Config, Op, Role};

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("become-init", |_| describe(&distworld::init()?)),
    ("become-attach", |args| describe(&distworld::attach(config(args)?)?)),
    ("become-bootstrap", bootstrap),
    ("become-launch", launch),
    ("become-alone", alone),
    ("become-twice", twice),
    ("become-unanswered", unanswered),
];

/// A config from arguments such as `ranks=3 seed=7`. Others are left to the scenario.
fn config(args: &[String]) -> Result<Config, Box<dyn std::error::Error>> {
    let mut config = Config::new();
    for setting in args.iter().filter_map(|arg| arg.split_once('=')) {
        config = match setting {
            ("ranks", count) => config.ranks(count.parse::<usize>()?),
            ("default", count) => config.default_ranks(count.parse()?),
            ("devices", devices) => config.devices(devices.parse()?),
            ("bind", bind) => config.bind(bind.parse()?),
            ("seed", seed) => config.seed(seed.parse()?),
            ("job", id) => config.job_id(id),
            _ => config,
        };
    }
    Ok(config)
}

fn unanswered(_: &[String]) -> Outcome {
    Ok(distworld::init()?.recv(&mut [0u8], distworld::ANY_SOURCE, 0).map(drop)?)
}

/// Sums the ranks, and prints what this one knows.
fn describe(world: &Comm) -> Outcome {
    let mut sum = [world.rank() as u64 + 1];
    world.all_reduce(&mut sum, Op::Sum)?;
    let (rank, size, local) = (world.rank(), world.size(), world.local_rank());
    let (device, seed, job) = (world.device(), world.seed(), world.job_id());
    println!(
        "{rank}/{size} sum {} local {local} device {device:?} seed {seed} job {job:?}",
        sum[0]
    );
    Ok(())
}

/// Ranks print their raw arguments, and exit with `exit=CODE` if they are rank 1.
fn bootstrap(args: &[String]) -> Outcome {
    match distworld::bootstrap(config(args)?)? {
        Role::Rank(world) => {
            describe(&world)?;
            println!("args {:?}", std::env::args_os().skip(1).collect::<Vec<_>>());
            let code = args.iter().find_map(|arg| arg.strip_prefix("exit="));
            if let Some(code) = code.filter(|_| world.rank() == 1) {
                std::process::exit(code.parse()?);
            }
        }
        Role::Supervisor(report) => {
            let codes: Vec<_> = report.ranks().iter().map(|exit| exit.status().code()).collect();
            println!(
                "supervisor: {codes:?} culprit {:?}",
                report.culprit().map(|exit| exit.rank())
            );
            if args.iter().any(|arg| arg == "linger") {
                std::thread::sleep(Duration::MAX);
            }
        }
    }
    Ok(())
}

/// With `fail`, rank 1 returns an error while the others wait for it.
fn launch(args: &[String]) -> Outcome {
    let code = distworld::launch(config(args)?, |world| {
        if world.rank() == 1 && args.iter().any(|arg| arg == "fail") {
            return Err("the data set is missing".into());
        }
        describe(&world)
    });
    std::process::exit((0..=255).find(|&number| ExitCode::from(number) == code).unwrap_or(2).into())
}

/// Prints how many threads and descriptors a world of one adds. Linux only.
fn alone(_: &[String]) -> Outcome {
    let count = |path: &str| std::fs::read_dir(path).map(Iterator::count);
    let before = (count("/proc/self/task")?, count("/proc/self/fd")?);
    let Role::Rank(world) = distworld::bootstrap(Config::new().ranks(1))? else {
        return Err("a world of one became a supervisor".into());
    };
    describe(&world)?;
    let after = (count("/proc/self/task")?, count("/proc/self/fd")?);
    println!("added {} threads and {} descriptors", after.0 - before.0, after.1 - before.1);
    Ok(())
}

/// A second `init` finds the first one's world, even when only a subgroup keeps it.
fn twice(_: &[String]) -> Outcome {
    let half = {
        let world = distworld::init()?;
        world.split(Some(world.rank() % 2), 0)?.ok_or("no group")?
    };
    describe(&distworld::init()?)?;
    Ok(half.barrier()?)
}
