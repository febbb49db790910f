//! The scenarios of jobs that grow.

use std::ops::ControlFlow;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dist_tests::{Signal, errors, eventually, send_signal};
use distworld::{Comm, Elastic, ElasticState, Error, Op, Replicated, Result, WorldChange};

use crate::networks::{end_of_input, step};
use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] =
    &[("grow", grow), ("elastic", elastic), ("elastic-leave-and-loss", leave_and_loss)];

/// `grow NAME`: works until rank 0's input ends. It grows after each step, and shrinks after each
/// error. It prints the names in each world that it is in, with the number of changes that led to it.
fn grow(args: &[String]) -> Outcome {
    let (is_told, mut world) = (end_of_input(), distworld::init()?);
    let name = args[0].parse::<usize>()? + if world.is_newcomer() { 0 } else { world.rank() };
    let (job, seed) = (world.job_id(), world.seed());
    println!(
        "rank {} of {}; newcomer {}; job {job:?}; seed {seed}",
        world.rank(),
        world.size(),
        world.is_newcomer()
    );
    let mut number = (!world.is_newcomer()).then_some(0);
    loop {
        match work(&world, name, &mut number, &is_told) {
            Ok(None) => break,
            Ok(Some(grown)) => world = grown,
            Err(error) => {
                errors::report(&error);
                world = world.shrink()?;
            }
        }
        number = number.map(|number| number + 1);
    }
    println!("finished");
    Ok(())
}

/// Returns the larger world, or `None` at the end. A newcomer learns the world's `number` here.
fn work(
    world: &Comm,
    name: usize,
    number: &mut Option<usize>,
    is_told: &AtomicBool,
) -> Result<Option<Comm>> {
    let mut all = vec![[0; 2]; world.size()];
    world.all_gather(&[[name, number.map_or(0, |number| number + 1)]], &mut all)?;
    let known = all.iter().filter_map(|it| it[1].checked_sub(1)).max();
    assert!(
        number.is_none_or(|own| Some(own) == known),
        "the ranks have come different ways: {all:?}"
    );
    *number = known;
    known.inspect(|number| {
        println!("world {number}: {:?}", Vec::from_iter(all.iter().map(|it| it[0])))
    });
    for count in 0.. {
        let is_over = world.rank() == 0 && is_told.load(Ordering::Relaxed);
        step(world, count)?;
        if world.any(is_over)? {
            break;
        }
        let grown = world.grow()?;
        if grown.size() > world.size() {
            return Ok(Some(grown));
        }
    }
    Ok(None)
}

/// `elastic LEAST GREATEST`: each step adds 1 to the state, until rank 0's input ends. SIGUSR1 has
/// it leave.
fn elastic(args: &[String]) -> Outcome {
    let (is_told, warning) = (end_of_input(), Arc::default());
    signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::clone(&warning))?;
    let elastic = Elastic::new(args[0].parse::<usize>()?..=args[1].parse()?).leave_when(warning);
    let world = distworld::init()?;
    println!("joined");
    let (mut state, mut size) =
        (Replicated::new(vec![0.0; if world.is_newcomer() { 0 } else { 999 }]), 0);
    let last = elastic.run(world, &mut state, |world, state| -> Result<_> {
        assert_eq!(state.values, [state.steps as f64; 999]);
        if std::mem::replace(&mut size, world.size()) != world.size() {
            println!("stepping on {size}");
        }
        let mut ones = [1.0; 999];
        world.all_reduce(&mut ones, Op::Max)?;
        if world.any(world.rank() == 0 && is_told.load(Ordering::Relaxed))? {
            return Ok(ControlFlow::Break(()));
        }
        state.values.iter_mut().zip(ones).for_each(|(value, one)| *value += one);
        state.steps += 1;
        std::thread::sleep(Duration::from_millis(5));
        Ok(ControlFlow::Continue(()))
    })?;
    println!("{} after step {}", if last.is_some() { "finished" } else { "left" }, state.steps);
    Ok(())
}

/// Of 4 ranks, rank 2 leaves and rank 3 dies at that moment. Rank 0 comes to the shrink by the
/// error and rank 1 by the warning, and both must spawn the replacements.
fn leave_and_loss(_: &[String]) -> Outcome {
    struct State;

    impl ElasticState<Error> for State {
        fn completed_steps(&self) -> u64 {
            0
        }

        fn share(&mut self, world: &Comm, change: &WorldChange) -> Result<()> {
            if world.rank() == 0 {
                println!("{} of {} are new", change.newcomers, world.size());
            }
            Ok(())
        }

        fn before_leaving(&mut self, world: &Comm) -> Result<()> {
            // So that the death interrupts no call of the loop's own.
            if world.rank() == 3 {
                (0..3).try_for_each(|rank| world.recv(&mut [0u8], rank, 0).map(drop))?;
                send_signal(std::process::id(), Signal::KILL);
            }
            let _ = world.send(&[0u8], 3, 0);
            eventually("the death of rank 3", || world.health().is_err());
            if world.rank() == 0 { world.health() } else { Ok(()) }
        }
    }

    let (world, program) = (distworld::init()?, std::env::current_exe()?);
    let elastic = Elastic::new(1..).leave_when(Arc::new((world.rank() == 2).into()));
    let elastic = elastic.replace_with(move || {
        let mut replacement = Command::new(&program);
        replacement.args(std::env::args_os().skip(1));
        replacement
    });
    let last =
        elastic.run(world, &mut State, |world, _| world.barrier().map(ControlFlow::Break))?;
    println!("{}", if last.is_some() { "finished" } else { "left" });
    Ok(())
}
