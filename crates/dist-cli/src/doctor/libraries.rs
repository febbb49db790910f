//! Which of the libraries that are loaded at run time this machine has.

use dist_env::{Backend, Settings};

use super::Finding;

/// A library's topic, its file, what it is for, and the backend that cannot do without it.
const LIBRARIES: [(&str, &str, &str, Option<Backend>); 3] = [
    ("pmix", "libpmix.so.2", "Open MPI and `srun --mpi=pmix`, unless they bring their own", None),
    ("nccl", "libnccl.so.2", "NVIDIA's GPU collectives", Some(Backend::Nccl)),
    ("rdma", "libibverbs.so.1", "RDMA", Some(Backend::Rdma)),
];

pub fn check(settings: &Settings) -> impl Iterator<Item = Finding> {
    let backend = settings.backend;
    LIBRARIES.into_iter().map(move |(topic, file, purpose, needed_by)| {
        // SAFETY: the initialisers of these system libraries have no preconditions.
        match unsafe { libloading::Library::new(file) } {
            Ok(library) => {
                // Unloading could pull the code from under a thread that it started.
                std::mem::forget(library);
                Finding::ok(topic, format!("{file} loads"))
            }
            Err(error) if needed_by.is_some() && needed_by == backend => {
                Finding::problem(topic, error, "install it, or add its folder to LD_LIBRARY_PATH")
            }
            Err(_) => Finding::ok(topic, format!("no {file}, which is only for {purpose}")),
        }
    })
}
