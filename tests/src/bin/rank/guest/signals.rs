//! A rank that takes a signal with `sigwait`, once the library has started all its threads.

use std::fs;
use std::mem::MaybeUninit;
use std::process::Command;

use distworld::Op;

use super::conclude;
use crate::Outcome;

/// The signals that a thread blocks, from its folder in `/proc`.
fn mask(thread: &str) -> u64 {
    let status = fs::read_to_string(format!("{thread}/status")).expect("the thread exists");
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).expect("it has a mask");
    u64::from_str_radix(mask.trim(), 16).expect("it is in hexadecimal")
}

/// `guest-sigwait MASK` is the spawned child, and must have the mask that its parent's program had.
pub fn sigwait(args: &[String]) -> Outcome {
    let own = mask("/proc/thread-self");
    let world = distworld::init()?;
    if let Some(parents) = world.parent() {
        assert_eq!(own.to_string(), args[0]);
        return Ok(parents.barrier()?);
    }
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["guest-sigwait", &own.to_string()]);
    let spawned = world.spawn(0, command, 1)?;
    let receive = world.nonblocking().recv_vec::<u8>(world.rank(), 0);
    world.all_reduce(&mut [1.0f32], Op::Sum)?;
    assert_eq!(mask("/proc/thread-self"), own);

    let bits = |signals: &[i32]| signals.iter().map(|signal| 1 << (signal - 1)).sum::<u64>();
    let wanted = bits(&[libc::SIGUSR1, libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGALRM]);
    let faults = bits(&[libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL]);
    let mut others = 0;
    for thread in fs::read_dir("/proc/self/task")? {
        let thread = thread?;
        if thread.file_name() != *std::process::id().to_string() {
            let folder = thread.path().display().to_string();
            // The C library blocks every signal until a new thread has first run.
            dist_tests::eventually("the thread takes its faults", || mask(&folder) & faults == 0);
            let name = fs::read_to_string(thread.path().join("comm"))?;
            assert_eq!(mask(&folder) & wanted, wanted, "in the thread {name}");
            others += 1;
        }
    }
    assert!(others >= 2, "the control and background threads should be running");

    let (mut set, mut taken) = (MaybeUninit::uninit(), 0);
    // SAFETY: `sigemptyset` initialises the set before the other calls read it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGUSR1);
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
        libc::kill(libc::getpid(), libc::SIGUSR1);
        libc::sigwait(set.as_ptr(), &mut taken);
    }
    assert_eq!(taken, libc::SIGUSR1);

    receive.cancel()?;
    spawned.barrier()?;
    let statuses = spawned.children().map(|children| children.wait()).unwrap_or_default();
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
    conclude(&world)
}
