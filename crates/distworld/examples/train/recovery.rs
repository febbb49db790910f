//! Going on when a rank is lost: the survivors shrink, perhaps spawn a replacement, and catch up.

use std::process::Command;

use anyhow::Result;
use distworld::{Comm, ErrorKind};

use crate::adam::Adam;
use crate::model::{Model, WEIGHTS};
use crate::print_once;

/// All that training changes. Every rank has the same after the same step.
#[derive(Clone)]
pub struct State {
    /// How many steps are complete.
    pub step: u64,
    pub model: Model,
    adam: Adam,
}

impl State {
    pub fn new(seed: u64) -> State {
        State { step: 0, model: Model::new(seed), adam: Adam::new(WEIGHTS) }
    }

    pub fn advance(&mut self, gradient: &[f32], rate: f32) {
        self.adam.step(&mut self.model.weights, gradient, rate);
        self.step += 1;
    }

    /// Gives every rank the most advanced state. The step that a death interrupted may have
    /// succeeded on some ranks only, and a replacement has done no step at all.
    pub fn catch_up(&mut self, world: &Comm) -> Result<()> {
        let progress = world.agree_on_step(self.step)?;
        if progress.earliest < progress.latest {
            // Receive into a copy, since another death may interrupt these broadcasts and leave the
            // state half updated.
            let mut latest = State { step: progress.latest, ..self.clone() };
            world.broadcast(&mut latest.model.weights, progress.ahead)?;
            world.broadcast(&mut latest.adam.moments, progress.ahead)?;
            world.broadcast(&mut latest.adam.decayed, progress.ahead)?;
            *self = latest;
        }
        Ok(())
    }
}

/// The world that goes on after `error`.
pub fn regroup(world: &Comm, error: distworld::Error, should_replace: bool) -> Result<Comm> {
    let survivors = world.shrink()?;
    let lost = world.size() - survivors.size();
    // With nobody lost, only a link that broke will not fail in the same way again.
    if lost == 0 && !matches!(error.kind(), ErrorKind::PeerUnreachable { .. }) {
        return Err(error.into());
    }
    print_once(&survivors, format!("{}; {} rank(s) are left", error.kind(), survivors.size()))?;
    if !should_replace || lost == 0 {
        return Ok(survivors);
    }
    let mut this_program = Command::new(std::env::current_exe()?);
    this_program.args(std::env::args_os().skip(1));
    let children = match survivors.spawn(0, this_program, lost) {
        Ok(children) => children,
        Err(error) => {
            return print_once(&survivors, format!("no replacement: {}", error.kind()))
                .map(|()| survivors);
        }
    };
    // A merge that a death interrupts may succeed on some ranks only, so the survivors agree on
    // whether to use it.
    let merged = children.merge(false);
    if let Ok(false) = survivors.all(merged.is_ok()) {
        if let Some(processes) = children.children() {
            processes.kill();
        }
        return Ok(survivors);
    }
    Ok(merged?)
}

/// Ends this process as an out-of-memory kill would.
pub fn die() -> Result<()> {
    use rustix::process::{Signal, getpid, kill_process};
    Ok(kill_process(getpid(), Signal::KILL)?)
}
