//! Ranks that die, stop, disagree or never call, as real processes with no supervisor.
//!
//! No test asserts how soon an error comes. Each prints it, for `--nocapture` to show.

mod deaths;
mod disagreement;
#[cfg(target_os = "linux")]
mod key;
#[cfg(target_os = "linux")]
mod patience;
mod silence;
#[cfg(target_os = "linux")]
mod soak;
#[cfg(target_os = "linux")]
mod strangers;
mod stuck;

/// The processor time that a process's threads have used.
#[cfg(target_os = "linux")]
fn cpu_time(process: &dist_tests::Process) -> std::time::Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes one value through its pointer.
    let status = unsafe {
        libc::clock_getcpuclockid(process.pid() as i32, &mut clock)
            | libc::clock_gettime(clock, &mut time)
    };
    assert_eq!(status, 0, "it has no clock: {process}");
    std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
