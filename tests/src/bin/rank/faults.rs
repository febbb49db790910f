//! A rank that follows a script, so that a table of scripts describes a job and its fault.

use std::fs::File;
use std::time::Duration;

use dist_comm::Options;
use dist_env::{Contract, Settings, Vars};
use dist_tests::errors;
use distworld::{Communicator, Config, Op, Order, Result, bf16};

use crate::data::tile;
use crate::world::join;
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[("faults", follow), ("faults-debug", debug)];

/// Sums `len` values that depend on rank, place and `salt`, and panics if the result is wrong.
pub fn checked_sum(world: &Communicator, len: usize, salt: usize) -> Result<()> {
    let pattern = |factor: usize| -> Vec<f32> {
        let period: Vec<_> = (0..61).map(|index| (factor * (index + salt % 97)) as f32).collect();
        tile(&period, len)
    };
    let mut values = pattern(world.rank() + 1);
    world.all_reduce(&mut values, Op::Sum)?;
    assert!(values == pattern(world.size() * (world.size() + 1) / 2), "a wrong result");
    Ok(())
}

/// `faults STEP...`. After an error it tries one more call, and then waits for its input to end.
fn follow(steps: &[String]) -> Outcome {
    let world = join()?;
    println!("joined over {}", world.transport());
    let (mut sums, mut hoard) = (0, Vec::new());
    let Err(error) = steps.iter().try_for_each(|step| take(&world, step, &mut sums, &mut hoard))
    else {
        println!("done");
        return Ok(());
    };
    errors::report(&error);
    println!("afterwards {:?}", world.barrier().map_err(|error| error.culprit()));
    std::io::stdin().lines().count();
    Err(error.into())
}

fn take(world: &Communicator, step: &str, sums: &mut usize, hoard: &mut Vec<File>) -> Result<()> {
    let (name, number) = step.split_once(':').unwrap_or((step, "1000"));
    let number: usize = number.parse().expect("a step's argument is a number");
    match name {
        // To its peers, a rank that waits for a line of input is computing.
        "cue" => drop(std::io::stdin().read_line(&mut String::new())),
        "say" => println!("reached {number}"),

        "barrier" => world.barrier()?,
        "sum" => checked_sum(world, number, std::mem::replace(sums, *sums + 1))?,
        "ring" => {
            (0..).try_for_each(|salt| checked_sum(&world.with_order(Order::Any), number, salt))?
        }
        "sum-i32" => world.all_reduce(&mut vec![1i32; number], Op::Sum)?,
        "sum-bf16" => world.all_reduce(&mut vec![bf16::ONE; number], Op::Sum)?,
        "sum-any-order" => world.with_order(Order::Any).all_reduce(&mut [1f32; 1000], Op::Sum)?,
        "max" => world.all_reduce(&mut vec![1f32; number], Op::Max)?,
        "broadcast" => world.broadcast(&mut [0u8; 8], number)?,
        "recv" => drop(world.recv(&mut [0u8], number, 0)?),
        "send" => world.send(&[0u8], number, 0)?,
        "long-send" => world.send(&vec![0u8; 1 << 20], number, 0)?,
        "send-64mib" => world.send(&vec![0u8; 64 << 20], number, 0)?,
        "recv-64mib" => drop(world.recv(&mut vec![0u8; 64 << 20], number, 0)?),
        "request" => world.nonblocking().barrier().wait()?,
        "watch-health" => loop {
            world.health()?;
            std::thread::sleep(Duration::from_millis(5));
        },
        "hoard-files" => hoard.extend(std::iter::from_fn(|| File::open("/dev/null").ok())),
        "free-files" => hoard.truncate(hoard.len().saturating_sub(number)),

        "kill" => signal_hook::low_level::raise(libc::SIGKILL).expect("a signal is sent"),
        "crash" => std::process::abort(),
        "exit" => std::process::exit(0),
        "panic" => panic!("the loss is NaN"),
        "exit-on-panic" => std::panic::set_hook(Box::new(|_| std::process::exit(70))),
        "abort-on" if world.rank() == number => world.abort(42),
        "abort-on" => {}
        _ => panic!("no step is named {name:?}"),
    }
    Ok(())
}

/// Prints the `Debug` form of everything that holds the job's key.
fn debug(_: &[String]) -> Outcome {
    let vars = Vars::from_process();
    let settings = Settings::from_vars(&vars)?;
    let key = settings.key.clone().ok_or("there is no key")?;
    println!("{vars:?} {settings:?} {:?}", Contract::detect(&vars)?);
    println!("{:?} {:?}", Config::new().key(key.clone()), Options::default().key(key.clone()));
    println!("{:?}", dist_rdzv::Access::job("job", Some(key)));
    println!("{:?}", dist_spawn::attach(&Config::new(), &vars)?);
    Ok(())
}
