//! The control thread's loop: it gives the agent real sockets and real time.

mod sockets;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

#[cfg(any(test, fuzzing))]
pub(super) use sockets::SocketStream;
pub(super) use sockets::Sockets;

use super::agent::Agent;
use super::timing::Time;
use super::{Command, Control, Setup};
use crate::sys;
use crate::types::ErrorKind;

pub(super) fn run(
    setup: Setup,
    control: Arc<Control>,
    sockets: Sockets,
    mut poll: mio::Poll,
    commands: Receiver<Command>,
) {
    let (runtime, progress) = (Arc::clone(&setup.runtime), Arc::clone(&sockets.local.progress));
    let mut agent = Agent::new(setup, control, Rc::new(sockets));
    let (mut events, start) = (mio::Events::with_capacity(256), Instant::now());
    let (mut time, mut sleep) = (Time::default(), Some(Duration::ZERO));
    while sleep.is_some() {
        match poll.poll(&mut events, sleep) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                let cause = ErrorKind::system("wait for the control connections", error);
                return runtime.fail_all(cause);
            }
            _ => {}
        }
        let real = start.elapsed();
        progress.clock.advance(real - time.real);
        time = Time { now: progress.clock.now(), real };
        sleep = agent.turn(time, commands.try_iter(), events.iter().map(|event| event.token()));
    }
    if let Some(code) = agent.exit_code {
        sys::exit_immediately(code);
    }
}
