//! This process's peak resident memory, shared pages included.

use anyhow::Result;

/// Reads `/proc`, because on Linux the peak from `getrusage` includes what the launcher held before
/// `exec`.
#[cfg(target_os = "linux")]
pub fn peak_resident() -> Result<usize> {
    use anyhow::Context;
    let status = std::fs::read_to_string("/proc/self/status").context("cannot read /proc")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.context("/proc/self/status has no VmHWM")?.trim().parse::<usize>()? * 1024)
}

#[cfg(not(target_os = "linux"))]
pub fn peak_resident() -> Result<usize> {
    // SAFETY: `rusage` is all integers, so zeros are valid; the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    Ok(usage.ru_maxrss as usize * unit)
}
