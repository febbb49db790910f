//! Counts the threads of this process, whoever started them.

/// `None` if the system will not say.
#[cfg(target_os = "linux")]
pub(crate) fn thread_count() -> Option<usize> {
    // Unlike a listing of the threads, this number is taken at one instant. It is the 20th field, and the
    // second is the program's name in brackets, which may hold any byte.
    let stat = std::fs::read("/proc/self/stat").ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(17)?.parse().ok()
}

/// `None` if the system will not say.
#[cfg(target_os = "macos")]
pub(crate) fn thread_count() -> Option<usize> {
    let mut info = std::mem::MaybeUninit::<libc::proc_taskinfo>::zeroed();
    let (pid, size) = (std::process::id() as i32, size_of_val(&info) as i32);
    // SAFETY: the call writes at most `size` bytes, which is the size of `info`.
    let written = unsafe {
        libc::proc_pidinfo(pid, libc::PROC_PIDTASKINFO, 0, info.as_mut_ptr().cast(), size)
    };
    // SAFETY: all its fields are integers, for which any bytes will do.
    let info = unsafe { info.assume_init() };
    usize::try_from(info.pti_threadnum).ok().filter(|_| written == size)
}

/// Other systems do not say.
#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub(crate) fn thread_count() -> Option<usize> {
    None
}
