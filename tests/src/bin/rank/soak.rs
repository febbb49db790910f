//! One rank of a soak round: it checks every result, and may strike itself at a given moment.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use distworld::{Communicator, Op, Result};
use rustix::process::{Signal, getpid, getppid, kill_process};

use crate::faults::checked_sum;
use crate::world::join;
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[("soak", soak)];

const LENGTHS: [usize; 7] = [1, 300, 0, 5000, 17, 70_000, 200_000];

/// `soak SEED VICTIM BLOW PHASE MICROS`: the victim deals the blow that long after the phase begins.
/// BLOW and PHASE are the `Debug` forms of the test's `Blow` and `Phase`.
fn soak(args: &[String]) -> Outcome {
    let [seed, victim, blow, phase, micros] = args else { return Err("five arguments".into()) };
    let (seed, delay): (usize, _) = (seed.parse()?, Duration::from_micros(micros.parse()?));
    let (pid, signal) = match blow.as_str() {
        "KillSupervisor" if std::env::var_os(dist_env::var::SUPERVISOR_FD).is_some() => {
            (getppid().ok_or("no parent")?, Signal::KILL)
        }
        "Kill" => (getpid(), Signal::KILL),
        "Pause" | "Stop" | "KillSupervisor" => (getpid(), Signal::STOP),
        _ => return Err(format!("no blow is named {blow:?}").into()),
    };
    if !["Join", "Work", "Leave"].contains(&phase.as_str()) {
        return Err(format!("no phase is named {phase:?}").into());
    }
    let is_victim = std::env::var("DIST_RANK")? == *victim;
    let mut struck = None;
    let mut begin = |name: &str| {
        if is_victim && name == phase {
            struck =
                Some(after(delay, move || kill_process(pid, signal).expect("a signal is sent")));
        }
    };

    begin("Join");
    let world = join()?;
    println!("joined");
    begin("Work");
    let outcome = (0..24).try_for_each(|step| work(&world, seed.wrapping_add(step * 5) % 1001));
    // Returns only once every rank has finished the rest.
    outcome.and_then(|()| world.barrier())?;
    println!("worked");
    begin("Leave");
    if seed % 2 == 1 && phase == "Leave" && !is_victim {
        std::process::exit(0);
    }
    drop(world);
    // So that every round has its blow, if only after the goodbye.
    struck.map(|struck| struck.recv());
    Ok(())
}

fn after(delay: Duration, strike: impl FnOnce() + Send + 'static) -> Receiver<()> {
    let (done, struck) = mpsc::channel();
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        println!("striking {}", std::process::id());
        strike();
        done.send(())
    });
    struck
}

fn work(world: &Communicator, choice: usize) -> Result<()> {
    let (rank, size, len) = (world.rank(), world.size(), LENGTHS[choice % LENGTHS.len()]);
    let from = |rank: usize, len| vec![(rank + choice) as u8; len];
    let is_right = match choice % 11 {
        0..=3 => return checked_sum(world, len, choice),
        4 => {
            let mut data = from(rank, 4 * len);
            world.broadcast(&mut data, choice % size)?;
            data == from(choice % size, 4 * len)
        }
        5 => {
            let mut all = vec![0; len * size];
            world.all_gather(&from(rank, len), &mut all)?;
            all == (0..size).map(|rank| from(rank, len)).collect::<Vec<_>>().concat()
        }
        6 => {
            let mut parts = vec![0; len * size];
            world.all_to_all(&from(rank, len * size), &mut parts)?;
            parts == (0..size).map(|rank| from(rank, len)).collect::<Vec<_>>().concat()
        }
        7 | 8 => {
            let (left, mut halo) = ((rank + size - 1) % size, vec![0; len]);
            world.send_recv(&from(rank, len), (rank + 1) % size, 0, &mut halo, left, 0)?;
            halo == from(left, len)
        }
        9 => {
            let request = world.nonblocking().all_reduce(vec![rank as u32; len], Op::Max);
            checked_sum(world, 3, choice)?;
            request.wait()? == vec![size as u32 - 1; len]
        }
        // The same ranks in the same order, so that its errors have the world's numbers.
        _ => return checked_sum(&world.duplicate()?, len, choice),
    };
    assert!(is_right, "a wrong result");
    Ok(())
}
