//! The limit on open files, which many systems set to 1,024 and let a process raise.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit, as far as the hard one allows, if it leaves too few for so many
/// `connections` and for the program's own files.
pub fn reserve_descriptors(connections: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let needed = connections as u64 + 256;
    if current.is_some_and(|current| current < needed) {
        let current = Some(needed.min(maximum.unwrap_or(needed)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}
