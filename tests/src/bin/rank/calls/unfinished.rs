//! `calls-unfinished WHAT ENDING`: rank 0 begins something that rank 1 does not take part in.

use std::time::Duration;

use distworld::{Communicator, Op};

use crate::Outcome;

pub fn run(world: &Communicator, args: &[String]) -> Outcome {
    let (calls, is_first) = (world.nonblocking(), world.rank() == 0);
    // Rank 1 stays until rank 0 has gone.
    let outlive = || while world.probe(0, 0).is_ok() {};
    match (&*args[0], is_first) {
        ("message", true) => (0..3).try_for_each(|_| world.send(&[1u8], 1, 7))?,
        ("message", false) => outlive(),
        ("late" | "given-up", true) => drop(calls.send(vec![1u8; 8 << 20], 1, 7)),
        ("late", false) => {
            std::thread::sleep(Duration::from_millis(500));
            assert!(world.recv_vec::<u8>(0, 7)?.0 == vec![1; 8 << 20]);
        }
        ("given-up", false) => {
            outlive();
            assert_eq!(world.recv_vec::<u8>(0, 7).unwrap_err().culprit(), Some(0));
        }
        ("collective" | "lonely-collective", true) => drop(calls.all_reduce(vec![1u8], Op::Sum)),
        ("collective", false) => outlive(),
        ("lonely-collective", false) => {}
        (other, _) => return Err(format!("nothing is named {other:?}").into()),
    }
    if args[1] == "exit" {
        std::process::exit(0);
    }
    Ok(())
}
