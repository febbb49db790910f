//! Takes a system call away from this process, as a container's profile does.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_ulong, sock_filter};

use crate::Outcome;

/// From now on the call fails with `EPERM`, on this thread and on those that it starts.
pub fn forbid(name: &str) -> Outcome {
    let number = match name {
        "memfd_create" => libc::SYS_memfd_create,
        "process_vm_readv" => libc::SYS_process_vm_readv,
        _ => return Err(format!("no system call is named {name:?}").into()),
    };
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        // The call's number is the first word of what a filter sees.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, number as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let mode = c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `filter` points to that many steps, which the kernel copies before it returns.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error().into()),
    }
}
