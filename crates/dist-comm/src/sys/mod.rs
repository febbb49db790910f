//! System calls behind one portable interface, and memory copies tuned to the processor.
//!
//! `linux.rs` and `portable.rs` define the same items, the first with Linux-only calls and the
//! second with what every Unix has. A *local* socket is a Unix domain socket.

mod copy;
mod mapping;
mod quiet_socket;
mod threads;

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "portable.rs")]
mod os;

pub(crate) use copy::{copy_non_temporal, copy_shared, prefetch, prefetch_for_write, swap_shared};
pub(crate) use mapping::Mapping;
pub(crate) use os::{
    NO_SIGPIPE, RECEIVE_FLAGS, allowed_cpus, cgroup_identity, is_same_user, kernel_identity,
    local_address, local_names, network_identity, read_process_memory, remove_local_name,
    unacknowledged_bytes,
};
pub(crate) use quiet_socket::QuietSocket;
pub(crate) use threads::thread_count;

/// Runs `hook` when the process exits normally. Returns whether it could be registered.
pub fn at_exit(hook: extern "C" fn()) -> bool {
    // SAFETY: `hook` is a plain function with the signature that `atexit` expects.
    unsafe { libc::atexit(hook) == 0 }
}

/// Ends the process without running exit hooks, which could wait for the calling thread.
pub(crate) fn exit_immediately(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// A random identifier. Use [`random_secret`] for anything that must not be guessed.
pub(crate) fn random_id() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}

/// Random bytes that are fit for a key or a nonce.
pub(crate) fn random_secret() -> std::io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(bytes)
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
